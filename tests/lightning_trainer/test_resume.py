"""Checkpoints, and windows that a stop leaves open."""

import launch
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner

from accum import ConfigError
from accum.lightning import Accumulate

from .problem import (
    QUIET,
    SIZES,
    K,
    Loader,
    Net,
    SaveAfter,
    accumulated,
    assert_same,
    batches,
    fit,
    joined,
    large,
)

FIXTURES = launch.TESTS / "fixtures"


@pytest.mark.parametrize("returns", ["weight", "terms"])
@pytest.mark.parametrize("count", [14, 16], ids=["at a boundary", "inside a window"])
def test_a_resumed_run_is_the_uninterrupted_one(count, returns):
    accumulated(Net(returns), callbacks=[SaveAfter(count)], max_epochs=2)
    updates = []
    ours = accumulated(Net(returns), ckpt_path="saved.ckpt", settings={"on_update": updates.append})
    assert_same(ours, large(Net("their sum" if returns == "terms" else "loss")))
    assert [update.index for update in updates] == [4, 5, 6, 7, 8]
    assert "Accumulate" in torch.load("saved.ckpt", weights_only=True)["callbacks"]


@pytest.mark.parametrize("count", [10, 20, 30])
def test_a_checkpoint_from_an_epochs_last_batch_loses_neither_its_validation_nor_its_plateau_step(count):
    def on_plateau(optimizer):
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
        return {"scheduler": plateau, "monitor": "valid"}

    flags, epochs = {"valid": batches([8], 1)}, []
    whole = accumulated(Net(schedule=on_plateau), callbacks=[SaveAfter(count)], **flags)
    note = LambdaCallback(on_validation_end=lambda trainer, _: epochs.append(trainer.current_epoch))
    ours = accumulated(Net(schedule=on_plateau), callbacks=[note], ckpt_path="saved.ckpt", **flags)
    assert_same(ours, large(Net(schedule=on_plateau), **flags))
    assert epochs == list(range(count // 10 - 1, 3))
    rates = [net.trainer.optimizers[0].param_groups[0]["lr"] for net in (ours, whole)]
    assert rates[0] == rates[1]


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


def test_an_exception_after_a_backward_pass_loses_no_batch():
    class Failing(Net):
        def on_after_backward(self):
            if self.trainer.fit_loop.batch_idx == 5:
                raise KeyError("interrupted")

    saver = OnExceptionCheckpoint(".", "saved")
    with pytest.raises(KeyError, match="interrupted"):
        accumulated(Failing(), callbacks=[saver], enable_checkpointing=True)
    updates = []
    accumulated(Net(), ckpt_path="saved.ckpt", settings={"on_update": updates.append}, max_epochs=1)
    assert sum(update.weight for update in updates) == sum(SIZES[K:])


def test_a_saved_window_goes_on_under_another_length():
    accumulated(Net(), callbacks=[SaveAfter(2)], max_epochs=1)
    ours = accumulated(Net(), ckpt_path="saved.ckpt", accumulate_grad_batches=2, max_epochs=1)
    assert_same(ours, fit(Net(), [torch.cat(batches()[:4]), *joined(batches()[4:], 2)], max_epochs=1))


@pytest.mark.parametrize("number", [1, 2, 3])
def test_every_format_loads(number):
    """Each was saved two batches into a window. In format 1 a plain loss has the weight 1."""
    data = batches([3] * 10)
    ours = accumulated(Net("loss"), data, ckpt_path=FIXTURES / f"lightning-format-{number}.ckpt")
    assert_same(ours, large(Net(), data))


def test_a_later_format_is_refused():
    checkpoint = torch.load(FIXTURES / "lightning-format-2.ckpt")
    checkpoint["callbacks"]["Accumulate"]["format"] = 4
    torch.save(checkpoint, "saved.ckpt")
    with pytest.raises(ConfigError, match=r"format 4.*Upgrade"):
        accumulated(Net(), ckpt_path="saved.ckpt")


def test_a_checkpoint_fits_an_optimizer_that_has_just_come_in():
    class Head(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.net[2].parameters(), lr=0.05)

    class Switching(Net):
        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.trainer.optimizers = [Head.configure_optimizers(self)]
                self.trainer.save_checkpoint("saved.ckpt")

    whole = accumulated(Switching())
    assert_same(accumulated(Head(), ckpt_path="saved.ckpt"), whole)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end"])
def test_a_stop_inside_a_window_waits_for_its_end(hook):
    def stop(trainer, *_):
        trainer.should_stop |= trainer.fit_loop.batch_idx == 4

    stopping = LambdaCallback(**{hook: stop})
    ours = accumulated(Net(), valid=batches([2]), val_check_interval=5, callbacks=[stopping])
    assert_same(ours, large(Net(), max_steps=2))


def test_a_window_that_an_epoch_leaves_open_is_applied():
    class Skipping(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 9 else None

    def schedule(optimizer):
        return {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7), "interval": "step"}

    assert_same(accumulated(Skipping(schedule=schedule)), large(Net(schedule=schedule), batches()[:9]))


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
