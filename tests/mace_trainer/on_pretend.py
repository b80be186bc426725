"""MACE's batches, cut on a device that rejects a tensor which was left on the CPU."""

import copy
import sys
from pathlib import Path

import ase.io
import torch
from gpu import pretend
from mace import data, modules, tools

from accum.mace.pieces import Passes

if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    import e3nn

    e3nn.set_optimization_defaults(jit_script_fx=False)
    block, irreps = modules.RealAgnosticResidualInteractionBlock, e3nn.o3.Irreps("2x0e+2x1o+2x2e")
    model = modules.AtomicDielectricMACE(
        r_max=2.5, num_bessel=2, num_polynomial_cutoff=2, max_ell=2, interaction_cls=block,
        interaction_cls_first=block, num_interactions=2, num_elements=3, hidden_irreps=irreps,
        MLP_irreps=irreps,
        avg_num_neighbors=5, atomic_numbers=[1, 6, 8], correlation=1, gate=torch.tanh, radial_MLP=[2],
    )  # fmt: skip
    graphs = [
        data.AtomicData.from_config(data.config_from_atoms(atoms), tools.AtomicNumberTable([1, 6, 8]), 2.5)
        for atoms in ase.io.read(Path(sys.argv[1]) / "valid.xyz", ":")
    ]
    batch = tools.torch_geometric.Batch.from_data_list(graphs)
    expected = model(batch.to_dict(), training=True)["dipole"]
    expected.square().sum().backward()

    def call(model, inputs):
        assert {value.device for value in inputs.values()} == {pretend.DEVICE}
        return {"dipole": model(inputs, training=True)["dipole"]}

    with pretend.active():
        moved, batch = copy.deepcopy(model).to(pretend.DEVICE), batch.to(pretend.DEVICE)
        for max_atoms in (100, "auto"):
            moved.zero_grad()
            passes = Passes(moved, "training", max_atoms, 2, 0)
            parts = passes.run(moved, batch, call, lambda forward, pieces: list(map(forward, pieces)))
            torch.cat([part["dipole"] for part in parts]).square().sum().backward()
            assert len(parts) > 1
            for ours, reference in zip(moved.parameters(), model.parameters(), strict=True):
                if reference.grad is not None:
                    torch.testing.assert_close(ours.grad.cpu(), reference.grad, rtol=1e-10, atol=1e-10)
