"""Keeps Lightning's loops in step with the updates: its counters, its schedulers and its stops."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

from .takeover import Takeover


class Pacing:
    """Lightning takes it that each window's last batch makes an update, and that it may stop after any."""

    def __init__(self, trainer: Any, takeover: Takeover, undo: ExitStack) -> None:
        self._trainer, self._takeover = trainer, takeover
        self._loop = loop = trainer.fit_loop.epoch_loop
        self._steps = loop.automatic_optimization.optim_progress.optimizer.step
        self._counted = self._steps.total.completed
        self._skips = takeover.acc.counters.skipped
        self._skipped = False  # whether the last window was
        self._stop_waits = False
        self._first_batch = loop.batch_progress.total.processed
        for owner, name, replacement in (
            (loop, "update_lr_schedulers", self._schedule),
            (loop, "on_advance_end", self._end_batch),
            (trainer.fit_loop, "on_advance_end", self._end_epoch),
        ):
            undo.enter_context(patch.object(owner, name, partial(replacement, getattr(owner, name))))

    def _schedule(self, stock: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        """Lightning calls this straight after each batch, and for plateau schedulers after validation."""
        if interval != "step" or self._loop._should_accumulate():
            return stock(interval, update_plateau_schedulers)
        if not update_plateau_schedulers:
            self._settle()
        if self._skipped:
            return None
        # Lightning asks whether `frequency` divides the epoch's batches. It is to divide its updates.
        with ExitStack() as paced:
            for config in self._trainer.lr_scheduler_configs:
                if config.interval == "step" and config.frequency != 1:
                    due = self._steps.current.completed % config.frequency == 0
                    paced.enter_context(
                        patch.object(config, "frequency", 1 if due else self._loop.batch_idx + 2)
                    )
            return stock(interval, update_plateau_schedulers)

    def _settle(self) -> None:
        """At a window's end, make `global_step` say what became of it."""
        if self._takeover.batches and self._steps.total.completed == self._counted:
            self._takeover.finish_window()  # its last batch was None, or a hook ended the epoch
        self._takeover.drop_window()  # if the module's optimizer_step chose not to step
        skips, self._skips = self._skips, self._takeover.acc.counters.skipped
        self._skipped = self._skips > skips
        if self._skipped:
            self._steps.increment_by(-1)
        self._counted = self._steps.total.completed

    def _end_batch(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        self._defer_stop()
        stock(fetcher)  # validation, which may ask for a stop too
        self._defer_stop()

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        trainer = self._trainer
        if self._takeover.batches:  # the loader has run out before its length
            with patch.object(self._loop.batch_progress, "is_last_batch", True):
                self._loop.update_lr_schedulers("step", update_plateau_schedulers=False)
            self._loop._batches_that_stepped += 1
        # In the epoch that it resumes, Lightning skips plateau schedulers even when it has their metrics.
        monitors = {config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau}
        trained = self._loop.batch_progress.total.processed > self._first_batch
        if trainer.fit_loop.restarting and trained and monitors <= trainer.callback_metrics.keys():
            trainer.fit_loop._restarting = False
        stock()

    def _defer_stop(self) -> None:
        asked = self._stop_waits or self._trainer.should_stop
        self._stop_waits = asked and self._loop._should_accumulate()
        self._trainer.should_stop = asked and not self._stop_waits
