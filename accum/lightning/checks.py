"""What the callback refuses: settings that Lightning owns, and trainers that cannot be made exact."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from .. import ConfigError, arguments
from .patches import LIGHTNING

_OWNED_BY_LIGHTNING = {
    "acc_freq": "Trainer(accumulate_grad_batches=...)",
    "budget": "Trainer(accumulate_grad_batches=...)",
    "scheduler": "the module's configure_optimizers",
    "scaler": "Trainer(precision=...)",
    "group": "Trainer(strategy=...)",
    "allreduce": "Trainer(strategy=...)",
    "max_size": "max_atoms, with NequIP,",
    "on_gradients": "the hook on_before_optimizer_step",
}
# accum does the work of these methods, so another version of one would never run.
_BYPASSED = ("pre_backward", "backward", "post_backward", "optimizer_step")
# NequIP's strategy for compiled models only averages the gradients there, which accum does instead.
_HARMLESS = {"nequip.train.simple_ddp.SimpleDDPStrategy.post_backward"}


def package_of(trainer: Any) -> Any:
    """`lightning.pytorch`, or its twin `pytorch_lightning`, whose classes are distinct."""
    twin = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__)
    return importlib.import_module("pytorch_lightning" if twin else "lightning.pytorch")


def is_nequips(module: Any) -> bool:
    """Whether its `training_step` is NequIP's own, and so known to be one loss of the model's outputs."""
    base = getattr(sys.modules.get("nequip.train"), "NequIPLightningModule", None)
    return base is not None and getattr(module.training_step, "__func__", None) is base.training_step


def check_no_nequip_settings(module: Any, max_atoms: int | str | None, verify: bool) -> None:
    for name, value, is_set in (
        ("max_atoms", max_atoms, max_atoms not in ("auto", None)),
        ("verify", verify, verify),
    ):
        if is_set:
            raise ConfigError(
                f"{name} is {value}, but only NequIP's own training_step can be cut and checked, and "
                f"{type(module).__name__} has another. Leave {name} out."
            )


def check_settings(max_atoms: Any, verify: Any, settings: Mapping[str, Any]) -> None:
    if not isinstance(verify, bool):
        raise ConfigError(f"verify is {verify!r}, but it must be true or false.")
    if max_atoms not in ("auto", None) and (type(max_atoms) is not int or max_atoms < 1):
        raise ConfigError(f'max_atoms is {max_atoms!r}, but it must be an integer >= 1, "auto" or None.')
    known = [key.name for key in arguments() if key.name not in _OWNED_BY_LIGHTNING]
    known += ["on_update", "max_atoms", "verify"]
    for name in settings:
        if name in _OWNED_BY_LIGHTNING:
            raise ConfigError(f"Accumulate takes no {name}. Use {_OWNED_BY_LIGHTNING[name]} instead.")
        if name not in known:
            raise ConfigError(f"Accumulate has no setting {name!r}. It takes {', '.join(known)}.")


def check_trainer(trainer: Any, module: Any, settings: Mapping[str, Any]) -> None:
    for refusal in _refusals(package_of(trainer), trainer, module, settings):
        raise ConfigError(refusal)
    LIGHTNING.check("torch", trainer=trainer)
    LIGHTNING.warn_if_untested("Compare a short run with one of large batches before you rely on it.")


def _refusals(pl: Any, trainer: Any, module: Any, settings: Mapping[str, Any]) -> Iterator[str]:
    strategy, precision = trainer.strategy, trainer.precision_plugin
    if not module.automatic_optimization:
        yield (
            "Accumulate needs automatic optimization. With automatic_optimization = False, use an "
            "accum.Accumulator in training_step instead."
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        yield (
            "Accumulate cannot make training_step(dataloader_iter) exact, because Lightning then clears the "
            "gradients inside a window. Take `batch` instead."
        )
    single, ddp = pl.strategies.SingleDeviceStrategy, pl.strategies.DDPStrategy
    if not isinstance(strategy, single | ddp) or strategy.handles_gradient_accumulation:
        yield f'Accumulate cannot make {type(strategy).__name__} exact. Use one device, or strategy="ddp".'
    if getattr(strategy, "_model_averaging_period", None) is not None:
        yield "Accumulate cannot make post-local SGD exact. Remove DDPStrategy's model_averaging_period."
    for owner, names, stock in (
        (strategy, _BYPASSED, (single, ddp)),
        (precision, _BYPASSED, (pl.plugins.Precision, pl.plugins.MixedPrecision)),
        (module, ("backward",), (pl.LightningModule,)),
    ):
        for name in names:
            method = getattr(type(owner), name)
            is_stock = any(method is getattr(kind, name) for kind in stock)
            if not is_stock and f"{method.__module__}.{method.__qualname__}" not in _HARMLESS:
                yield (
                    f"{type(owner).__name__} overrides {name}(), which would never run, because Accumulate "
                    "makes the backward pass and the update itself. Use a class without the override, and "
                    "move its work to on_after_backward or on_before_optimizer_step."
                )
    if settings.get("noise_scale") and is_nequips(module):
        yield "NequIP's window runs as one batch, so noise_scale has no smaller one to compare. Leave it out."
    if settings.get("max_grad_norm") and trainer.gradient_clip_val:
        yield "Both max_grad_norm and the trainer's gradient_clip_val are set. Keep one."
