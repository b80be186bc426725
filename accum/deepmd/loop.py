"""Steers stock's training loop, which keeps its display, validation and saving.

Stock runs one iteration for each position of the schedule. In each, `Loop.iterate` takes the place of its
forward pass and does all the training, and then tells it whether anything is due. `takeover` makes the
rest of the iteration inert.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..accumulator import Accumulator
from ..errors import ConfigError
from ..window import Update
from . import checkpoints, metrics, reporting, signals, takeover
from .driver import Driver
from .journal import Journal
from .metrics import Number
from .pieces import Batch
from .plan import Plan, Span
from .settings import Settings
from .stock import Stock, log


def attach(trainer: Any, acc_freq: Any, keys: dict[str, Any]) -> Accumulator:
    """`accum.deepmd.wrap`."""
    stock = Stock(trainer)
    keys = dict(keys)
    settings = Settings.parse(acc_freq, keys.pop("gradient_max_norm", trainer.gradient_max_norm), keys)
    asked = getattr(trainer, "_accum_training", {}).get("acc_freq", 1)
    if asked not in (1, settings.acc_freq):
        log.warning("accum: wrap's acc_freq=%d overrides the input's %s.", settings.acc_freq, asked)
    loop = Loop(stock, settings)
    trainer.run = loop.run
    return loop.driver.acc


class Loop:
    def __init__(self, stock: Stock, settings: Settings) -> None:
        trainer = stock.trainer
        self.stock, self.settings = stock, settings
        self._check_epochs()
        self.position, saved = checkpoints.resume_point(stock, settings.step_unit)
        self.plan = Plan(settings, trainer.num_steps, stock.rank, stock.ranks)
        self._journal = Journal(trainer.disp_file, settings.step_unit, settings.max_grad_norm)
        self.driver = Driver(stock, settings, self._after_update)
        self._restore(saved)
        self.span = Span(self.position, self.position, 0)
        self.closed = False
        """Whether the latest iteration closed a window."""
        self.stopping = False
        self._sigterm: list[int] = []
        self._task = ""
        self._advance_bar: Callable[[], object] = lambda: None
        self._board: Any = None

    def _check_epochs(self) -> None:
        allowed_for = getattr(self.stock.trainer, "_accum_epoch_batches", None)
        if allowed_for is not None and allowed_for != self.settings.batches_per_epoch_unit(self.stock.ranks):
            raise ConfigError(
                "The trainer has already turned numb_epoch into a number of batches. To count updates, give "
                "numb_steps, or put acc_freq and training.accum into the input before building the trainer."
            )

    def _restore(self, saved: dict[str, Any] | None) -> None:
        acc = self.driver.acc
        state = acc.state_dict()
        if saved is not None:
            # --force-load may have changed the model, and the counters hold regardless.
            state = {**saved["state"], "parameters": state["parameters"]}
            self._journal.clipped, self._journal.applied = int(saved["clipped"]), int(saved["applied"])
        else:
            state["counters"]["updates"] = self.plan.windows(0, 0, self.position)[0]
        acc.load_state_dict(state)

    def checkpoint_addition(self) -> dict[str, Any]:
        return {
            "position": self.position,
            "step_unit": self.settings.step_unit,
            "clipped": self._journal.clipped,
            "applied": self._journal.applied,
            "state": self.driver.acc.state_dict(),
        }

    @property
    def _index(self) -> int:
        counters = self.driver.acc.counters
        return counters.updates + counters.skipped

    def run(self) -> None:
        stock, trainer = self.stock, self.stock.trainer
        self._displays, self._disp_freq = trainer.display_in_training, trainer.disp_freq
        self._board_freq = trainer.tensorboard_freq if getattr(trainer, "enable_tensorboard", False) else 0
        self._ema = getattr(trainer, "model_ema", None)
        self._update_ema = self._ema and self._ema.update
        with ExitStack() as stack:
            if stock.rank == 0:
                log.info(reporting.startup_line(stock, self.plan, self.position, self._index))
                if self._displays and (redone := self._journal.start(self.position)):
                    log.info(
                        "accum: dropped %d lines from after the checkpoint in %s.", redone, self._journal.path
                    )
                if self._board_freq and self.settings.max_grad_norm and stock.backend == "pt":
                    self._board = stack.enter_context(reporting.summary_writer(trainer.tensorboard_log_dir))
            total = self._index + self.plan.windows(self.position, self._index, self.plan.end)[0]
            self._advance_bar = stack.enter_context(
                reporting.progress(total, self._index, "update", stock.rank == 0)
            )
            self._sigterm = stack.enter_context(signals.noting_sigterm())
            stack.enter_context(reporting.engine_log())
            takeover.install(self, stack)
            type(trainer).run(trainer)

    def current_span(self) -> Span:
        """The window that the coming iteration belongs to."""
        if self.position == self.span.stop:
            return self.plan.span(self.position, self._index)
        return self.span

    def rate(self, span: Span) -> float:
        """The schedule's rate for a window: that of its first position."""
        return float(self.stock.trainer.lr_schedule.value(span.start))

    def due(self, every: int, at_start: bool = False) -> bool:
        """Whether the latest iteration closed a window in which something of this period fell due."""
        return self.closed and (self.span.crosses(every) or (at_start and self.span.start == 0))

    def display_due(self) -> bool:
        return self._displays and self.due(self._disp_freq, at_start=True)

    def board_due(self) -> bool:
        return bool(self._board_freq) and self.due(self._board_freq, at_start=True)

    def iterate(self, batch: Batch) -> tuple[Number, dict[str, Number]]:
        """Train on what one position stands for. Returns the loss and errors for stock to display."""
        stock, driver = self.stock, self.driver
        if self.stopping:
            self._stop()
        if self.position == self.span.stop:
            self.span = self.current_span()
            rate = self.rate(self.span)
            stock.framework.set_rate(stock.optimizer, stock.scheduler, rate)
            driver.begin(self.span.batches, rate)
        self.position += 1
        self.closed, self._task = self.position == self.span.stop, batch.task
        for _ in range(self.span.batches - 1 if self.settings.step_unit == "update" else 0):
            driver.feed(batch, last=False)
            batch = stock.next_batch(stock.draw_task())
        update = driver.feed(batch, last=self.closed)
        if update is None:
            return Number(0.0), {}
        self._after_window(update)
        return Number(update.loss), self._errors()

    def _after_update(self, update: Update) -> None:
        if self._update_ema:
            self._update_ema(self.stock.trainer.model)
        if self._board is not None and self.board_due():
            clip = self.settings.max_grad_norm or 0.0
            reporting.write_gradient_norms(self._board, self.stock, update, clip, self._task, self.position)

    def _after_window(self, update: Update) -> None:
        stock = self.stock
        self._journal.count(update)
        self._advance_bar()
        signalled = float(bool(self._sigterm))
        self.stopping = bool(stock.framework.sum([signalled])[0] if stock.ranks > 1 else signalled)
        if stock.rank != 0 or not self.display_due():
            return
        name, batches = "acc_freq", self.span.batches
        if self.settings.global_acc_freq:
            name, batches = "global_acc_freq", self.settings.global_acc_freq
        suggestion = reporting.suggest_acc_freq(update, batches)
        self._journal.write(self.position, self.driver.acc.counters, update, suggestion)
        if self.settings.noise_scale:
            unit = "frames" if self.settings.weight == "frames" else "batches"
            log.info(reporting.noise_line(update, unit, name, suggestion))

    def _errors(self) -> dict[str, Number]:
        """The window's errors, read from the device only if something will show them."""
        averaged = getattr(self.stock.trainer, "disp_avg", False)
        if not (averaged or self.display_due() or self.board_due()):
            return {}
        records = [record.on_host() for record in self.driver.records]
        if self.stock.ranks > 1 and self.display_due() and not averaged:
            records = [record for theirs in self.stock.framework.gather(records) for record in theirs]
        # Stock ends the run when it displays a NaN, which `nonfinite` has already dealt with.
        finite = [record for record in records if math.isfinite(record.errors.get("rmse", 0.0))]
        lost = dict.fromkeys(metrics.pool(records, self._task), Number(math.inf))
        return metrics.pool(finite, self._task) or lost

    def _stop(self) -> None:
        if self.stock.ranks > 1:
            self.stock.framework.sum([0.0])  # a launcher kills all ranks once one exits: wait for the save
        if self.stock.rank == 0:
            log.warning(
                "accum: stopped by SIGTERM at %d of %d. Go on with --restart.", self.position, self.plan.end
            )
        raise SystemExit(signals.EXIT_STATUS)
