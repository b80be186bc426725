"""Stops a run between two updates, on all ranks at once, in the time that a launcher leaves after its signal.

The ranks vote in the collectives that a window has anyway. A rank that gives a window up goes straight to the
others' next collective, so it never leaves them waiting.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from signal import Signals
from typing import Any, NamedTuple, NoReturn

from ..accumulator import Accumulator
from ..ranks.layout import Pooled
from . import signals
from .ranks import Ranks


class Abandoned(BaseException):
    """The open window will not be finished. It is no `Exception`, so that nothing on its way catches it."""


class Vote(NamedTuple):
    """What a rank tells the others. It travels as one number."""

    signal: int = 0
    """The number of the signal that it has received, or 0."""
    abandons: bool = False
    """Whether it has given up the open window."""
    saves: bool = False
    """Whether it wants a checkpoint after this window."""

    def encode(self) -> float:
        return float(4 * self.signal + 2 * self.abandons + self.saves)

    @classmethod
    def decode(cls, number: float) -> Vote:
        return cls(int(number) >> 2, bool(int(number) & 2), bool(int(number) & 1))


class Stopper:
    """It never stops a run unless it is `listening`, or is told of a signal.

    With `lockstep`, each pass has collectives of its own, so the ranks vote before each and break none off.
    """

    def __init__(self, ranks: Ranks, lockstep: bool = False) -> None:
        self.ranks, self._lockstep = ranks, lockstep
        self._listener = signals.Listener(self._hurry)
        self._urgent = self._in_forward = self._broke_off = self._abandons = self._all_abandon = False
        self._began = self._window_seconds = 0.0
        self.wants_a_save = False
        """Set it to have `save_is_due` on all ranks after the next vote."""
        self.save_is_due = False
        self.signal = 0
        """The number of the signal for which all ranks will stop, once they have voted on it."""

    def listening(self) -> AbstractContextManager[None]:
        """In this context SIGTERM, SIGINT and SIGUSR1 are noted, and end nothing by themselves."""
        return self._listener.listening()

    def receive(self, number: int) -> None:
        """Note a signal that the trainer handles. With 0, forget the one that has been dealt with."""
        self._listener.received = number

    def _hurry(self) -> None:
        """A second signal has come, or the time after the first is up."""
        self._urgent = True
        if self._in_forward:
            self._in_forward, self._broke_off = False, True
            raise Abandoned

    # Voting.

    def vote(self) -> float:
        return Vote(self._listener.received, self._abandons, self.wants_a_save).encode()

    def count(self, numbers: Sequence[float]) -> None:
        """Take in every rank's vote. It raises `Abandoned` if any has given up the window."""
        votes = list(map(Vote.decode, numbers))
        self.signal = next((vote.signal for vote in votes if vote.signal), 0)
        self.save_is_due = any(vote.saves for vote in votes)
        self._all_abandon = any(vote.abandons for vote in votes)
        if self._all_abandon:
            raise Abandoned

    def gather(self, value: Any = None) -> list[Any]:
        """Every rank's value, in a collective that carries the votes too."""
        votes, values = zip(*self.ranks.gather((self.vote(), value)), strict=True)
        self.count(votes)
        return list(values)

    # Inside a window.

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Around each forward pass of training, which is not begun, or is broken off, if time is short."""
        listener = self._listener
        late = bool(listener.received) and (
            self._urgent or self._began + self._window_seconds > listener.deadline
        )
        if self._lockstep:
            self._abandons = late
            self.gather()
        elif late:
            raise Abandoned
        self._in_forward = not self._lockstep
        try:
            yield
        except Exception:
            if self._broke_off:  # TorchScript turns the handler's exception into an error of its own
                raise Abandoned from None
            raise
        finally:
            self._in_forward = False

    @contextmanager
    def window(self, rejoin: Callable[[], object], discard: Callable[[], object]) -> Iterator[None]:
        """Around an update. It raises `Abandoned` on all ranks or on none, before any weight moves.

        `rejoin` takes a rank that has given up to the others' next collective. `discard` drops the window.
        """
        self._began = time.monotonic()
        try:
            yield
        except Abandoned:
            if not self._all_abandon:
                self._abandons = True
                with suppress(Abandoned):
                    rejoin()
            self._abandons = False
            discard()
            raise
        self._window_seconds = time.monotonic() - self._began

    # After it.

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Around a save, so that its time is kept in reserve after a signal."""
        began = time.monotonic()
        yield
        self._listener.reserve, self.wants_a_save, self.save_is_due = time.monotonic() - began, False, False

    def exit(self, where: str, warn: Callable[[str], object], abandoned: bool = False) -> NoReturn:
        """End the process with the signal's exit status. The run must have been saved."""
        if self.ranks.rank == 0:
            note = ", and the window after it was abandoned" * abandoned
            warn(f"accum: stopped by {Signals(self.signal).name} at {where}{note}. Go on with --resume.")
        raise SystemExit(signals.exit_status(self.signal))


class VotingAccumulator(Accumulator):
    """An accumulator whose ranks vote at each boundary, in the report that they exchange anyway.

    `clip` is for a trainer with a rule of its own: it gives the factor for a gradient of that norm.
    """

    def __init__(
        self, stopper: Stopper, *arguments: Any, clip: Callable[[float], float] | None = None, **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self._stopper, self._clip = stopper, clip or self._clip

    def _pool(self, running: bool) -> Pooled:
        self._ranks.vote = self._stopper.vote()
        pooled = super()._pool(running)
        try:
            self._stopper.count([report.vote for report in pooled.tally.reports])
        except Abandoned:  # the window is dropped as if it had never been opened
            self._totals.local_micro_steps -= self._window.micro_steps
            raise
        return pooled
