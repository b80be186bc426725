"""Stops a run between two updates, in the time that a launcher leaves after its signal."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..runs import signals
from .team import Team

PATIENCE = 15.0
"""Seconds after a signal for which an update is waited for. Launchers kill after 30."""


class Stopper:
    """`give_up(number)` is called, from the signal's handler, if the update in hand takes too long."""

    def __init__(self, team: Team, give_up: Callable[[int], None]) -> None:
        self._team, self._give_up = team, give_up
        self._timer: threading.Timer | None = None
        self.received = 0
        self.steady = False
        """Whether the weights and all that follows them are as the last update left them."""

    @contextmanager
    def listening(self) -> Iterator[None]:
        with signals.handled(self._note):
            try:
                yield
            finally:
                if self._timer is not None:
                    self._timer.cancel()
                    self._timer.join()

    def _note(self, number: int) -> None:
        if not self.received:
            self.received = number
            self._timer = threading.Timer(PATIENCE, signal.pthread_kill, (threading.get_ident(), number))
            self._timer.daemon = True
            self._timer.start()  # when time is up, as if a second signal had come
        elif self.steady:
            self.steady = False
            self._give_up(self.received)

    def vote(self) -> int:
        """The signal for which all ranks will stop, or 0. Every rank calls it."""
        return self.received if self._team.size == 1 else int(self._team.total(self.received, "MAX"))
