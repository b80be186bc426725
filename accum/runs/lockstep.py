"""Runs work in which the ranks wait for each other, so that a rank that fails leaves no other waiting.

The ranks meet before each collective. A rank that fails goes to one more meeting and says so, which is the
one that the others reach next. Then all try again, if it was for lack of memory, or all give up.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .. import AccumError
from ..errors import says_out_of_memory
from ..passes.executor import Executor
from .stopping import Abandoned, Stopper

T = TypeVar("T")
_MEMORY, _SIGNAL = "memory", "signal"


class _Halted(Exception):
    """A meeting has shown that some rank cannot go on."""


class Lockstep:
    """Every rank builds one, and calls `run`."""

    def __init__(self, stopper: Stopper, executor: Executor) -> None:
        self._stopper, self._executor = stopper, executor
        # The gravest failure of this attempt. It is kept here, as a backward pass may disguise an exception.
        self._failure = ""

    def meet(self, name: str) -> None:
        """Call it before each collective, once all that it needs has been allocated."""
        failure = ""
        try:
            with self._stopper.forward_pass():  # which raises if a signal leaves no time
                pass
        except Abandoned:
            failure = _SIGNAL
        self._tell(name, failure)
        if self._failure:
            raise _Halted

    def _tell(self, name: str, failure: str) -> None:
        names, failures = zip(*self._stopper.ranks.gather((name, failure)), strict=True)
        self._failure = max(failures, key=lambda each: {"": 0, _MEMORY: 1, _SIGNAL: 2}.get(each, 3))
        if not self._failure and len(set(names)) > 1:
            self._failure = f"The ranks that share a frame have run different passes: {sorted(set(names))}."

    def _tell_of(self, error: Exception) -> None:
        self._tell("", f"Rank {self._stopper.ranks.rank} failed in a frame that the ranks share: {error}")

    def run(self, work: Callable[[], T]) -> T:
        """`work()`, which plans by the executor's limit. It raises on all ranks or on none."""
        while True:
            try:
                return self._executor.run(lambda: self._attempt(work))
            except _Halted:
                if self._failure == _SIGNAL:
                    raise Abandoned from None
                if self._failure != _MEMORY:
                    raise AccumError(self._failure) from None
            except Exception as error:
                if self._failure == _MEMORY:  # the others are trying again, and this rank cannot
                    self._tell_of(error)
                raise
            self._executor.release()

    def _attempt(self, work: Callable[[], T]) -> T:
        self._failure = ""
        try:
            result = work()
            self.meet("the end")
        except Exception as error:
            if self._failure:
                raise _Halted from None
            if not says_out_of_memory(error):
                self._tell_of(error)
                raise
            self._tell("", _MEMORY)
            if self._failure != _MEMORY:
                raise _Halted from None
            raise  # for the executor, which lowers this rank's limit
        return result
