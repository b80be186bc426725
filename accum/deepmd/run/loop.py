"""The training loop, which takes the place of the stock trainer's `run`.

A window goes one way: the feed orders and reads its batches, `Updates` plans, runs and sums their passes and
makes the update, and the display logs it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NoReturn

from ... import NonFiniteError, Update
from ...runs.stopping import Abandoned, Stopper
from ..data.batch import RankBatches
from ..inference.validation import FullValidation
from ..input.settings import Settings
from ..internals import log
from ..passes import statistics
from ..passes.updates import Updates
from ..trainers import Trainer
from . import finite, reporting
from .display import Display
from .feeds import feed_for
from .progress import RunProgress
from .schedule import Schedule, Span


class TrainingLoop:
    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self.trainer, self.settings = trainer, settings
        self.schedule = Schedule(settings, trainer.stock.num_steps, trainer.rank, trainer.ranks)
        self._stopper = Stopper(trainer.team, lockstep=trainer.zero_stage >= 2)
        self._updates = Updates(trainer, settings, self._stopper, self._after_update)
        self.acc, peak = self._updates.acc, self._updates.runner.executor.peak
        self.progress = RunProgress(trainer, self.schedule, self.acc, self._stopper, peak)
        self._bad_frames = finite.NonFiniteFrames(trainer, settings)
        self._full_validation = FullValidation(trainer, settings.passes_under(trainer.zero_stage)[0])
        self._show_gradients: Callable[[Update], None] = lambda _: None

    def run(self) -> None:
        trainer, progress, end = self.trainer, self.progress, self.schedule.end
        count = self.schedule.windows(progress.position, progress.index, end)[0]
        progress.bias_due = trainer.stock.change_bias_after_training and bool(
            count or progress.saved.get("bias_due")
        )
        with ExitStack() as stack:
            windows, display = self._begin(stack)
            profile = stack.enter_context(trainer.monitor.profiling(count))
            bar = reporting.progress(progress.index + count, progress.index, "update", trainer.rank == 0)
            advance_bar = stack.enter_context(bar)
            note_frames = stack.enter_context(reporting.frame_record(trainer.rank))
            # A resumed run is one with the runs before it, whose updates count.
            updates = 0 if trainer.origin.resumed else self.acc.counters.updates
            trainer.wrapper.train()
            progress.journal.start()
            for local in progress.journal.timing(
                windows, log.warning, "Raise NUM_WORKERS, or the job's cores"
            ):
                profile()
                span = self.schedule.span(progress.position, progress.index)
                note_frames(span.start, local.batches)
                self.train(span, local, display)
                advance_bar()
                if span.stop == end and self.acc.counters.updates == updates:
                    raise self._bad_frames.no_update(count)
                self._between_windows(span, display)
            if progress.bias_due:
                with statistics.in_pieces(trainer.package, self.settings):
                    trainer.saving.change_bias()
                progress.bias_due = False
                progress.save()
            elif end == 0 or (trainer.origin.resumed and not count):  # a kill cut the last save short
                progress.save()
            if trainer.rank == 0:
                display.finish()

    def _begin(self, stack: ExitStack) -> tuple[Iterator[RankBatches], Display]:
        """Take the folder, start reading, and say what will be done. It all lasts until `stack` closes."""
        trainer, progress, updates = self.trainer, self.progress, self._updates
        # Only now, since a script may set a loader after `wrap`.
        feed = feed_for(trainer, self.settings, updates.potential, lambda: updates.runner.executor.limit.best)
        progress.sampling = feed.fingerprint
        stack.callback(trainer.data.close)
        progress.lock(stack)
        stack.enter_context(self._stopper.listening())
        stack.enter_context(reporting.engine_log())
        stack.enter_context(feed.reading())
        finite.check_start(trainer)  # also the point by which every rank has read its checkpoint
        windows = feed.windows(self.schedule.numbers(progress.position, progress.index, progress.batches))
        first = list(itertools.islice(windows, 1))
        for local in first:  # so that the opening line has the limit
            updates.measure(local.batches, trainer.compute.rate(progress.position))
        if trainer.rank == 0:
            reporting.announce(trainer, self.schedule, progress, updates.runner.describe())
        progress.claim()
        stack.enter_context(trainer.compute.updating())
        stack.enter_context(trainer.saving.saving_through(progress.write))
        display = Display(trainer, updates, feed, self._bad_frames, self.schedule, progress.position, stack)
        return itertools.chain(first, windows), display

    def train(self, span: Span, local: RankBatches, display: Display) -> None:
        """Make one update, at the rate of the window's first position, and log it."""
        trainer, progress, rate = self.trainer, self.progress, self.trainer.compute.rate(span.start)
        self._show_gradients = lambda update: display.gradients(span, local.task, update)
        trainer.compute.set_rate(rate)
        try:
            update = self._updates.run(local, rate)
        except NonFiniteError as error:
            raise self._bad_frames.reworded(error, local.batches, span.start) from None
        except Abandoned:
            progress.save()
            self._exit(abandoned=True)
        self._bad_frames.trained(local.batches, update.applied)
        progress.advance(span)
        counted = [batch for batch in local.batches if not batch.part.place]  # a shared one counts once
        atoms = sum(sum([frame.atoms for frame in batch.source] or batch.atoms) for batch in counted)
        progress.journal.count(update, sum(batch.frames for batch in counted), atoms)
        if display.due(span):
            suggestion = reporting.suggest_acc_freq(update, self.settings, span.batches, trainer.rank == 0)
            progress.journal.write(progress.position, self.acc.counters, update, suggestion)
        display.window(span, local.task, update)

    def _after_update(self, update: Update) -> None:
        self.trainer.compute.after_update()
        self._show_gradients(update)

    def _between_windows(self, span: Span, display: Display) -> None:
        """Validate fully, save and stop, as far as each is due."""
        trainer, progress, last = self.trainer, self.progress, span.stop == self.schedule.end
        has_validated = trainer.ranks == 1 or display.due(span)
        failure = (
            next(filter(None, self._stopper.gather(self._bad_frames.failure)), "") if has_validated else ""
        )
        stops = bool(self._stopper.signal) and not last
        saves = failure or stops or last or span.crosses(trainer.stock.save_freq)
        if trainer.monitor.validates_fully(span.start, span.stop):
            # It may run out of memory, or outlast the launcher's patience. It may also save its best.
            progress.save(span.start) if saves else progress.journal.pool()
            rate = trainer.compute.rate(span.start) * self.settings.lr_scale
            with self._full_validation.cutting():
                trainer.monitor.validate_fully(span.start, span.stop, rate)
        if saves:  # again after a full validation, whose records a checkpoint holds
            progress.save(span.start)
        if failure:
            raise NonFiniteError(failure)
        if stops:
            self._exit()

    def _exit(self, abandoned: bool = False) -> NoReturn:
        self._stopper.exit(f"{self.progress.position} of {self.schedule.end}", log.warning, abandoned)
