"""MACE's own training loop, made to stop between any two updates and to go on from there.

The loop keeps its patience, its best loss and its stage in local variables. So a run that goes on has it
replay the earlier epochs first, with no update, and with the validation losses that they had.
"""

from __future__ import annotations

import logging
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from signal import Signals
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import patch

from .. import ConfigError, Counters
from ..runs import journal, signals
from . import internals
from .folder import Folder, save_checkpoint
from .order import Order
from .pieces import Passes
from .state import Progress
from .stopping import Stopper
from .team import Team
from .training import Updater

SAVE_SECONDS = 600.0
"""Between two saves inside an epoch."""
_LINE_UPDATES = 100  # between two lines of the journal inside an epoch
_STATEFUL = ("model", "optimizer", "ema")


class Loop:
    """`arguments` are those of `mace.tools.train`. It goes on from `progress` if it has `tensors`."""

    def __init__(
        self,
        arguments: dict[str, Any],
        passes: Passes,
        order: Order,
        team: Team,
        folder: Folder,
        progress: Progress,
        tensors: dict[str, Any],
    ) -> None:
        self._arguments, self._order, self._team, self._folder = arguments, order, team, folder
        self._progress, self._tensors = progress, tensors
        self._stopper = Stopper(team, self._give_up)
        self._updater = Updater(arguments, passes, order, team, self._weights_will_move)
        self._executor, tally = passes.executor, journal.Tally(**progress.tally)
        self._journal = journal.Journal(folder.results, "update", arguments["max_grad_norm"], tally)
        self._replay, self._saved_at = ExitStack(), time.monotonic()
        self._turns = self._validations = self._given_up = 0
        if not tensors:
            progress.start_epoch = progress.epoch = arguments["start_epoch"]

    @property
    def _writes(self) -> bool:
        return self._team.rank == 0 and not self._tensors

    def run(self, stock_train: Callable[..., None]) -> None:
        stock, arguments = internals.module("tools.train"), self._arguments
        io, plotter = arguments["checkpoint_handler"].io, arguments["plotter"]

        def plot(epoch: int, model: Any, _: int) -> None:
            if not self._tensors:
                plotter.plot(epoch, model, self._team.rank)

        changes = {
            "start_epoch": self._progress.start_epoch,
            # Only rank 0 would count patience, and jump to stage two without the others.
            "rank": 0,
            "logger": SimpleNamespace(log=lambda record: self._writes and arguments["logger"].log(record)),
            "log_wandb": arguments["log_wandb"] and self._team.rank == 0,
            "plotter": plotter and SimpleNamespace(plot=plot, plot_frequency=plotter.plot_frequency),
        }
        stand_ins: dict[str, Any] = {
            "train_one_epoch": partial(self._epoch, stock.train_one_epoch),
            "take_step": self._updater.take_step,
            "evaluate": partial(self._validate, stock.evaluate),
        }
        self._announce()
        with (
            self._stopper.listening(),
            patch.multiple(stock, **stand_ins),
            patch.object(io, "save", lambda *given: save_checkpoint(io, self._writes, *given)),
            self._replay,
        ):
            if self._tensors:
                self._hush(stock)
            try:
                stock_train(**{**arguments, **changes})
            except Exception:
                if self._given_up:  # PyTorch may turn the handler's SystemExit into an error of its own
                    raise SystemExit(signals.exit_status(self._given_up)) from None
                raise
            if (
                number := self._stopper.vote()
            ):  # also a barrier, after which every rank loads the best weights
                self._stop(number)
        self._updater.acc.close()

    def _announce(self) -> None:
        order, progress, ranks = self._order, self._progress, self._team.size
        updates = order.updates * max(self._arguments["max_num_epochs"] - progress.epoch, 0) - progress.done
        frames = min(order.frames, progress.frames)
        logging.info(
            f"accum: effective batch {frames} frames over {ranks} rank{'s' * (ranks > 1)}, {updates} updates "
            f"({order.updates} an epoch)"
            + f", going on after update {progress.counters['updates']}"
            * bool(self._tensors)
        )

    # Going on.

    def _hush(self, stock: Any) -> None:
        """The replay says and logs nothing."""
        replay = self._replay
        replay.enter_context(patch.object(stock, "valid_err_log", lambda *_: None))
        replay.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # that a scheduler steps before its optimizer
        replay.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.INFO)
        if self._arguments["log_wandb"]:
            replay.enter_context(patch("wandb.log"))

    def _validate(self, stock: Callable[..., Any], **given: Any) -> tuple[float, Any]:
        losses, self._validations = self._progress.losses, self._validations + 1
        if self._tensors:
            return losses[self._validations - 1], defaultdict(float)
        loss, errors = stock(**given)
        losses.append(self._team.gather(float(loss))[0])  # so that all ranks decide alike
        return losses[-1], errors

    def _catch_up(self, generator: Any) -> None:
        self._replay.close()
        tensors, self._tensors = self._tensors, {}
        for name, saved in tensors.items():
            self._arguments[name].load_state_dict(saved)
        tensors.clear()
        generator.set_state(self._progress.order)
        self._updater.acc.load_state_dict(Counters(**self._progress.counters))

    # Training.

    def _epoch(self, stock: Callable[..., None], data_loader: Any, epoch: int, **rest: Any) -> None:
        progress, turn, generator = self._progress, self._turns, self._arguments["train_loader"].generator
        self._turns += 1
        if self._tensors and turn < progress.turn:
            return
        if self._tensors or not turn:
            self._journal.start()
        if self._tensors:
            self._catch_up(generator)
        else:
            progress.turn, progress.epoch, progress.done, progress.order = (
                turn,
                epoch,
                0,
                generator.get_state(),
            )
        stock(data_loader=self._batches(data_loader), epoch=epoch, **rest)
        self._save()  # a validation and MACE's own save can then be redone

    def _batches(self, loader: Any) -> Iterator[Any]:
        """MACE makes an update, and logs it, between one and the next."""
        self._at_boundary()
        for batch in self._order.epoch(self._progress.done, loader):
            yield batch
            self._count(batch)
            self._at_boundary()
        self._stopper.steady = False

    def _weights_will_move(self) -> None:
        self._stopper.steady = False

    def _count(self, batch: Any) -> None:
        progress, counters, update = self._progress, self._updater.acc.counters, self._updater.update
        assert update is not None
        progress.done, progress.counters = progress.done + 1, asdict(counters)
        self._journal.count(update)
        own = [0, 0] if self._order.idle else [batch.num_graphs, batch.num_nodes]
        self._journal.add(*(own if self._team.size == 1 else self._team.total(own).tolist()))
        if progress.done == self._order.updates or progress.done % _LINE_UPDATES == 0:
            peak = max(self._team.gather(self._executor.peak()))
            if self._writes:
                self._journal.path = self._folder.journal_path()
                more = {"run": self._folder.tag, "epoch": progress.epoch}
                self._journal.write(counters.updates, counters, update, None, peak, **more)

    def _at_boundary(self) -> None:
        if number := self._stopper.vote():
            self._save()
            self._stopper.vote()  # a launcher kills all ranks once one exits
            self._stop(number)
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self._save()
        self._stopper.steady = True

    def _save(self) -> None:
        """It needs no other rank."""
        if self._writes:
            parts = {name: self._arguments[name] for name in _STATEFUL}
            tensors = {name: part.state_dict() for name, part in parts.items() if part is not None}
            if "ema" in tensors:
                tensors["ema"]["collected_params"] = None  # a copy of the weights from the last validation
            self._progress.tally = asdict(self._journal.tally())
            self._folder.save(self._progress, tensors)
        self._saved_at = time.monotonic()

    def _give_up(self, number: int) -> None:
        """Other ranks wait for this one, so with those it saves and goes on, for as long as it is let."""
        self._save()
        if self._team.size == 1:
            self._given_up = number
            self._stop(number, ", and the update after it was abandoned")

    def _stop(self, number: int, note: str = "") -> NoReturn:
        where = f"update {self._progress.counters['updates']}, in epoch {self._progress.epoch}{note}"
        logging.warning(f"accum: stopped by {Signals(number).name} at {where}. Go on with --resume.")
        raise SystemExit(signals.exit_status(number))


def require_fit(arguments: dict[str, Any], progress: Progress, tensors: dict[str, Any], path: Any) -> None:
    """The flags are the same, but the files that they name may hold something else now."""
    own, saved = arguments["model"].state_dict(), tensors["model"]
    shapes = {
        name: [getattr(each.get(name), "shape", None) for each in (own, saved)] for name in {**own, **saved}
    }
    changes = [f"the model's {name}" for name, (now, then) in shapes.items() if now != then]
    if not changes and own["atomic_numbers"].tolist() != saved["atomic_numbers"].tolist():
        changes.append("the list of elements")
    if (frames := len(arguments["train_loader"].dataset)) != progress.frames:
        changes.insert(0, f"the training set, of {progress.frames} frames and now {frames},")
    if changes:
        raise ConfigError(
            f"Since {path} was saved, {changes[0]} has changed. Nothing was written. Put the files back, or "
            "go on from MACE's own checkpoint with --restart_latest in place of --resume."
        )
