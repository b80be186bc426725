"""Stops a run between two updates, in the time that a launcher leaves after its signal."""

from __future__ import annotations

from collections.abc import Callable

from ..runs import signals
from .team import Team


class Stopper(signals.Listener):
    """`give_up(number)` is called, from the signal's handler, if the update in hand takes too long."""

    def __init__(self, team: Team, give_up: Callable[[int], None]) -> None:
        super().__init__(self._hurry)
        self._team, self._give_up = team, give_up
        self.steady = False
        """Whether the weights and all that follows them are as the last update left them."""

    def _hurry(self) -> None:
        if self.steady:
            self.steady = False
            self._give_up(self.received)

    def vote(self) -> int:
        """The signal for which all ranks will stop, or 0. Every rank calls it."""
        return self.received if self._team.size == 1 else int(self._team.total(self.received, "MAX"))
