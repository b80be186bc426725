"""Shows the errors of training and validation in the log, in `lcurve.out` and on TensorBoard."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import Any

import numpy as np

from ... import Update
from ...runs import files
from ..internals import log
from ..passes import metrics
from ..passes.updates import Updates
from ..trainers import Trainer
from .feeds import Feed
from .finite import NonFiniteFrames
from .schedule import Schedule, Span


class _Mean:
    """A weighted mean of the errors that are displayed."""

    def __init__(self) -> None:
        self.sums: Counter[str] = Counter()
        self.weight = 0

    def add(self, errors: dict[str, float], weight: int = 1) -> None:
        self.sums.update({name: value * weight for name, value in errors.items() if "l2_" not in name})
        self.weight += weight

    def errors(self) -> dict[str, float]:
        return {name: total / self.weight for name, total in self.sums.items()}


class Display:
    """Shows a run's errors when they are due. Its files stay open until `stack` closes."""

    def __init__(
        self,
        trainer: Trainer,
        updates: Updates,
        feed: Feed,
        bad_frames: NonFiniteFrames,
        schedule: Schedule,
        start: int,
        stack: ExitStack,
    ) -> None:
        stock = trainer.stock
        self._trainer, self._updates, self._settings = trainer, updates, schedule.settings
        self._feed, self._bad_frames = feed, bad_frames
        self._timer = trainer.monitor.clock(start, schedule.end)
        self._averages = getattr(stock, "disp_avg", False)
        self._trained: dict[str, _Mean] = defaultdict(_Mean)  # since the last row
        self._board: Any = None
        if trainer.rank == 0 and stock.display_in_training:
            with files.writing(stock.disp_file):
                self._file = open(stock.disp_file, "a")  # noqa: SIM115
            stack.callback(self._close)
        if trainer.rank == 0 and getattr(stock, "enable_tensorboard", False):
            self._board = stack.enter_context(trainer.monitor.summary_writer())

    def _close(self) -> None:
        with files.writing(self._file.name):
            self._file.close()

    def due(self, span: Span) -> bool:
        stock = self._trainer.stock
        return stock.display_in_training and (span.start == 0 or span.crosses(stock.disp_freq))

    def _board_due(self, span: Span) -> bool:
        return self._board is not None and (
            span.start == 0 or span.crosses(self._trainer.stock.tensorboard_freq)
        )

    def gradients(self, span: Span, task: str, update: Update) -> None:
        """Send the gradients' norms to TensorBoard. Call it while the clipped gradients are in place."""
        clip = self._settings.max_grad_norm
        if not (clip and self._board_due(span)) or (norms := self._trainer.monitor.gradient_norms()) is None:
            return
        self._board.add_scalar(f"{task}/grad/total_norm", update.grad_norm, span.stop)
        norms = {name: norm * max(1.0, update.grad_norm / clip) for name, norm in norms.items()}
        if norms:
            values = np.array(list(norms.values()), np.float32)
            self._board.add_histogram(f"{task}/grad/param_norms", values, span.stop)
        for name in sorted(norms, key=norms.__getitem__, reverse=True)[:10]:
            self._board.add_scalar(f"{task}/grad_top10/{name}", norms[name], span.stop)

    def window(self, span: Span, task: str, update: Update) -> None:
        """Show what is due after a window, whose last batch was of `task`. Every rank calls it."""
        due, board_due, rate = self.due(span), self._board_due(span), self._trainer.compute.rate(span.start)
        if not (due or board_due or self._averages):
            return  # and nothing is read from the device
        errors = self._errors(task, of_all_ranks=due or self._averages)
        if board_due:
            for name, value in {"lr": rate * self._settings.lr_scale, "loss": update.loss, **errors}.items():
                self._board.add_scalar(f"{task}/{name}", value, span.stop)
        if due or self._averages:
            self._trained[task].add(errors)
        if due:
            if self._trainer.monitor.displays_here:
                self._show(span.stop, rate)
            self._trained.clear()

    def _errors(self, task: str, of_all_ranks: bool) -> dict[str, float]:
        records = [record.on_host() for record in self._updates.records]
        if of_all_ranks:
            records = [record for theirs in self._trainer.framework.gather(records) for record in theirs]
        # Stock ends the run when it logs a NaN, which `nonfinite` has already assigned with.
        finite = [record for record in records if math.isfinite(record.errors.get("rmse", 0.0))]
        return metrics.pool(finite, task) or dict.fromkeys(metrics.pool(records, task), math.inf)

    def _show(self, position: int, rate: float) -> None:
        from deepmd.loggers.training import format_training_message_per_task

        trainer, trained, valid = self._trainer, {}, {}
        turn = position // max(trainer.stock.disp_freq, 1)
        trainer.wrapper.eval()
        with self._updates.acc.paused():
            for task in trainer.tasks:
                mean, errors = _Mean(), {}
                if task not in self._trained and (batch := self._feed.sample(task, turn)):
                    sampled = self._updates.evaluate(batch, rate)
                    bad = math.isnan(sampled.get("rmse", 0.0))  # `nonfinite` meets it when it is trained on
                    self._trained[task].add(dict.fromkeys(sampled, math.inf) if bad else sampled)
                for batch in self._feed.validation(task, turn):
                    if self._bad_frames.admits(batch, errors := self._updates.evaluate(batch, rate)):
                        mean.add(errors, trainer.monitor.validation_weight(batch))
                valid[task] = mean.errors() or {name: math.nan for name in errors if "l2_" not in name}
                trained[task] = self._trained[task].errors() or dict.fromkeys(valid[task], math.nan)
        trainer.wrapper.train()
        if trainer.rank != 0:
            return
        rate *= self._settings.lr_scale
        for task in trainer.tasks:
            prefix = f"{task}_" * trainer.multi_task
            log.info(format_training_message_per_task(position, prefix + "trn", trained[task], rate, False))
            if valid[task]:
                log.info(format_training_message_per_task(position, prefix + "val", valid[task], None, False))
        if trainer.stock.timing_in_training:
            log.info(self._timer.lap(position))
        with files.writing(self._file.name):
            trainer.monitor.write_row(self._file, position, rate, trained, valid)

    def finish(self) -> None:
        if self._trainer.stock.timing_in_training and (average := self._timer.average()):
            log.info(average)
        log.info("Trained model has been saved to: %s", self._trainer.stock.save_ckpt)
