"""With the callback, each update is the one that Lightning makes from the joined batch."""

import csv
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.plugins import MixedPrecision
from torch.optim import lr_scheduler

from accum import UsageError
from accum.lightning import Accumulate

from .problem import (
    QUIET,
    Behaviour,
    K,
    Loader,
    Net,
    Replacing,
    Unpacking,
    accumulated,
    assert_same,
    batches,
    distance,
    fit,
    joined,
    large,
)


@pytest.mark.parametrize(
    ("returns", "plain"),
    [("loss", "loss"), ("weight", "loss"), ("terms", "their sum")],
    ids=["only the callback", "a weight", "terms"],
)
def test_the_update_is_the_large_batchs(returns, plain):
    data = batches()
    reference = large(Net(plain), data)
    assert_same(accumulated(Net(returns), data), reference)
    assert distance(fit(Net(plain), data, accumulate_grad_batches=K), reference) > 1e-3, (
        "Lightning's is right"
    )


def test_the_size_is_found_in_a_nested_batch():
    data = [{"names": ["a"] * len(b), "rows": b, "more": (b[:, 0], None)} for b in batches()]
    assert_same(accumulated(Unpacking(), data), large(Net()))


def test_an_unclear_size_is_harmless_while_a_windows_batches_are_alike():
    plain = batches([3] * 4 + [5] * 4 + [2])
    data = [{"none": torch.zeros(0), "rows": b} for b in plain]
    assert_same(accumulated(Unpacking(), data), large(Net(), plain))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=9), st.integers(1, 5))
@settings(max_examples=15)
def test_any_sizes_and_any_window(sizes, k):
    data = batches(sizes)
    assert_same(accumulated(Net("loss"), data, accumulate_grad_batches=k), fit(Net(), joined(data, k)))


