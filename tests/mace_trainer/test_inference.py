"""`accum mace-eval` and `accum.ase.InPieces`, against MACE's own command and calculator."""

import copy
import sys

import ase.io
import calculators
import mace.cli.eval_configs
import numpy as np
import pytest
import torch
from e3nn import o3
from mace import modules
from mace.calculators import MACECalculator, mace_mp
from mace.tools.torch_tools import default_dtype

import accum.cli
from accum import ConfigError
from accum.ase import InPieces

SYMBOLS = ["H", "O"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The files of two small models."""
    blocks, folder = modules.interaction_classes, tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    with default_dtype("float64"):
        model = modules.ScaleShiftMACE(
            r_max=2.5,
            num_bessel=4,
            num_polynomial_cutoff=5,
            max_ell=1,
            interaction_cls=blocks["RealAgnosticResidualInteractionBlock"],
            interaction_cls_first=blocks["RealAgnosticInteractionBlock"],
            num_interactions=2,
            num_elements=2,
            hidden_irreps=o3.Irreps("4x0e"),
            MLP_irreps=o3.Irreps("4x0e"),
            radial_MLP=[8],
            atomic_energies=np.array([-1.0, -3.0]),
            avg_num_neighbors=2.0,
            atomic_numbers=[1, 8],
            correlation=2,
            gate=torch.nn.functional.silu,
            atomic_inter_scale=5.0,
            atomic_inter_shift=0.1,
        )
    for name in "ab":
        torch.save(model, folder / f"{name}.model")
        for weight in model.parameters():
            weight.data *= 1.1
    return [str(folder / f"{name}.model") for name in "ab"]


@pytest.fixture
def widths(monkeypatch):
    """The atoms of each call of a product block."""
    seen, block = [], modules.EquivariantProductBasisBlock

    def forward(self, node_feats, *given, real=block.forward, **named):
        seen.append(len(node_feats))
        return real(self, node_feats, *given, **named)

    monkeypatch.setattr(block, "forward", forward)
    return seen


def test_a_committee_gives_every_result(models, widths):
    calculator = MACECalculator(models, compute_atomic_stresses=True, energy_units_to_eV=2.0)
    calculators.check_results(calculator, SYMBOLS, widths)
    assert {"forces_comm", "energy_var", "stresses", "energies"} <= calculator.results.keys()


def test_a_model_that_is_loaded_as_a_pretrained_one_in_float32(models, widths):
    calculator = mace_mp(models[0], device="cpu", default_dtype="float32")
    calculators.check_results(calculator, SYMBOLS, widths, tolerance=1e-4)


def test_dynamics_and_the_calculators_other_methods(models, widths, monkeypatch):
    calculator, atoms = MACECalculator(models[0]), calculators.crystal(SYMBOLS, 2)
    calculators.check_dynamics(calculator, SYMBOLS, monkeypatch)
    ours, expected = copy.copy(InPieces(calculator, 3)), calculator.get_descriptors(atoms)
    widths.clear()
    np.testing.assert_allclose(ours.get_descriptors(atoms), expected, rtol=0, atol=1e-9)
    assert max(widths) <= 3
    np.testing.assert_array_equal(ours.get_hessian(atoms[:4]), calculator.get_hessian(atoms[:4]))
    ours.get_forces(atoms)
    assert not ours.check_state(atoms)
    atoms.info["charge"] = 1
    assert ours.check_state(atoms) == ["info"]


def test_a_system_that_grows_is_cut(models, widths, monkeypatch):
    calculators.check_growth(MACECalculator(models[0]), SYMBOLS, widths, monkeypatch)


def test_refusals(models, monkeypatch):
    calculator = MACECalculator(models[0])
    with monkeypatch.context() as change, pytest.raises(ConfigError, match="without compile_mode"):
        change.setattr(calculator, "use_compile", True)
        InPieces(calculator)
    calculators.check_refusals(calculator, monkeypatch)


@pytest.mark.parametrize("max_atoms", ["10", "auto"])
def test_mace_eval_writes_what_mace_does(models, widths, tmp_path, monkeypatch, max_atoms):
    frames = [calculators.crystal(SYMBOLS, side, periodic=side > 2) for side in (2, 3, 1, 2, 3)]
    ase.io.write(tmp_path / "in.xyz", frames)
    flags = [f"--configs={tmp_path}/in.xyz", f"--model={models[0]}", "--batch_size=4", "--compute_stress"]
    flags += ["--return_node_energies", "--return_descriptors"]
    written = []
    monkeypatch.setattr(
        ase.io, "write", lambda path, images, **_: written.append(images)
    )  # in all its digits
    monkeypatch.setattr(sys, "argv", ["mace_eval_configs", *flags, "--output=out.xyz"])
    with default_dtype("float64"):
        mace.cli.eval_configs.main()
        widths.clear()
        assert accum.cli.main(["mace-eval", *sys.argv[1:], "--max_atoms", max_atoms]) == 0
    assert max(widths) <= 10 if max_atoms == "10" else max(widths) == 44
    for theirs, ours in zip(*written, strict=True):
        expected, found = {**theirs.info, **theirs.arrays}, {**ours.info, **ours.arrays}
        assert found.keys() == expected.keys() >= {"MACE_forces", "MACE_stress", "MACE_descriptors"}
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-9, err_msg=name)


def test_mace_eval_names_a_missing_path(models, capsys):
    flags = ["--configs", models[0], "--model", models[0], "--output", "absent/out.xyz"]
    assert accum.cli.main(["mace-eval", *flags]) == 2
    assert "--output: absent does not exist" in capsys.readouterr().err
