"""What is known of a stock trainer from before it was built."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...backends.framework import Framework
from ...runs import files
from ...runs.folder import Folder


@dataclass
class Origin:
    """What a stock trainer was built from and does not keep, and what accum has made of it."""

    training: dict[str, Any] = field(default_factory=dict)
    validating: dict[str, Any] | None = None
    restart: str | None = None
    weights: str | None = None
    """The checkpoint of `--init-model` or `--finetune`."""
    finetunes: bool = False
    resumed: bool | None = None
    """Whether `resume` chose `restart`. It is None if a script built the trainer, and no command."""
    folder: Folder | None = None
    """The run's folder, if a command holds it."""
    earlier: files.EarlierRun = field(default_factory=files.EarlierRun)
    wanted: bool = False
    """Whether the input or the command asks for accum."""
    epoch_batches: float | None = None
    """The batches that a unit of its length stands for, if that was given in epochs."""
    ordered: bool = False
    """Whether it was built for accum's sampler."""
    seed: int = -1
    """The sampler's seed, once it is chosen."""
    run: Callable[[], None] | None = None

    def choose_seed(self, framework: Framework) -> None:
        """Take the input's seed, or else one that rank 0 draws. Every rank calls it."""
        if self.training.get("seed") is not None:
            self.seed = self.training["seed"] % 2**32
        elif self.seed < 0:
            self.seed = framework.gather(secrets.randbits(31))[0]

    def section(self, task: str, training: bool) -> Mapping[str, Any]:
        """Return the part of the input that names a task's data."""
        of_task = (self.training.get("data_dict") or {}).get(task, self.training)
        return of_task.get("training_data" if training else "validation_data") or {}


def origin_of(stock: Any) -> Origin:
    return vars(stock).setdefault("_accum", Origin())
