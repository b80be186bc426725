"""Checkpoints, and windows that a stop leaves open."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner

from accum.lightning import Accumulate

from .problem import QUIET, K, Loader, Net, SaveAfter, accumulated, assert_same, batches, fit, joined, large


@pytest.mark.parametrize("returns", ["weight", "terms"])
@pytest.mark.parametrize("count", [14, 16], ids=["at a boundary", "inside a window"])
def test_a_resumed_run_is_the_uninterrupted_one(count, returns):
    accumulated(Net(returns), callbacks=[SaveAfter(count)], max_epochs=2)
    updates = []
    ours = accumulated(Net(returns), ckpt_path="saved.ckpt", settings={"on_update": updates.append})
    assert_same(ours, large(Net("their sum" if returns == "terms" else "loss")))
    assert [update.index for update in updates] == [4, 5, 6, 7, 8]
    assert "Accumulate" in torch.load("saved.ckpt", weights_only=True)["callbacks"]


def test_going_on_from_a_checkpoint_of_large_batches():
    large(Net(), max_epochs=1).trainer.save_checkpoint("saved.ckpt")
    updates = []
    ours = accumulated(Net(), ckpt_path="saved.ckpt", settings={"on_update": updates.append})
    assert_same(ours, large(Net()))
    assert updates[0].index == 3


def test_a_checkpoint_that_lacks_its_window_warns():
    fit(Net(), batches(), accumulate_grad_batches=K, callbacks=[SaveAfter(6)], max_epochs=1)
    with pytest.warns(UserWarning, match="resumes 2 batch.* into a window"):
        accumulated(Net(), ckpt_path="saved.ckpt")


def test_a_checkpoint_after_an_exception_holds_the_window():
    class Failing(Loader):
        def __iter__(self):
            yield from (next(iterator) for iterator in [super().__iter__()] * 6)
            raise OSError("the disk has gone")

    both = [Accumulate(), OnExceptionCheckpoint(".", "saved")]
    trainer = lightning.Trainer(
        **{**QUIET, "enable_checkpointing": True}, accumulate_grad_batches=K, callbacks=both
    )
    with pytest.raises(OSError, match="the disk"):
        trainer.fit(Net(), Failing(batches()))
    assert_same(accumulated(Net(), ckpt_path="saved.ckpt"), large(Net()))


def test_a_stop_inside_a_window_warns_and_applies_nothing():
    class Stopping(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.should_stop = batch_idx == 5

    with pytest.warns(UserWarning, match="2 batch.* when training stopped"):
        ours = accumulated(Stopping())
    assert_same(ours, large(Net(), max_steps=1))


def test_a_window_that_an_epoch_abandons_warns_and_does_not_leak():
    class Skipping(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 9 else None

    with pytest.warns(UserWarning, match="1 batch.* began another window"):
        ours = accumulated(Skipping())
    assert_same(ours, large(Net(), batches()[:8]))


def test_the_trainer_can_be_tuned_and_fitted_twice_and_is_handed_back():
    ours, data = Net(), torch.utils.data.DataLoader(batches(), batch_size=None)
    ours.lr = 0.1
    trainer = lightning.Trainer(**QUIET, max_epochs=1, accumulate_grad_batches=K, callbacks=Accumulate())
    Tuner(trainer).lr_find(ours, data, num_training=3, update_attr=False)
    reference = Net()
    for epochs in (1, 2):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(ours, data)
        fit(reference, joined(batches()), max_epochs=1)
    torch.testing.assert_close(ours.weights(), reference.weights(), rtol=0, atol=1e-13)
    assert not {"backward", "training_step", "optimizer_step"} & vars(trainer.strategy).keys()
    trainer.optimizers[0].step()  # an accumulator that still held it would raise
