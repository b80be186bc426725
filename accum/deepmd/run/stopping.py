"""Stops a run at a window's boundary, in the time that a launcher leaves after its signal."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ...runs import signals
from ..passes.driver import Gate
from ..trainers import Trainer


class Abandoned(BaseException):
    """The open window will not be finished. It is no `Exception`, so that nothing on its way catches it."""


class Stopper(Gate, signals.Listener):
    """The ranks vote in each collective of a window: with a signal's number, negated to leave the window.

    So one that gives up never leaves another waiting: it goes straight to the next collective of the others.
    """

    def __init__(self, trainer: Trainer) -> None:
        Gate.__init__(self, trainer)
        signals.Listener.__init__(self, self._hurry)
        self._urgent = self._interruptible = self._leaving = self._agreed = False
        self._began = self._window_seconds = 0.0
        self.signal = 0
        """The number of the signal for which all ranks will stop."""

    def _hurry(self) -> None:
        self._urgent = True
        if self._interruptible:
            self._interruptible = False
            raise Abandoned

    def cast(self) -> float:
        return float(-self.received if self._leaving else self.received)

    def hear(self, votes: Sequence[float]) -> None:
        self.signal = next((number for number in signals.STOPS if number in map(abs, votes)), 0)
        self._agreed = min(votes) < 0
        if self._agreed:
            raise Abandoned

    def gather(self, value: Any) -> list[Any]:
        votes, values = zip(*super().gather((self.cast(), value)), strict=True)
        self.hear(votes)
        return list(values)

    def before_pass(self) -> None:
        late = bool(self.received) and (self._urgent or self._began + self._window_seconds > self.deadline)
        if self._trainer.zero_stage >= 2:  # each pass has collectives
            self._leaving = late
            self.gather(None)
        elif late:
            raise Abandoned

    @contextmanager
    def breakable(self) -> Iterator[None]:
        """A signal may break a forward pass off, unless it has collectives."""
        self._interruptible = self._trainer.zero_stage < 2
        try:
            yield
        finally:
            self._interruptible = False

    @contextmanager
    def window(self, rejoin: Callable[[], object], discard: Callable[[], object]) -> Iterator[None]:
        """Around `Driver.run`. It raises `Abandoned` on all ranks or none, before any weight moves."""
        self._began = time.monotonic()
        try:
            yield
        except Abandoned:
            if not self._agreed:
                self._leaving = True
                with suppress(Abandoned):
                    rejoin()
            discard()
            raise
        self._window_seconds = time.monotonic() - self._began

    @contextmanager
    def saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.reserve = time.monotonic() - began
