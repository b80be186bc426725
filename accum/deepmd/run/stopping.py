"""Stops a run at a window's boundary, in the time that a launcher leaves after its signal."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ...runs import signals
from ..internals import replaced
from ..trainers import Trainer
from .driver import Driver

PATIENCE = 15.0
"""Seconds after a signal by which the checkpoint should be written. Launchers kill after 30."""


class Abandoned(BaseException):
    """The open window will not be finished. It is no `Exception`, so that nothing on its way catches it."""


class Stopper:
    """The ranks vote before or in each collective of a window.

    So one that gives up never leaves another waiting: its own vote meets the next one of the others.
    """

    def __init__(self, trainer: Trainer, driver: Driver) -> None:
        self._trainer, self._driver = trainer, driver
        self._gather = trainer.framework.gather  # which is gated during a window
        self._received = 0
        self._deadline = math.inf
        self._timer: threading.Timer | None = None
        self._urgent = self._interruptible = self._agreed = False
        self._began = self._window_seconds = self._save_seconds = 0.0
        self.signal = 0
        """The number of the signal for which all ranks will stop."""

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
        if self._received:
            self._urgent = True
            if self._interruptible:
                self._interruptible = False
                raise Abandoned
            return
        self._received, wait = number, max(0.0, PATIENCE - self._save_seconds)
        self._deadline = time.monotonic() + wait
        again = (threading.get_ident(), number)  # when time is up, as if a second signal had come
        self._timer = threading.Timer(wait, signal.pthread_kill, again)
        self._timer.daemon = True
        self._timer.start()

    def _meet(self, motion: bool, value: Any = None) -> tuple[bool, list[Any]]:
        motions, received, values = zip(*self._gather((motion, self._received, value)), strict=True)
        self.signal = next((number for number in signals.STOPS if number in received), 0)
        return any(motions), list(values)

    def vote(self, motion: bool = False) -> bool:
        """Whether any rank moves `motion`. It also tells all of any rank's signal."""
        return self._meet(motion)[0]

    def _gate(self, value: Any = None, leaving: bool = False) -> list[Any]:
        """A gather that carries the vote on leaving."""
        self._agreed, values = self._meet(leaving, value)
        if self._agreed:
            raise Abandoned
        return values

    def _before_pass(self) -> None:
        late = self._urgent or self._began + self._window_seconds > self._deadline
        if self._trainer.zero_stage >= 2:  # each pass has collectives
            self._gate(leaving=late)
        elif late:
            raise Abandoned

    @contextmanager
    def _breakable(self) -> Iterator[None]:
        """Around a forward pass, which a signal may break off unless it has collectives."""
        self._interruptible = self._trainer.zero_stage < 2
        try:
            yield
        finally:
            self._interruptible = False

    @contextmanager
    def window(self) -> Iterator[None]:
        """Around `Driver.run`. It raises `Abandoned` on all ranks or none, before any weight moves."""
        trainer, acc = self._trainer, self._driver.acc
        open_step, forward, scope = (
            acc.micro_step,
            self._breakable()(trainer.compute.forward),
            trainer.compute.predicting,
        )

        @contextmanager
        def micro_step(last: bool | None = None) -> Iterator[Any]:
            with open_step(last) as step:
                yield step
                if last:
                    self._gate()

        @contextmanager
        def predicting() -> Iterator[None]:
            with self._breakable(), scope():
                yield

        self._began, self._agreed = time.monotonic(), False
        try:
            with ExitStack() as stack:
                stack.enter_context(replaced(self._driver, before_pass=self._before_pass))
                stack.enter_context(replaced(trainer.compute, forward=forward, predicting=predicting))
                stack.enter_context(replaced(acc, micro_step=micro_step))
                stack.enter_context(replaced(trainer.framework, gather=self._gate))
                yield
        except Abandoned:
            if not self._agreed:
                self.vote(True)
            acc.discard()
            raise
        self._window_seconds = time.monotonic() - self._began

    @contextmanager
    def saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._save_seconds = time.monotonic() - began
