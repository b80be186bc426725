"""MACE's own training loop, made to stop between any two updates and to go on from there.

The loop keeps its patience, its best loss and its stage in local variables. So a run that goes on has it
replay the earlier epochs first, with no update, and with the validation losses that they had.
"""

from __future__ import annotations

import bisect
import logging
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any, NoReturn

from .. import Counters
from ..runs import journal
from ..runs.stopping import Abandoned, Stopper
from . import patches
from .run_files import MaceFiles, save_checkpoint
from .sampler import RankBatch, WindowSampler
from .state import Progress
from .step import Step

SAVE_SECONDS = 600.0
"""Between two saves inside an epoch."""
_STATEFUL = ("model", "optimizer", "ema", "lr_scheduler")


class _ValidationLoss(float):
    """MACE asks whether a loss is `>=` its best. One on later validation data never is."""

    data = 0
    """How often the validation data had changed by then."""

    def __ge__(self, best: float) -> bool:
        return getattr(best, "data", self.data) == self.data and float(self) >= float(best)


class ResumableLoop:
    """`arguments` are those of `mace.tools.train`. It goes on from `progress` if it has saved `tensors`."""

    def __init__(
        self,
        arguments: dict[str, Any],
        step: Step,
        sampler: WindowSampler,
        stopper: Stopper,
        run_files: MaceFiles,
        progress: Progress,
        tensors: dict[str, Any],
    ) -> None:
        self._arguments, self._step, self._sampler, self._files = arguments, step, sampler, run_files
        self._stopper, self._ranks, self._progress, self._tensors = stopper, stopper.ranks, progress, tensors
        self._journal = journal.Journal(
            run_files.journal_to_write,
            self._ranks,
            step.runner.executor.peak,
            journal.RunTotals(**progress.tally),
            arguments["max_grad_norm"],
        )
        self._replaying, self._saved_at = ExitStack(), time.monotonic()
        self._epochs = self._validations = 0
        if not tensors:
            progress.start_epoch = progress.epoch = arguments["start_epoch"]

    @property
    def _writes(self) -> bool:
        return self._ranks.rank == 0 and not self._tensors

    def run(self, stock_train: Callable[..., None]) -> None:
        arguments = self._arguments
        io, plotter = arguments["checkpoint_handler"].io, arguments["plotter"]

        def plot(epoch: int, model: Any, _: int) -> None:
            if not self._tensors:
                plotter.plot(epoch, model, self._ranks.rank)

        changes = {
            "start_epoch": self._progress.start_epoch,
            # Only rank 0 would count patience, and jump to stage two without the others.
            "rank": 0,
            "logger": SimpleNamespace(log=lambda record: self._writes and arguments["logger"].log(record)),
            "log_wandb": arguments["log_wandb"] and self._ranks.rank == 0,
            "plotter": plotter and SimpleNamespace(plot=plot, plot_frequency=plotter.plot_frequency),
        }
        self._announce()
        with (
            self._stopper.listening(),
            patches.EPOCH.wrap(self._epoch),
            patches.STEP.replace(self._step.take),
            patches.VALIDATE.wrap(self._validate),
            patches.SAVE.replace(lambda *given: save_checkpoint(io, self._writes, *given), on=io),
            self._replaying,
        ):
            if self._tensors:
                self._silence()
            stock_train(**{**arguments, **changes})
            self._stopper.gather()  # also a barrier, after which every rank loads the best weights
            if self._stopper.signal:
                self._exit()
        self._step.acc.close()

    def _announce(self) -> None:
        sampler, progress, ranks = self._sampler, self._progress, self._ranks.size
        done, epochs = progress.counters["updates"], self._arguments["max_num_epochs"] - progress.epoch
        updates = done + max(sampler.updates * epochs - min(progress.done, sampler.updates), 0)
        logging.info(
            f"accum: effective batch {min(sampler.frames, progress.frames)} frames over {ranks} "
            f"rank{'s' * (ranks > 1)}, {updates} updates ({sampler.updates} an epoch)"
            + f", going on after update {done}"
            * bool(self._tensors)
        )

    # Going on.

    def _silence(self) -> None:
        """The replay says and logs nothing."""
        replaying = self._replaying
        replaying.enter_context(patches.LOG_ERRORS.replace(lambda *_: None))
        replaying.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # that a scheduler steps before its optimizer
        replaying.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.INFO)
        if self._arguments["log_wandb"]:
            replaying.enter_context(patches.LOG_WANDB.replace(lambda *_: None))

    def _validate(self, stock: Callable[..., Any], **given: Any) -> tuple[float, Any]:
        progress, index, errors = self._progress, self._validations, defaultdict[str, float](float)
        self._validations += 1
        if not self._tensors:
            value, errors = stock(**given)
            progress.losses.append(self._ranks.gather(float(value))[0])  # so that all ranks decide alike
            if index in progress.new_validation_sets:
                plateau = self._arguments["lr_scheduler"].lr_scheduler
                plateau.best, plateau.num_bad_epochs = math.inf, 0
        loss = _ValidationLoss(progress.losses[index])
        loss.data = bisect.bisect_right(progress.new_validation_sets, index)
        return loss, errors

    def _catch_up(self, generator: Any) -> None:
        self._replaying.close()
        tensors, self._tensors = self._tensors, {}
        for name, saved in tensors.items():
            self._arguments[name].load_state_dict(saved)
        tensors.clear()
        generator.set_state(self._progress.order)
        self._step.acc.load_state_dict(Counters(**self._progress.counters))

    # Training.

    def _epoch(self, stock: Callable[..., None], data_loader: Any, epoch: int, **rest: Any) -> None:
        progress, before, generator = self._progress, self._epochs, self._arguments["train_loader"].generator
        self._epochs += 1
        if self._tensors and before < progress.turn:
            return
        if self._tensors or not before:
            self._journal.start()
        if self._tensors:
            self._catch_up(generator)
        else:
            progress.turn, progress.epoch = before, epoch
            progress.done, progress.order = 0, generator.get_state()
        try:
            stock(data_loader=self._batches(data_loader), epoch=epoch, **rest)
        except Abandoned:
            self._save()
            self._exit(abandoned=True)
        self._save()  # a validation and MACE's own save can then be redone

    def _batches(self, loader: Any) -> Iterator[RankBatch]:
        """MACE makes an update, and logs it, between one and the next."""
        self._stopper.gather()  # a signal may have come during validation
        self._at_boundary()
        batches = self._sampler.epoch(self._progress.done, loader)
        for batch in self._journal.timing(batches, logging.warning, "Raise --num_workers"):
            yield batch
            self._count()
            self._at_boundary()

    def _count(self) -> None:
        assert self._step.latest is not None
        progress, counters, (update, *trained) = self._progress, self._step.acc.counters, self._step.latest
        progress.done, progress.counters = progress.done + 1, asdict(counters)
        self._journal.count(update, *trained)
        if progress.done == self._sampler.updates or progress.done % journal.LINE_UPDATES == 0:
            self._journal.write(counters.updates, counters, update, run=self._files.tag, epoch=progress.epoch)

    def _at_boundary(self) -> None:
        stopper = self._stopper
        stopper.wants_a_save = time.monotonic() - self._saved_at > SAVE_SECONDS
        if stopper.signal or stopper.save_is_due:
            self._save()
        if stopper.signal:
            self._exit()

    def _save(self) -> None:
        """Every rank calls it. It is also a barrier, since a launcher kills all ranks once one exits."""

        def write() -> None:
            parts = {name: self._arguments[name] for name in _STATEFUL}
            tensors = {name: part.state_dict() for name, part in parts.items() if part is not None}
            if "ema" in tensors:
                tensors["ema"]["collected_params"] = None  # a copy of the weights from the last validation
            self._progress.tally = asdict(self._journal.totals())
            self._files.save(self._progress, tensors)

        self._journal.pool()
        with self._stopper.saving():
            self._ranks.on_first(write)
        self._saved_at = time.monotonic()

    def _exit(self, abandoned: bool = False) -> NoReturn:
        where = f"update {self._progress.counters['updates']}, in epoch {self._progress.epoch}"
        self._stopper.exit(where, logging.warning, abandoned)
