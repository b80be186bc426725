"""What cannot be made exact is refused by name, before any weight changes."""

import importlib
import sys
from types import SimpleNamespace

import lightning
import pytest
import torch
from lightning.pytorch import plugins, strategies

from accum import ConfigError, NonFiniteError, UsageError
from accum.lightning import Accumulate

from .problem import QUIET, Net, accumulated, assert_same, batches, fit, joined, large


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"acc_freq": 4}, r"no acc_freq. Use Trainer\(accumulate_grad_batches"),
        ({"budget": 100}, "no budget"),
        ({"scaler": None}, r"Trainer\(precision"),
        ({"max_norm": 1}, "no setting 'max_norm'. It takes .*max_grad_norm"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ConfigError, match=message):
        Accumulate(**settings)


class Manual(Net):
    automatic_optimization = False


class Fetching(Net):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


class OwnBackward(Net):
    def backward(self, loss):
        (2 * loss).backward()


class WithLBFGS(Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class OwnStep(strategies.SingleDeviceStrategy):
    def optimizer_step(self, *args, **kwargs):
        return super().optimizer_step(*args, **kwargs)


class OwnPrecision(plugins.Precision):
    def pre_backward(self, tensor, module):
        return 2 * tensor


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        (Manual, {"accumulate_grad_batches": 1}, "needs automatic optimization"),
        (Fetching, {}, r"training_step\(dataloader_iter\)"),
        (OwnBackward, {}, r"OwnBackward overrides backward\(\)"),
        (WithLBFGS, {}, "LBFGS"),
        (Net, {"strategy": OwnStep()}, r"OwnStep overrides optimizer_step\(\)"),
        (Net, {"plugins": OwnPrecision()}, r"OwnPrecision overrides pre_backward\(\)"),
        (
            Net,
            {"settings": {"max_grad_norm": 1}, "gradient_clip_val": 1},
            "max_grad_norm and .*gradient_clip_val",
        ),
        (Net, {"settings": {"lr_scale": -1}}, "lr_scale is -1"),
    ],
)
def test_refused_at_fit(kind, flags, message):
    module = kind()
    with pytest.raises(ConfigError, match=message):
        accumulated(module, **flags)
    assert torch.equal(module.weights(), module.start)


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"])
def test_strategies_that_shard(name):
    """None of them starts on this hardware, so the hook that `fit` calls gets an empty one."""
    trainer = lightning.Trainer(**QUIET)
    strategy = object.__new__(getattr(strategies, name))
    strategy._precision_plugin = None
    trainer._accelerator_connector.strategy = strategy
    with pytest.raises(ConfigError, match=f"cannot make {name} exact"):
        Accumulate().setup(trainer, Net(), "fit")


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda loss: {"loss": loss, "weight": -1}, "weight"),
        (lambda loss: {"loss": loss, "weight": {"a": 1}}, "weight"),
        (lambda loss: {"terms": loss, "weight": 1}, "dict of losses"),
        (lambda loss: {"terms": {"a": loss}, "weight": {"b": 1}}, "'[ab]'"),
    ],
)
def test_bad_outputs(output, message):
    class Bad(Net):
        def training_step(self, batch, batch_idx):
            return output(self.errors(batch).mean())

    with pytest.raises(UsageError, match=message):
        accumulated(Bad())


@pytest.mark.parametrize(
    ("pack", "unpack", "message"),
    [
        (lambda b: (torch.zeros(7), b), lambda b: b[1], r"lengths \[7, 3\], and those of another \[7, 1\]"),
        (list, torch.stack, r"lengths \[5, 5, 5\], and those of another \[5\]"),
        (lambda b: SimpleNamespace(rows=b), lambda b: b.rows, "SimpleNamespace that shows no tensor"),
    ],
    ids=["two lengths", "a list of samples", "an object"],
)
def test_a_batch_whose_size_is_unclear_needs_a_weight(pack, unpack, message):
    class Packed(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(unpack(batch), batch_idx)

    data, module = [pack(batch) for batch in batches()], Packed("loss")
    with pytest.raises(UsageError, match=message + '.*"weight": n'):
        accumulated(module, data)
    assert torch.equal(module.weights(), module.start)
    assert_same(accumulated(Packed("weight"), data), large(Net()))


def test_arguments_for_the_optimizer_are_not_dropped():
    class Passing(Net):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.step(closure=closure, hint=1)

    with pytest.raises(UsageError, match="was given hint"):
        accumulated(Passing())


def test_a_gradient_that_is_not_finite_raises_or_is_skipped():
    data, module = batches(), Net()
    data[1][0, 0] = torch.nan
    with pytest.raises(NonFiniteError):
        accumulated(module, data)
    assert torch.equal(module.weights(), module.start)
    ours = accumulated(Net(), data, settings={"nonfinite": "skip"})
    assert_same(ours, fit(Net(), joined(data)[1:]))


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning", None)
    monkeypatch.delitem(sys.modules, "accum.lightning")
    with pytest.raises(ImportError, match=r'pip install "accum\[lightning\]"'):
        importlib.import_module("accum.lightning")


def test_an_untested_version_warns_and_runs(monkeypatch):
    monkeypatch.setattr("accum.lightning.patches.LIGHTNING.version", lambda: "2.9.0")
    with pytest.warns(UserWarning, match="tested with Lightning 2.6.6, not 2.9.0"):
        assert_same(accumulated(Net()), large(Net()))


def test_moved_internals_are_named(monkeypatch):
    monkeypatch.delattr(plugins.Precision, "_after_closure")
    with pytest.raises(ConfigError, match=r"_after_closure.*lightning==2\.6\.6"):
        accumulated(Net())
