"""An accumulator whose ranks vote at each boundary, in the report that they exchange anyway."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from ..accumulator import Accumulator
from ..ranks.layout import Pooled


class Voter(Protocol):
    def cast(self) -> float: ...
    def hear(self, votes: Sequence[float]) -> None:
        """Every rank's. If it raises, the window is dropped as if it had never been opened."""


class VotingAccumulator(Accumulator):
    def __init__(self, voter: Voter, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._voter = voter

    def _pool(self, running: bool) -> Pooled:
        self._ranks.vote = self._voter.cast()
        pooled = super()._pool(running)
        try:
            self._voter.hear([report.vote for report in pooled.tally.reports])
        except BaseException:
            self._totals.local_micro_steps -= self._window.micro_steps
            raise
        return pooled
