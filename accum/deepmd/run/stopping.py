"""Stops a run at a window's boundary, in the time that a launcher leaves after its signal."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .. import signals
from ..internals import replaced
from ..trainers import Trainer
from .driver import Driver

PATIENCE = 15.0
"""Seconds after a signal by which the checkpoint should be written. Launchers kill after 30."""


class Abandoned(BaseException):
    """The open window will not be finished. It is no `Exception`, so that nothing on its way catches it."""


class Stopper:
    """The ranks vote before each collective of a window.

    So one that gives up never leaves another waiting: its own vote meets the next one of the others.
    """

    def __init__(self, trainer: Trainer, driver: Driver) -> None:
        self._trainer, self._driver = trainer, driver
        self._line = trainer.framework_type()  # the trainer's own is gated during a window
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

    def vote(self, motion: bool = False) -> bool:
        """Whether any rank moves `motion`. It also tells all of any rank's signal."""
        votes = [float(motion), *(float(self._received == number) for number in signals.STOPS)]
        if self._trainer.ranks > 1:
            votes = self._line.sum(votes)
        self.signal = next((n for n, count in zip(signals.STOPS, votes[1:], strict=True) if count), 0)
        return bool(votes[0])

    def _gate(self, leaving: bool = False) -> None:
        if self.vote(leaving):
            self._agreed = True
            raise Abandoned

    def _before_pass(self) -> None:
        late = self._urgent or self._began + self._window_seconds > self._deadline
        if self._trainer.zero_stage >= 2:  # each pass has collectives
            self._gate(late)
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
        open_step, forward, scope = acc.micro_step, self._breakable()(trainer.forward), trainer.predicting

        def gated(call: Callable[..., Any]) -> Callable[..., Any]:
            def after_a_vote(*args: Any) -> Any:
                self._gate()
                return call(*args)

            return after_a_vote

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
                stack.enter_context(replaced(trainer, forward=forward, predicting=predicting))
                stack.enter_context(replaced(acc, micro_step=micro_step, flush=gated(acc.flush)))
                line = self._line
                stack.enter_context(
                    replaced(trainer.framework, sum=gated(line.sum), gather=gated(line.gather))
                )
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
