"""How a trainer writes its checkpoints."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...runs import files
from .. import patches
from ..internals import POINTER, log
from .view import Job


class Saving(Job, ABC):
    """Writes a trainer's checkpoints."""

    def stock_position(self, checkpoint: dict[str, Any]) -> int:
        """Return the position of a checkpoint of `dp`'s.

        It stores the index of the last batch done, and 0 with a rate of 0 if none was.
        """
        infos = checkpoint.get("model", {}).get("_extra_state", {}).get("train_infos", {})
        return self.stock.start_step + 1 if self.stock.start_step or infos.get("lr") else 0

    @abstractmethod
    def save(self, position: int, rate: float) -> None:
        """Write and publish the checkpoints of `position`. Every rank calls it."""

    def _save_model(self, position: int, rate: float) -> None:
        """Save for a trainer that has no store of checkpoints.

        Its own pruning goes by age and the start of a name, and so would take other runs' files.
        """
        stock = self.stock
        path = stock.latest_model = Path(f"{stock.save_ckpt}-{position}{self.view.package.suffix}")
        if self.view.rank == 0 or self.view.zero_stage:
            with patches.CHECKPOINTS_KEPT.replace(math.inf, on=stock):
                stock.save_model(path, lr=rate, step=max(position - 1, 0))
        if self.view.rank == 0:
            files.publish(path, stock.save_ckpt, POINTER)
            past = [
                p
                for n, p in files.numbered(Path(stock.save_ckpt), self.view.package.suffix).items()
                if n <= position
            ]
            for old in past[: -stock.max_ckpt_keep] if stock.max_ckpt_keep > 0 else ():
                old.unlink()
            log.info("Saved model to %s", path)

    @contextmanager
    def saving_through(self, save: Callable[[Any, Any], None]) -> Iterator[None]:
        """Have `save(checkpoint, path)` write the files.

        Stock builds, writes and prunes in one method, with no hook between. So for that method's
        duration, and in the trainer's module alone, the framework's name stands for one with our `save`.
        """
        backend, library = self.view.package.name, files.WithSave(self.view.framework.lib, save)

        def write_with_library(write: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with patches.SAVING_LIBRARY[backend].replace(library):
                write(*args, **kwargs)

        with patches.WRITE_CHECKPOINT[backend].wrap(write_with_library, on=self.stock):
            yield

    def change_bias(self) -> None:
        """Fit the output's bias anew. Every rank calls it."""
        for task in self.view.tasks if self.view.rank == 0 else ():
            model, sample = self.view.of_task("model", task), self.view.of_task("get_sample_func", task)
            self.view.package.module("train.training").model_change_out_bias(model, sample)
