"""One of two ranks. It runs every job, and saves the weights or the refusal of each."""

import os
import sys
from pathlib import Path
from unittest import mock

import lightning
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from nequip.train import SimpleDDPStrategy

from accum import AccumError
from accum.lightning import Accumulate
from accum.plan import regions
from lightning_trainer import potentials
from lightning_trainer.problem import (
    QUIET,
    K,
    Net,
    Replacing,
    SaveAfter,
    Signalled,
    Unpacking,
    accumulated,
    batches,
    shard,
    slurm,
)


def jobs(rank, frames):
    def run(returns="weight", **flags):
        return accumulated(Net(returns), shard(rank), **{"devices": 2, "strategy": "ddp", **flags}).weights()

    def resumed():
        run(callbacks=[SaveAfter(16)], max_epochs=2)
        return run(ckpt_path="saved.ckpt")

    def requeued():
        """The signal reaches one rank."""
        with slurm(rank, 2):
            flags = {"default_root_dir": "job", "plugins": SLURMEnvironment()}
            run(callbacks=[Signalled(16 if rank else 0)], max_epochs=2, **flags)
            updates = []
            return run(settings={"on_update": updates.append}, **flags), updates[0].index

    def unclear():
        """Each rank's batches are alike, but not like the other's."""
        data = [{"table": torch.zeros(7), "rows": b} for b in batches([3 + rank] * 4)]
        return accumulated(Unpacking(), data, devices=2, strategy="ddp").weights()

    def shuffled():
        """Lightning gives the loader a sampler that divides the rows among the ranks."""

        def fit(*callbacks, ckpt_path=None):
            module, flags = Net("loss"), {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": K}
            trainer = lightning.Trainer(**QUIET, **flags, max_epochs=3, callbacks=[Accumulate(), *callbacks])
            trainer.fit(module, torch.utils.data.DataLoader(*batches([58]), 3), ckpt_path=ckpt_path)
            return module.weights()

        return fit(SaveAfter(16)), fit(ckpt_path="saved.ckpt")

    def potential(model="nequip", loss="default", strategy="ddp", callbacks=(), **settings):
        config = potentials.module_config(model, loss)
        module = potentials.accumulated(
            frames, config, callbacks, settings=settings, devices=2, strategy=strategy
        )
        return {**potentials.outcome(module), "passes": module.record.passes[True]}

    def in_regions(*given, **settings):
        with mock.patch.object(regions, "is_worth_sharing", return_value=True):
            return potential(*given, **settings)

    return {
        "plain": run,
        "no weight": lambda: run("loss"),
        "requeued": requeued,
        "shuffled": shuffled,
        "unclear": unclear,
        "replaced": lambda: run(callbacks=[Replacing(6)]),
        "terms": lambda: run("terms"),
        "clipped": lambda: run(gradient_clip_val=0.1),
        "overlap": lambda: run(settings={"overlap": True}),
        "validated": lambda: run(valid=batches([4], rank), val_check_interval=3),
        "unused parameters": lambda: run(strategy="ddp_find_unused_parameters_true"),
        "NequIP's strategy": lambda: run(strategy=SimpleDDPStrategy()),
        "resumed": resumed,
        "static graph": lambda: run(strategy=DDPStrategy(static_graph=True)),
        "local SGD": lambda: run(strategy=DDPStrategy(model_averaging_period=2)),
        "nequip, default": lambda: potential(overlap=True),
        "nequip, means": lambda: potential("nequip", "means", SimpleDDPStrategy(), max_atoms=24),
        # One rank alone runs out of memory, and begins its batches again.
        "nequip, no means": lambda: potential(
            "nequip", "no means", callbacks=[potentials.failing_above(60)] * rank
        ),
        "allegro, no means": lambda: potential("allegro", "no means", max_atoms=7),
        "in regions: nequip with ZBL, means": lambda: in_regions("nequip with ZBL", "means", max_atoms=7),
        "in regions: allegro, no means": lambda: in_regions("allegro", "no means"),
    }


if __name__ == "__main__":
    rank, results = int(os.environ["RANK"]), {}
    for name, job in jobs(rank, Path(sys.argv[1])).items():
        try:
            results[name] = job()
        except AccumError as error:
            results[name] = str(error)
    torch.save(results, f"rank{rank}.pt")
