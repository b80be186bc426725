"""The training loop, a window at a time. It takes the place of the stock trainer's `run`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from signal import Signals
from typing import Any, NoReturn

from ... import AccumError, Accumulator, ConfigError, Counters, NonFiniteError, Update
from ...runs import files, launcher, signals
from ...runs.journal import Journal
from .. import curves
from ..data.batch import RankBatches
from ..input.outputs import Outputs
from ..input.settings import Settings, length_of
from ..internals import log
from ..passes import statistics
from ..passes.driver import Driver
from ..trainers import Trainer, variant_of
from . import checkpoints, finite, reporting
from .display import Display
from .feeds import feed_for
from .keeping import FolderCleaner
from .schedule import Schedule, Span
from .stopping import Abandoned, Stopper


def attach(stock: Any, acc_freq: Any, keys: dict[str, Any]) -> Accumulator:
    """`accum.deepmd.wrap`."""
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
    loop = Loop(trainer, settings)
    trainer.origin.run = loop.run
    return loop.acc


class Loop:
    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self.trainer, self.settings = trainer, settings
        self.position, saved = checkpoints.resume_point(trainer, settings.step_unit)
        self.schedule = Schedule(settings, trainer.stock.num_steps, trainer.rank, trainer.ranks)
        trainer.origin.seed = int(saved.get("seed", trainer.origin.seed))
        trainer.origin.choose_seed(trainer.framework)  # the input's comes first
        self._saved = saved
        self._batches = int(saved.get("batches", self.schedule.batches_before(self.position)))
        """The number of the next batch, over all ranks."""
        path = curves.journal_of(Path(trainer.stock.disp_file))
        tally = checkpoints.tally_of(saved, self.position)
        self._journal = Journal(path, settings.step_unit, settings.max_grad_norm, tally)
        self._frames = self._atoms = 0  # of this rank, since the ranks last pooled them
        self._stopper, self._bad_frames = Stopper(trainer), finite.NonFiniteFrames(trainer, settings)
        self._driver = Driver(trainer, settings, self._stopper, self._after_update)
        self._show_gradients: Callable[[Update], None] = lambda _: None
        self.acc = self._driver.acc
        self._bias_due = False
        if not saved:
            self.acc.load_state_dict(Counters(updates=self.schedule.windows(0, 0, self.position)[0]))
        else:
            checkpoints.restore(self.acc, saved)

    @property
    def _index(self) -> int:
        counters = self.acc.counters
        return counters.updates + counters.skipped

    def run(self) -> None:
        trainer, stock, end = self.trainer, self.trainer.stock, self.schedule.end
        self._feed = feed_for(trainer, self.settings)  # only now: a script may set a loader after `wrap`
        windows = self.schedule.windows(self.position, self._index, end)[0]
        self._bias_due = stock.change_bias_after_training and bool(windows or self._saved.get("bias_due"))
        with ExitStack() as stack:
            stack.callback(trainer.data.close)
            if trainer.origin.resumed is None:  # a script's run; a command holds the folder already
                self._claim_folder(stack)
            stack.enter_context(self._stopper.listening())
            stack.enter_context(reporting.engine_log())
            stack.enter_context(self._feed.reading())
            finite.check_start(trainer)  # also the point by which every rank has read its checkpoint
            batches = self._feed.windows(self.schedule.numbers(self.position, self._index, self._batches))
            for local in (
                first := list(itertools.islice(batches, 1))
            ):  # so that the opening line has the limit
                self._driver.size_up(local.batches, trainer.compute.rate(self.position))
            self._cleaner = self._announce()
            stack.enter_context(trainer.compute.updating())
            stack.enter_context(trainer.saving.saving_through(self._write_checkpoint))
            display = Display(
                trainer, self._driver, self._feed, self._bad_frames, self.schedule, self.position, stack
            )
            profile = stack.enter_context(trainer.monitor.profiling(windows))
            bar = reporting.progress(self._index + windows, self._index, "update", trainer.rank == 0)
            advance_bar = stack.enter_context(bar)
            note_frames = stack.enter_context(reporting.frame_record(trainer.rank))
            # A resumed run is one with the runs before it, whose updates count.
            updates = 0 if trainer.origin.resumed else self.acc.counters.updates
            trainer.wrapper.train()
            self._journal.start()
            for local in itertools.chain(first, batches):
                profile()
                span = self.schedule.span(self.position, self._index)
                note_frames(span.start, local.batches)
                try:
                    self.train(span, local, display)
                except Abandoned:
                    self._save()
                    self._stop(", and the window after it was abandoned")
                advance_bar()
                if span.stop == end and self.acc.counters.updates == updates:
                    raise self._bad_frames.no_update(windows)
                self._between_windows(span, display)
            if self._bias_due:
                with statistics.in_pieces(trainer.package, self.settings):
                    trainer.saving.change_bias()
                self._bias_due = False
                self._save()
            elif end == 0 or (trainer.origin.resumed and not windows):  # a kill cut the last save short
                self._save()
            if trainer.rank == 0:
                display.finish()

    def _outputs(self) -> Outputs:
        stock, origin = self.trainer.stock, self.trainer.origin
        named = {"save_ckpt": stock.save_ckpt, "disp_file": stock.disp_file}
        return Outputs(self.trainer.package, {**origin.training, **named}, origin.validating)

    def _claim_folder(self, stack: ExitStack) -> None:
        launcher.follow()
        failure = ""
        try:
            if self.trainer.rank == 0:
                stack.enter_context(self._outputs().locked())
        except ConfigError as error:
            failure = str(error)
        if failure := self._first(failure):
            raise ConfigError(failure)

    def _announce(self) -> FolderCleaner:
        """Say what will be done, and make room for it."""
        trainer, stock, origin, outputs = (
            self.trainer,
            self.trainer.stock,
            self.trainer.origin,
            self._outputs(),
        )
        cleaner = FolderCleaner(outputs, origin, self.position if stock.restart_training else None)
        if trainer.rank == 0:
            line = reporting.startup_line(trainer, self.schedule, self.position, self._index)
            advice = self._driver.advice(self._feed.typical_atoms(), self.schedule.acc_freq(self._index))
            versus = reporting.updates_of_dp(trainer, self.schedule, self.position, self._index)
            log.info(f"{line}, {self._driver.executor.describe('atoms')}{versus}{advice}")
            reporting.report_order(trainer, self._feed.fingerprint, self._saved, self.position, self._batches)
            with files.writing(outputs.folder):
                outputs.prefix.parent.mkdir(parents=True, exist_ok=True)
                cleaner.make_room()
        return cleaner

    def _between_windows(self, span: Span, display: Display) -> None:
        trainer, stopper, last = self.trainer, self._stopper, span.stop == self.schedule.end
        failed = (trainer.ranks == 1 or display.due(span)) and any(
            stopper.gather(bool(self._bad_frames.failure))
        )
        stopping = bool(stopper.signal) and not last
        validates = trainer.monitor.validates_fully(span.start, span.stop)
        if stopping and validates:  # which may outlast the launcher's patience
            self._save(span.start)
        elif validates:  # which may save its best
            self._pool()
        trainer.monitor.validate_fully(
            span.start, span.stop, trainer.compute.rate(span.start) * self.settings.lr_scale
        )
        if failed or stopping or last or span.crosses(trainer.stock.save_freq):
            self._save(span.start)
        if failed:
            raise NonFiniteError(self._first(self._bad_frames.failure))
        if stopping:
            self._stop()

    def train(self, span: Span, local: RankBatches, display: Display) -> None:
        """One window, at the rate of its first position."""
        trainer, rate = self.trainer, self.trainer.compute.rate(span.start)
        self._show_gradients = lambda update: display.gradients(span, local.task, update)
        trainer.compute.set_rate(rate)
        try:
            with self._stopper.window(self._driver.rejoin, self.acc.discard):
                update = self._driver.run(local, rate)
        except NonFiniteError as error:
            raise self._bad_frames.reworded(error, local.batches, span.start) from None
        self._bad_frames.trained(local.batches, update.applied)
        self.position, self._batches = span.stop, self._batches + self.schedule.total(span)
        self._journal.count(update)
        for batch in (batch for batch in local.batches if not batch.part.place):  # a shared one counts once
            self._frames += batch.frames
            self._atoms += sum([frame.atoms for frame in batch.source] or batch.atoms)
        if display.due(span):
            self._record(span, update)
        display.window(span, local.task, update)

    def _after_update(self, update: Update) -> None:
        self.trainer.compute.after_update()
        self._show_gradients(update)

    def _pool(self) -> int:
        """Give the journal what all ranks have trained on. Returns the highest of their peaks of memory."""
        own = self._frames, self._atoms, self._driver.executor.peak()
        frames, atoms, peaks = zip(*self.trainer.framework.gather(own), strict=True)
        self._journal.add(sum(frames), sum(atoms))
        self._frames = self._atoms = 0
        return max(peaks)

    def _record(self, span: Span, update: Update) -> None:
        peak, total = self._pool(), self.settings.global_acc_freq
        if self.trainer.rank:
            return
        suggestion = reporting.suggest_acc_freq(update, total or span.batches)
        self._journal.write(self.position, self.acc.counters, update, suggestion, peak)
        if self.settings.noise_scale:
            unit = "frames" if self.settings.weight == "frames" else "batches"
            log.info(
                reporting.noise_line(update, unit, "global_acc_freq" if total else "acc_freq", suggestion)
            )

    def _write_checkpoint(self, checkpoint: dict[str, Any], path: Any) -> None:
        addition = {
            "position": self.position,
            "step_unit": self.settings.step_unit,
            "tally": asdict(self._journal.tally()),
            "batches": self._batches,
            "seed": self.trainer.origin.seed,
            "data": self._feed.fingerprint,
            "bias_due": self._bias_due,
            "done": length_of(self.trainer.origin.training) if self.position >= self.schedule.end else "",
            "counters": asdict(self.acc.counters),
            "state": self.acc.state_dict(),
        }
        checkpoints.write(self.trainer, checkpoint, Path(path), addition)

    def _save(self, rate_at: int | None = None) -> None:
        """`rate_at` is where the last window began, if that is known."""
        trainer, failure = self.trainer, ""
        rate = (
            trainer.compute.rate(self.position - 1 if rate_at is None else rate_at) if self.position else 0.0
        )
        self._pool()
        try:
            with self._stopper.saving():
                trainer.saving.save(self.position, rate * self.settings.lr_scale)
        except AccumError as error:
            if trainer.ranks == 1 or trainer.zero_stage:  # there the others may be in a collective
                raise
            failure = str(error)
        # Also a barrier: a launcher kills all ranks once one exits.
        if failure := self._first(failure):
            raise AccumError(failure)
        self._cleaner.saved(self.position)

    def _first(self, failure: str) -> str:
        """That of the first rank which has one."""
        return next(filter(None, self.trainer.framework.gather(failure)), "")

    def _stop(self, note: str = "") -> NoReturn:
        number, where = self._stopper.signal, f"{self.position} of {self.schedule.end}{note}"
        if self.trainer.rank == 0:
            log.warning("accum: stopped by %s at %s. Go on with --resume.", Signals(number).name, where)
        raise SystemExit(signals.exit_status(number))
