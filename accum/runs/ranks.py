"""The ranks of a run, and the few ways in which they agree outside an update."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .. import AccumError
from ..backends.framework import Framework

T = TypeVar("T")


class Ranks(NamedTuple):
    """Every rank must make the same calls, in the same order."""

    framework: Framework
    rank: int = 0
    size: int = 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        return self.framework.gather(value) if self.size > 1 else [value]

    def together(self, work: Callable[[], T]) -> T:
        """Each rank does the work. If it raises an `AccumError` on any of them, all raise the first."""
        return self._run(work)[0]

    def on_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result or its `AccumError`."""
        return self._run(work if self.rank == 0 else lambda: None, shares=True)[1]

    def _run(self, work: Callable[[], Any], shares: bool = False) -> tuple[Any, Any]:
        own, failure = None, None
        try:
            own = work()
        except AccumError as error:
            failure = error
        outcomes = self.gather((failure, own if shares else None))
        for error_there, _ in outcomes:
            if error_there is not None:
                raise failure or error_there
        return own, outcomes[0][1]
