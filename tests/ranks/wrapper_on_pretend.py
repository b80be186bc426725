"""The DeePMD wrapper's own tensor code on the pretend device, on two ranks.

DeePMD-kit's operators cannot run there, so a small potential stands in for its model and its loss.
"""

import contextlib
import functools
from types import SimpleNamespace

from accum.backends.framework import framework_named
from accum.deepmd.data.batch import Batch, Hand
from accum.deepmd.data.terms import terms_of
from accum.deepmd.input.settings import Settings
from accum.deepmd.passes.driver import Driver, Gate
from accum.deepmd.trainers import Trainer
from accum.deepmd.trainers.pytorch import TorchCompute
from accum.plan.passes import Part


def trainer_on(kit, device):
    torch = kit.lib

    class Potential(torch.nn.Module):
        def forward(self, coord, atype):
            mask = atype >= 0
            force = (coord @ self.w).tanh() * mask.unsqueeze(-1)
            return {"energy": force.sum((1, 2)).unsqueeze(-1), "force": force, "mask": mask}

    class Wrapper(torch.nn.Module):
        def forward(self, cur_lr, label, task_key, **inputs):
            out = self.model[task_key](**inputs)
            force = ((out["force"] - label["force"]).square() * out["mask"].unsqueeze(-1)).sum() / out[
                "mask"
            ].sum()
            loss = out["energy"].square().mean() + force * label["find_force"]
            return out, loss, {"rmse": loss.detach().sqrt()}

    class StandIn(Trainer):
        def __init__(self):
            self.wrapper = self.inner = Wrapper()
            self.inner.model = torch.nn.ModuleDict({"t": Potential()})
            self.inner.model["t"].w = torch.nn.Parameter(torch.eye(3).double().to(device))
            self.optimizer = torch.optim.SGD(self.inner.parameters(), 0.01)
            self.framework, self.tasks, self.rank, self.ranks = (
                framework_named("torch"),
                ["t"],
                kit.rank,
                kit.size,
            )
            self.optimizer_type, self.zero_stage, self.multi_task = "", 0, False
            self.stock = SimpleNamespace(lr_schedule=SimpleNamespace(start_lr=1), model=None)
            self.compute = Energy(self)

    class Energy(TorchCompute):
        def terms(self, task):
            return terms_of("ener", None)

        def knows_loss(self, task):
            return False

    return StandIn()


def train(kit, device, sharers, keys):
    """The weights and a batch's errors after two windows, and the waits in the second."""
    from gpu import pretend

    torch, generator = kit.lib, kit.lib.Generator().manual_seed(0)

    def batch(frames, atoms, **more):
        coord, force = (
            torch.randn(frames, atoms, 3, generator=generator).double().to(device) for _ in range(2)
        )
        inputs = {"coord": coord, "atype": torch.zeros(frames, atoms, dtype=torch.int64).to(device)}
        return Batch("t", inputs, {"force": force, "find_force": 1.0}, seed=1, **more)

    trainer = trainer_on(kit, device)
    driver = Driver(trainer, Settings.parse(1, None, keys), Gate(trainer), lambda _: None)
    for _ in range(2):
        large = batch(8, 6, part=Part(0, kit.rank * (sharers > 1), sharers))
        window = Hand([large, batch(2, 3, seeds=(1, 2)), batch(1, 4)], "t", sharers > 1)
        pretend.waits.clear()
        driver.run(window, 1.0)
    # DeePMD-kit's process group carries objects on the CPU.
    waits = [wait for wait in pretend.waits if not wait.endswith("framework:gather")]
    return trainer.inner.model["t"].w.detach().cpu(), driver.evaluate(batch(8, 6), 1.0), waits


def _holds(kit, reads, sharers=1, **keys):
    from gpu import pretend

    results = []
    for device, scope in (("cpu", contextlib.nullcontext), (pretend.DEVICE, pretend.active)):
        with scope():
            results.append(train(kit, device, sharers, keys))
    kit.lib.testing.assert_close(results[1][:2], results[0][:2])
    assert len(results[1][2]) == reads, results[1][2]


# One read for the update, one for a cut batch however many pieces it has, and one for counting atoms.
check_packed = functools.partial(_holds, reads=1, pack=True, max_atoms=100)
check_cut_in_two = functools.partial(_holds, reads=2, pack=True, max_atoms=24)
check_cut_in_eight = functools.partial(_holds, reads=2, pack=True, max_atoms=7)
check_weighed_by_frames = functools.partial(_holds, reads=2, pack=True, max_atoms=100, weight="frames")
# A shared batch's three outputs are read, however it is cut.
check_shared = functools.partial(_holds, reads=1 + 3, sharers=2, max_atoms=None)
check_shared_and_cut = functools.partial(_holds, reads=2 + 3, sharers=2, max_atoms=7)
