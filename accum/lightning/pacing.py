"""Keeps Lightning's loops in step with the updates: its counters, its schedulers and its stops."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from ..patches import replaced
from . import patches
from .takeover import Takeover


def reopen_epoch(checkpoint: Mapping[str, Any]) -> None:
    """Count the last batch of a checkpoint that `awaits_validation` as complete.

    Lightning then takes up that epoch. Otherwise it would go on to the next, without validating.
    """
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    for span in ("total", "current"):
        progress[span]["completed"] = progress[span]["processed"]


class Pacing:
    """Lightning takes it that each window's last batch makes an update, and that it may stop after any.

    `loaded` is the callback's part of the checkpoint from which this fit goes on.
    """

    def __init__(self, trainer: Any, takeover: Takeover, loaded: Mapping[str, Any], undo: ExitStack) -> None:
        self._trainer, self._takeover = trainer, takeover
        self._loop = loop = trainer.fit_loop.epoch_loop
        self._steps = loop.automatic_optimization.optim_progress.optimizer.step
        self._counted = self._steps.total.completed
        self._skips = takeover.acc.counters.skipped
        self._skipped = False  # whether the last window was
        self._stop_waits = False
        self._first_batch = loop.batch_progress.total.processed
        self._plateau_done = -1  # the last epoch after which the plateau schedulers have stepped
        self._owed = self._make_up_for(loaded["plateau"]) if loaded.get("plateau") else {}
        self._owes_validation = loaded.get("awaits_validation", False)
        self._is_reopened = self._owes_validation or bool(self._owed)  # an epoch whose batches are all done
        undo.enter_context(patches.SCHEDULE.wrap(self._schedule, on=loop))
        undo.enter_context(patches.END_BATCH.wrap(self._end_batch, on=loop))
        undo.enter_context(patches.END_EPOCH.wrap(self._end_epoch, on=trainer.fit_loop))

    # Lightning saves an epoch's checkpoints before it steps the plateau schedulers, and a resume skips them.

    def _on_plateau(self) -> list[Any]:
        return [
            c for c in self._trainer.lr_scheduler_configs if c.reduce_on_plateau and c.interval == "epoch"
        ]

    def awaits_validation(self) -> bool:
        """Whether an epoch's last batch is ending, with a validation to come."""
        loop, counts = self._loop, self._loop.batch_progress.current
        is_ending = counts.ready == counts.processed > counts.completed and loop._num_ready_batches_reached()
        return is_ending and loop._should_check_val_fx(self._trainer.fit_loop._data_fetcher)

    def state(self) -> dict[str, Any] | None:
        """The step that the plateau schedulers have yet to make for an epoch whose batches are done."""
        trainer, epoch = self._trainer, self._trainer.current_epoch
        metrics, progress = trainer.callback_metrics, trainer.fit_loop.epoch_progress.current
        is_open = progress.started > progress.completed and self._plateau_done < epoch
        if not (self._on_plateau() and is_open and self._loop._num_ready_batches_reached()):
            return None
        values = {c.monitor: float(metrics[c.monitor]) for c in self._on_plateau() if c.monitor in metrics}
        return {"epoch": epoch, "values": values, "ended": progress.processed > progress.completed}

    def _make_up_for(self, plateau: Mapping[str, Any]) -> Mapping[str, float]:
        """Returns the values for the step if Lightning will run that epoch's end again, and else makes it."""
        epoch, values = plateau["epoch"], plateau["values"]
        if self._trainer.current_epoch <= epoch:
            return values
        for config in self._on_plateau() if plateau["ended"] else ():
            if config.monitor in values and (epoch + 1) % config.frequency == 0:
                self._trainer.lightning_module.lr_scheduler_step(config.scheduler, values[config.monitor])
        return {}

    # Lightning's loops.

    def _schedule(self, stock: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        """Lightning calls this straight after each batch, and for plateau schedulers after validation."""
        if interval == "epoch" and update_plateau_schedulers:
            self._plateau_done = self._trainer.current_epoch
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
                    paced.enter_context(replaced(config, "frequency", 1 if due else self._loop.batch_idx + 2))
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
        if self._owes_validation:
            self._owes_validation = self._loop._skip_next_val = False
        self._defer_stop()
        stock(fetcher)  # validation, which may ask for a stop too
        self._defer_stop()

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        trainer = self._trainer
        if self._takeover.batches:  # the loader has run out before its length
            with patches.IS_LAST_BATCH.replace(True, on=self._loop.batch_progress):
                self._loop.update_lr_schedulers("step", update_plateau_schedulers=False)
            self._loop._batches_that_stepped += 1
        # In the epoch that it resumes, Lightning skips plateau schedulers even when it has their metrics.
        monitors = {config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau}
        trained = self._loop.batch_progress.total.processed > self._first_batch or self._is_reopened
        for name, value in self._owed.items():
            trainer.callback_metrics.setdefault(name, torch.tensor(value, dtype=torch.float64))
        self._owed, self._is_reopened = {}, False
        if trainer.fit_loop.restarting and trained and monitors <= trainer.callback_metrics.keys():
            trainer.fit_loop._restarting = False
        stock()

    def _defer_stop(self) -> None:
        asked = self._stop_waits or self._trainer.should_stop
        self._stop_waits = asked and self._loop._should_accumulate()
        self._trainer.should_stop = asked and not self._stop_waits
