"""Checks that a trainer can take accum's settings, and gives it accum's training loop."""

from __future__ import annotations

from typing import Any

from ... import Accumulator, ConfigError
from ..input.settings import Settings
from ..internals import log
from ..trainers import Trainer, variant_of
from .loop import TrainingLoop


def attach(stock: Any, acc_freq: Any, keys: dict[str, Any]) -> Accumulator:
    """Make `stock.run()` accumulate, with these keys of `training.accum`, and return the accumulator."""
    trainer, keys = Trainer(stock, variant_of(stock)), dict(keys)
    settings = Settings.parse(acc_freq, keys.pop("gradient_max_norm", stock.gradient_max_norm), keys)
    asked = trainer.origin.training.get("acc_freq", 1)
    if asked not in (1, settings.acc_freq):
        log.warning("accum: wrap's acc_freq=%d overrides the input's %s.", settings.acc_freq, asked)
    allowed_for = trainer.origin.epoch_batches
    if allowed_for is not None and allowed_for != settings.batches_per_epoch_unit(trainer.ranks):
        raise ConfigError(
            "The trainer has already turned numb_epoch into a number of batches. To count updates, give "
            "numb_steps, or put acc_freq and training.accum into the input before building the trainer."
        )
    if trainer.origin.ordered and settings.data_order == "stock":
        raise ConfigError(
            'The trainer was built for data_order "global". Put "data_order": "stock" into the input\'s '
            "training.accum before building it."
        )
    if settings.resume and trainer.origin.resumed is None:
        raise ConfigError(
            "training.accum.resume works with `accum train` and `dp train`, but a script has built this "
            "trainer already. Drop the key, and build the trainer with restart_model."
        )
    if not trainer.origin.wanted and stock.restart_training and getattr(stock, "_lora_enabled", False):
        raise ConfigError(
            "The trainer has reset the checkpoint's LoRA adapters. Put training.accum into the input before "
            "building it."
        )
    loop = TrainingLoop(trainer, settings)
    trainer.origin.run = loop.run
    return loop.acc
