"""A small regression. The reference is always Lightning without the callback, on the joined batches."""

import os
import signal
from pathlib import Path
from unittest import mock

import launch
import lightning
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

from accum.lightning import Accumulate

K = 4
SIZES = (3, 1, 5, 2, 4, 4, 1, 6, 2, 5)  # two windows, and a remainder of two batches
QUIET = {
    "accelerator": launch.DEVICE,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def batches(sizes=SIZES, seed=0, dtype=torch.float64):
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(size, 5, generator=random, dtype=dtype) for size in sizes]


def shard(rank):
    return batches(SIZES[::-1] if rank else SIZES, seed=rank)


def joined(small, k=K):
    return [torch.cat(small[i : i + k]) for i in range(0, len(small), k)]


class Behaviour:
    """`returns` is "loss", "weight" or "terms". `schedule` makes Lightning's dict from the optimizer."""

    def __init__(self, returns="weight", schedule=None, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        layers = torch.nn.Linear(3, 8, dtype=dtype), torch.nn.Tanh(), torch.nn.Linear(8, 2, dtype=dtype)
        self.net, self.returns, self.schedule = torch.nn.Sequential(*layers), returns, schedule
        self.start = self.weights()

    def weights(self):
        return torch.cat([p.detach().flatten() for p in self.parameters()])

    def errors(self, batch):
        return (self.net(batch[:, :3]) - batch[:, 3:]).square()

    def training_step(self, batch, batch_idx):
        errors = self.errors(batch)
        if self.returns in ("terms", "their sum"):
            chosen = batch[:, 0] > 0  # the second term has a count of its own, which may be 0
            terms = {"all": errors[:, 0].mean(), "some": errors[chosen, 1].sum() / chosen.sum().clamp(min=1)}
            if self.returns == "their sum":
                return sum(terms.values())
            return {"terms": terms, "weight": {"all": len(batch), "some": chosen.sum()}}
        return errors.mean() if self.returns == "loss" else {"loss": errors.mean(), "weight": len(batch)}

    def validation_step(self, batch, batch_idx):
        self.log("valid", self.errors(batch).mean(), batch_size=len(batch))

    def configure_optimizers(self):
        # Unlike Adam, SGD shows a wrong scale.
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)
        return (
            {"optimizer": optimizer, "lr_scheduler": self.schedule(optimizer)} if self.schedule else optimizer
        )


class Net(Behaviour, lightning.LightningModule):
    pass


class Loader:
    """Gives ready batches, and goes on where a checkpoint left it."""

    def __init__(self, items):
        self.items, self.position = items, 0

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        self.position %= len(self.items)
        while self.position < len(self.items):
            self.position += 1
            yield self.items[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def fit(module, data, valid=None, ckpt_path=None, package=lightning, **flags):
    trainer = package.Trainer(**{**QUIET, "max_epochs": 3, **flags})
    trainer.fit(module, Loader(data), valid and Loader(valid), ckpt_path=ckpt_path)
    return module


def accumulated(module, data=None, settings=None, callbacks=(), **flags):
    callbacks = [Accumulate(**settings or {}), *callbacks]
    return fit(module, data or batches(), **{"accumulate_grad_batches": K, "callbacks": callbacks, **flags})


def large(module, data=None, **flags):
    return fit(module, joined(data or batches()), **flags)


def distance(one, other):
    return float((one.weights() - other.weights()).abs().max())


def assert_same(ours, reference, tolerance=1e-13):
    assert (reference.weights() - reference.start).abs().max() > 1e-2, "the reference did not train"
    assert distance(ours, reference) <= tolerance
    assert ours.trainer.global_step == reference.trainer.global_step


class SaveAfter(lightning.Callback):
    """Writes saved.ckpt after so many batches."""

    def __init__(self, count):
        self.left = count

    def on_train_batch_end(self, trainer, *_):
        self.left -= 1
        if not self.left:
            trainer.save_checkpoint("saved.ckpt")


def slurm(rank=0, ranks=1):
    """The context of a job's task. Its `scontrol` only writes its arguments to requeued.txt."""
    folder = Path(f"bin{rank}").absolute()
    folder.mkdir(exist_ok=True)
    (folder / "scontrol").write_text('#!/bin/sh\necho "$@" >> requeued.txt\n')
    (folder / "scontrol").chmod(0o755)
    task = {
        "JOB_ID": 7,
        "NTASKS": ranks,
        "NTASKS_PER_NODE": ranks,
        "PROCID": rank,
        "LOCALID": rank,
        "NODEID": 0,
        "NODELIST": "127.0.0.1",
    }
    variables = {f"SLURM_{name}": str(value) for name, value in task.items()}
    return mock.patch.dict(os.environ, variables, PATH=f"{folder}:{os.environ['PATH']}")


class Signalled(lightning.Callback):
    """Gets Slurm's warning inside the given backward pass."""

    def __init__(self, count):
        self.left = count

    def on_before_backward(self, trainer, module, loss):
        assert isinstance(trainer._accelerator_connector.cluster_environment, SLURMEnvironment)
        self.left -= 1
        if not self.left:
            self.hook = module.net[0].weight.register_hook(self.send)

    def send(self, _):
        self.hook.remove()
        signal.raise_signal(signal.SIGUSR1)


class Unpacking(Net):
    """Its batches are dicts."""

    def training_step(self, batch, batch_idx):
        return self.errors(batch["rows"]).mean()


class Replacing(lightning.Callback):
    """Brings in another optimizer before the given batch of the second epoch."""

    def __init__(self, batch_idx, params=lambda module: module.parameters()):
        self.batch_idx, self.params = batch_idx, params

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, self.batch_idx):
            trainer.optimizers = [torch.optim.SGD(self.params(module), lr=0.02, momentum=0.9)]
