"""A resumed run with a plain DataLoader sees the batches that the uninterrupted one does."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader

from accum.lightning import Accumulate

from .problem import QUIET, K, Net, SaveAfter, Signalled, assert_same, batches, slurm

(ROWS,) = batches([29])
LOADERS = {
    "in order": lambda size: DataLoader(ROWS, size),
    "shuffled": lambda size: DataLoader(ROWS, size, shuffle=True),
    "own generator": lambda size: DataLoader(ROWS, size, True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda size: DataLoader(ROWS, size, shuffle=True, num_workers=1),
    "lasting workers": lambda size: DataLoader(ROWS, size, True, num_workers=1, persistent_workers=True),
}


def run(loader, *callbacks, module=None, ckpt_path=None, **flags):
    module, flags = module or Net("loss"), {**QUIET, "max_epochs": 3, "accumulate_grad_batches": K, **flags}
    trainer = lightning.Trainer(callbacks=[Accumulate(), *callbacks], **flags)
    trainer.fit(module, LOADERS[loader](3), DataLoader(ROWS, 29), ckpt_path=ckpt_path)
    return module


def large(loader):
    module = Net("loss")
    lightning.Trainer(**QUIET, max_epochs=3).fit(module, LOADERS[loader](3 * K), DataLoader(ROWS, 29))
    return module


@pytest.mark.filterwarnings("error:.*not resumable")
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("count", [2, 10, 14, 19])
def test_after_a_requeue(loader, count):
    reference = large(loader)
    with slurm():
        assert_same(run(loader, Signalled(count)), reference)
        assert_same(run(loader), reference)


@pytest.mark.parametrize("loader", ["shuffled", "own generator"])
@pytest.mark.parametrize("when", ["a batch's end", "validation's end", "an epoch's end"])
def test_after_a_checkpoint(loader, when):
    saver = ModelCheckpoint(".", "saved", save_on_train_epoch_end=when == "an epoch's end")
    saver = SaveAfter(16) if when == "a batch's end" else saver
    run(loader, saver, max_epochs=2, enable_checkpointing=True)
    assert_same(run(loader, ckpt_path="saved.ckpt"), large(loader))


def test_after_an_exception_no_batch_is_lost_or_repeated():
    seen = []

    class Failing(Net):
        def training_step(self, batch, batch_idx):
            seen.append(batch)
            return super().training_step(batch, batch_idx)

        def on_after_backward(self):
            if len(seen) == 6:
                raise KeyError("interrupted")

    saver = OnExceptionCheckpoint(".", "saved")
    with pytest.raises(KeyError, match="interrupted"):
        run("shuffled", saver, module=Failing(), enable_checkpointing=True)
    run("shuffled", module=Failing(), ckpt_path="saved.ckpt", max_epochs=1)
    assert sorted(torch.cat(seen).tolist()) == sorted(ROWS.tolist())


def test_the_loader_keeps_its_sampler_and_is_handed_back():
    loader, seen = LOADERS["shuffled"](3), []
    before = dict(vars(loader))
    looking = LambdaCallback(on_train_batch_end=lambda *_: seen.append(loader.batch_sampler))
    lightning.Trainer(**QUIET, max_epochs=1, callbacks=[Accumulate(), looking]).fit(Net(), loader)
    assert set(seen) == {before["batch_sampler"]} and vars(loader).keys() == before.keys()
