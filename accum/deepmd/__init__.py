"""Correct accumulation for DeePMD-kit's trainers. docs/deepmd.md has the keys.

In this package, "stock" means DeePMD-kit as it runs without accum, and `stock` is its own object or function.
"""

from __future__ import annotations

from typing import Any

from .. import Accumulator, ConfigError
from . import plugin, trainers
from .run.attaching import attach

__all__ = ["wrap"]


def wrap(trainer: Any, acc_freq: int = 1, **keys: Any) -> Accumulator:
    """Make `trainer.run()` accumulate, in place, and return the `Accumulator` that does it.

    `keys` are those of `training.accum`, and `gradient_max_norm`, which defaults to the trainer's own.
    """
    plugin.require_hooks(trainers.variant_of(trainer))
    if not trainers.origin_of(trainer).training:
        raise ConfigError("accum must see the trainer being built. Move `import accum.deepmd` before that.")
    return attach(trainer, acc_freq, keys)