@pytest.mark.parametrize("batch_idx", [0, 6], ids=["between windows", "inside one"])
def test_a_callback_may_replace_the_optimizer(batch_idx):
    updates = []
    ours = accumulated(Net(), settings={"on_update": updates.append}, callbacks=[Replacing(batch_idx)])
    assert_same(ours, large(Net(), callbacks=[Replacing(batch_idx // K)]))
    assert [update.index for update in updates] == list(range(9)) and updates[-1].lrs == (0.02,)


def test_an_optimizer_of_other_parameters_comes_in_only_between_windows():
    def head(module):
        return module.net[2].parameters()

    ours = accumulated(Net(), callbacks=[Replacing(4, head)])
    assert_same(ours, large(Net(), callbacks=[Replacing(1, head)]))
    with pytest.raises(UsageError, match=r"other parameters, 2 batch\(es\) into a window"):
        accumulated(Net(), callbacks=[Replacing(6, head)])


def test_the_module_may_set_its_optimizer_and_scheduler_up_again():
    class Restarting(Net):
        def on_train_epoch_start(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    def schedule(optimizer):
        return {"scheduler": decaying(optimizer), "interval": "step", "frequency": 2}

    assert_same(accumulated(Restarting(schedule=schedule)), large(Restarting(schedule=schedule)))


def test_a_window_that_the_module_declines_to_apply_does_not_leak():
    class Declining(Net):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            closure() if self.global_step == 1 else optimizer.step(closure=closure)

    assert_same(accumulated(Declining()), large(Declining()))


def test_a_loader_without_a_length():
    class Stream:
        def __iter__(self):
            return iter(batches())

    ours = Net()
    lightning.Trainer(**QUIET, max_epochs=3, accumulate_grad_batches=K, callbacks=Accumulate()).fit(
        ours, Stream()
    )
    assert_same(ours, large(Net()))


def test_a_loader_that_overstates_its_length():
    class Short(Loader):
        def __len__(self):
            return len(self.items) + 1

    ours = Net()
    trainer = lightning.Trainer(**QUIET, max_epochs=3, accumulate_grad_batches=K, callbacks=Accumulate())
    trainer.fit(ours, Short(batches()))
    assert_same(ours, large(Net()))


def test_the_package_pytorch_lightning():
    class Twin(Behaviour, pytorch_lightning.LightningModule):
        pass

    assert_same(accumulated(Twin(), package=pytorch_lightning), large(Net()))


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_gradient_clip_val(algorithm):
    flags = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": algorithm}
    reference = large(Net(), **flags)
    assert_same(accumulated(Net(), **flags), reference)
    assert distance(reference, large(Net())) > 1e-2


def test_settings_reach_the_accumulator():
    updates = []
    ours = accumulated(Net(), settings={"max_grad_norm": 0.1, "on_update": updates.append})
    assert_same(ours, large(Net(), gradient_clip_val=0.1), tolerance=1e-6)  # PyTorch adds 1e-6 to the norm
    assert [(update.micro_steps, update.weight) for update in updates] == [(4, 11), (4, 15), (2, 7)] * 3


def decaying(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.7)


def on_plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)


@pytest.mark.parametrize(
    ("make", "config"),
    [
        (decaying, {"interval": "step"}),
        (decaying, {"interval": "step", "frequency": 2}),
        (decaying, {"interval": "step", "frequency": 3}),
        (decaying, {"interval": "epoch"}),
        (on_plateau, {"interval": "epoch", "monitor": "valid"}),
    ],
    ids=["by step", "every 2 steps", "every 3 steps", "by epoch", "plateau"],
)
def test_schedulers(make, config):
    def schedule(optimizer):
        return {"scheduler": make(optimizer), **config}

    ours, reference = (run(Net(schedule=schedule), valid=batches([8], 1)) for run in (accumulated, large))
    assert_same(ours, reference)
    rates = [module.trainer.optimizers[0].param_groups[0]["lr"] for module in (ours, reference)]
    assert rates[0] == rates[1] < 0.1
    assert ours.trainer.lr_scheduler_configs[0].frequency == config.get("frequency", 1)


def test_a_window_that_changes_between_epochs():
    growing = callbacks.GradientAccumulationScheduler({0: 2, 1: 5})
    ours = accumulated(Net(), callbacks=[growing], accumulate_grad_batches=1, max_epochs=2)
    assert_same(ours, fit(Net(), joined(batches(), 2) + joined(batches(), 5), max_epochs=1))


def test_validation_inside_a_window_may_use_the_gradients():
    class Probing(Net):
        validations = 0

        def validation_step(self, batch, batch_idx):
            self.validations += 1
            self.zero_grad()
            with torch.enable_grad():
                self.errors(batch).mean().backward()

    ours = accumulated(Probing(), valid=batches([8], 1), val_check_interval=3, num_sanity_val_steps=0)
    assert ours.validations == 9
    assert_same(ours, large(Net()))


def test_a_batch_that_returns_none_is_left_out():
    class Picky(Net):
        def training_step(self, batch, batch_idx):
            return None if batch_idx in (0, 3, 5) else super().training_step(batch, batch_idx)

    data = batches()
    kept = [torch.cat([data[i] for i in window]) for window in ([1, 2], [4, 6, 7], [8, 9])]
    assert_same(accumulated(Picky()), fit(Net(), kept))


def test_a_window_whose_last_batch_is_none_is_applied():
    data = batches()
    kept = [torch.cat(data[:3]), *joined(data)[1:]]
    data[3] = None
    with pytest.warns(UserWarning, match="yielded None"):
        assert_same(accumulated(Net(), data), fit(Net(), kept))


@pytest.mark.parametrize("closure_first", [False, True])
def test_the_modules_own_optimizer_step_runs_round_the_update(closure_first):
    class Decaying(Net):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + self.global_step)
            if closure_first:
                closure()
                optimizer.step()
            else:
                optimizer.step(closure=closure)
            self.net[0].weight.data.mul_(0.9)

    assert_same(accumulated(Decaying()), large(Decaying()))


def test_the_hooks_run_as_without_it_and_see_the_large_batchs_gradient():
    class Spy(lightning.Callback):
        def __init__(self):
            self.calls, self.gradients = [], []
            for name in (
                "on_before_zero_grad",
                "on_before_backward",
                "on_after_backward",
                "on_train_batch_end",
            ):
                setattr(
                    self, name, lambda trainer, *_, name=name: self.calls.append((name, trainer.global_step))
                )

        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.calls.append(("on_before_optimizer_step", trainer.global_step))
            self.gradients.append(torch.cat([p.grad.flatten() for p in module.parameters()]))

    ours, own, whole = Spy(), Spy(), Spy()
    accumulated(Net(), callbacks=[ours], gradient_clip_val=0.1)
    fit(Net(), batches(), callbacks=[own], accumulate_grad_batches=K)
    large(Net(), callbacks=[whole], gradient_clip_val=0.1)
    assert ours.calls == own.calls
    torch.testing.assert_close(ours.gradients, whole.gradients, rtol=0, atol=1e-13)


def test_max_steps_logs_and_checkpoints_count_updates():
    class Logging(Net):
        def training_step(self, batch, batch_idx):
            self.log("norm", self.weights().norm())
            return super().training_step(batch, batch_idx)

    found = {}
    for run in (accumulated, large):
        name = run.__name__
        saver = callbacks.ModelCheckpoint(f"{name}/saved", every_n_train_steps=2, save_top_k=-1)
        flags = {"logger": loggers.CSVLogger(name), "log_every_n_steps": 1, "enable_checkpointing": True}
        module = run(Logging(), callbacks=[saver], max_steps=7, **flags)
        with next(Path(name).rglob("metrics.csv")).open() as file:
            rows = [(int(row["step"]), round(float(row["norm"]), 5)) for row in csv.DictReader(file)]
        found[name] = module, rows, sorted(path.name for path in Path(name, "saved").iterdir())
    ours, reference = found.values()
    assert_same(ours[0], reference[0])
    assert ours[1:] == reference[1:] and len(ours[1]) == 7 and len(ours[2]) == 3


def test_bfloat16_autocast():
    data = batches(dtype=torch.float32)
    ours, reference = (
        run(Net(dtype=torch.float32), data, precision="bf16-mixed") for run in (accumulated, large)
    )
    assert_same(ours, reference, tolerance=3e-3)
    assert distance(ours, accumulated(Net(dtype=torch.float32), data)) > 1e-5, "autocast was off"


@pytest.mark.parametrize(("clip", "frequency"), [("norm", 1), ("value", 2)])
def test_a_window_that_overflows_in_float16_does_not_count(clip, frequency):
    class Overflowing(Net):
        def training_step(self, batch, batch_idx):
            loss = self.errors(batch).mean()
            # Infinite in one parameter, where a clip by value would hide it.
            return loss + 1e38 * self.net[2].bias.sum() if batch_idx == 5 else loss

    def run(how, kind, data):
        scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=1000)
        module = kind(
            schedule=lambda o: {"scheduler": decaying(o), "interval": "step", "frequency": frequency},
            dtype=torch.float32,
        )
        flags = {"gradient_clip_val": 0.3, "gradient_clip_algorithm": clip, "max_steps": 5}
        return how(module, data, plugins=MixedPrecision("16-mixed", "cpu", scaler), **flags), scaler

    data = batches(dtype=torch.float32)
    ours, scaler = run(accumulated, Overflowing, data)
    reference, _ = run(large, Net, data[:4] + data[8:])
    assert_same(ours, reference, tolerance=3e-4)
    schedulers = [module.lr_schedulers() for module in (ours, reference)]
    assert schedulers[0].last_epoch == schedulers[1].last_epoch == {1: 5, 2: 2}[frequency]
    assert scaler.get_scale() == 256 / 2 / 2
