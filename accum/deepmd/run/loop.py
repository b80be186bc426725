"""The training loop, a window at a time. It takes the place of the stock trainer's `run`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ... import Accumulator, ConfigError, Counters, Update
from .. import signals
from ..data.batch import Window
from ..input.settings import Settings
from ..internals import log
from ..trainers import Trainer, backend_of
from . import checkpoints, reporting
from .display import Display
from .driver import Driver
from .feeds import feed_for
from .journal import Journal
from .plan import Plan, Span


def attach(stock: Any, acc_freq: Any, keys: dict[str, Any]) -> Accumulator:
    """`accum.deepmd.wrap`."""
    trainer, keys = backend_of(stock)(stock), dict(keys)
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
    loop = Loop(trainer, settings)
    trainer.origin.run = loop.run
    return loop.acc


class Loop:
    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self.trainer, self.settings = trainer, settings
        self.position, saved = checkpoints.resume_point(trainer, settings.step_unit)
        self.plan = Plan(settings, trainer.stock.num_steps, trainer.rank, trainer.ranks)
        trainer.origin.seed = int(saved.get("seed", trainer.origin.seed))
        trainer.origin.choose_seed(trainer.framework)  # the input's comes first
        self._saved = saved
        self._batches = int(saved.get("batches", self.plan.batches_before(self.position)))
        """The number of the next batch, over all ranks."""
        self._journal = Journal(trainer.stock.disp_file, settings.step_unit, settings.max_grad_norm)
        self._driver = Driver(trainer, settings, self._after_update)
        self._show_gradients: Callable[[Update], None] = lambda _: None
        self.acc = self._driver.acc
        if not saved:
            self.acc.load_state_dict(Counters(updates=self.plan.windows(0, 0, self.position)[0]))
        else:
            checkpoints.restore(self.acc, saved)
            self._driver.limit.restore(saved.get("max_atoms"))
            self._journal.clipped, self._journal.applied = int(saved["clipped"]), int(saved["applied"])

    @property
    def _index(self) -> int:
        counters = self.acc.counters
        return counters.updates + counters.skipped

    def run(self) -> None:
        trainer, stock, end = self.trainer, self.trainer.stock, self.plan.end
        self._feed = feed_for(trainer, self.settings)  # only now: a script may set a loader after `wrap`
        windows = self.plan.windows(self.position, self._index, end)[0]
        with ExitStack() as stack:
            stack.callback(trainer.close)
            if trainer.rank == 0:
                self._announce()
            sigterm = stack.enter_context(signals.noting_sigterm())
            stack.enter_context(reporting.engine_log())
            stack.enter_context(self._feed.reading())
            stack.enter_context(trainer.updating())
            stack.enter_context(trainer.saving_through(self._write_checkpoint))
            display = Display(trainer, self._driver, self._feed, self.plan, self.position, stack)
            profile = stack.enter_context(trainer.profiling(windows))
            bar = reporting.progress(self._index + windows, self._index, "update", trainer.rank == 0)
            advance_bar, rate = stack.enter_context(bar), 0.0
            note_frames = stack.enter_context(reporting.frame_record(trainer.rank))
            trainer.wrapper.train()
            for window in self._feed.windows(self.plan.numbers(self.position, self._index, self._batches)):
                profile()
                span = self.plan.span(self.position, self._index)
                note_frames(span.start, window)
                self.train(span, window, display)
                advance_bar()
                rate = trainer.rate(span.start) * self.settings.lr_scale
                trainer.validate_fully(span.start, span.stop, rate)
                stopping = self._on_any_rank(bool(sigterm)) and span.stop < end
                if stopping or span.crosses(stock.save_freq) or span.stop == end:
                    self._driver.limit.share()
                    trainer.save(span.stop, rate)
                if stopping:
                    self._stop()
            if windows and stock.change_bias_after_training:
                trainer.change_bias()
                trainer.save(end, rate)
            elif end == 0:
                trainer.save(0, 0.0)
            if trainer.rank == 0:
                display.finish()

    def _announce(self) -> None:
        line = reporting.startup_line(self.trainer, self.plan, self.position, self._index)
        log.info(line + self._driver.advice(self._feed.typical_atoms(), self.plan.acc_freq(self._index)))
        reporting.report_order(
            self.trainer, self._feed.fingerprint, self._saved, self.position, self._batches
        )
        if self.trainer.stock.display_in_training and (redone := self._journal.start(self.position)):
            log.info("accum: dropped %d lines from after the checkpoint in %s.", redone, self._journal.path)

    def train(self, span: Span, window: Window, display: Display) -> None:
        """One window, at the rate of its first position."""
        trainer, rate = self.trainer, self.trainer.rate(span.start)
        self._show_gradients = lambda update: display.gradients(span, window.task, update)
        trainer.set_rate(rate)
        update = self._driver.run(window, rate)
        self.position, self._batches = span.stop, self._batches + self.plan.total(span)
        self._journal.count(update)
        if trainer.rank == 0 and display.due(span):
            self._record(span, update)
        display.window(span, window.task, update)

    def _after_update(self, update: Update) -> None:
        self.trainer.after_update()
        self._show_gradients(update)

    def _record(self, span: Span, update: Update) -> None:
        total = self.settings.global_acc_freq
        suggestion = reporting.suggest_acc_freq(update, total or span.batches)
        self._journal.write(self.position, self.acc.counters, update, suggestion)
        if self.settings.noise_scale:
            unit = "frames" if self.settings.weight == "frames" else "batches"
            log.info(
                reporting.noise_line(update, unit, "global_acc_freq" if total else "acc_freq", suggestion)
            )

    def _write_checkpoint(self, checkpoint: dict[str, Any], path: Any) -> None:
        addition = {
            "position": self.position,
            "step_unit": self.settings.step_unit,
            "clipped": self._journal.clipped,
            "applied": self._journal.applied,
            "batches": self._batches,
            "max_atoms": self._driver.limit.found,
            "seed": self.trainer.origin.seed,
            "data": self._feed.fingerprint,
            "counters": asdict(self.acc.counters),
            "state": self.acc.state_dict(),
        }
        checkpoints.write(self.trainer, checkpoint, Path(path), addition)

    def _on_any_rank(self, flag: bool) -> bool:
        return bool(self.trainer.framework.sum([float(flag)])[0]) if self.trainer.ranks > 1 else flag

    def _stop(self) -> None:
        self._on_any_rank(True)  # a launcher kills all ranks once one exits: wait for the save
        if self.trainer.rank == 0:
            log.warning(
                "accum: stopped by SIGTERM at %d of %d. Go on with --restart.", self.position, self.plan.end
            )
        raise SystemExit(signals.EXIT_STATUS)
