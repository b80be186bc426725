"""The signals that ask a run to stop. A batch system sends them to every process of a job."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

PATIENCE = 15.0
"""Seconds after a signal by which the checkpoint should be written. Launchers kill after 30."""
STOPS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


def exit_status(number: int) -> int:
    return 128 + int(number)


_shield = SimpleNamespace(up=False)
_fork = threading.local()
_asked: list[float] = []  # when the signals came


def waited() -> float:
    """The seconds since the run was first asked to stop. 0 if it has not been."""
    return next((time.monotonic() - when for when in _asked[:1]), 0.0)


def _before_fork() -> None:
    """The window needs the loaders' workers, so what is forked during training outlives SIGTERM.

    It is blocked from before the fork: stock starts new workers for each epoch, and their own start-up
    code would come too late.
    """
    _fork.parent = os.getpid() if _shield.up else None
    if _fork.parent:
        _fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _in_parent() -> None:
    if _fork.parent:
        signal.pthread_sigmask(signal.SIG_SETMASK, _fork.mask)


def _in_child() -> None:
    def wait_for(parent: int) -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent and os.getppid() == parent:
            pass
        os._exit(0)

    if _fork.parent:
        threading.Thread(target=wait_for, args=(_fork.parent,), daemon=True).start()


if hasattr(signal, "sigwaitinfo"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)


@contextmanager
def handled(note: Callable[[int], None]) -> Iterator[None]:
    """Have `note` called with the number of each that comes. Only the main thread can ask for that."""
    owner = os.getpid()

    def handle(number: int, _: object) -> None:
        if os.getpid() == owner:
            _asked.append(time.monotonic())
            note(number)
        elif number == signal.SIGTERM:  # a forked child, on a system that cannot shield it
            os._exit(exit_status(number))

    with ExitStack() as stack:
        stack.callback(setattr, _shield, "up", _shield.up)
        stack.callback(_asked.clear)
        _shield.up = True
        for number in STOPS if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handle) or signal.SIG_DFL)
        yield


class Listener:
    """Notes the first signal. `urge` is called from the handler at any later one, or when time is up."""

    def __init__(self, urge: Callable[[], None]) -> None:
        self._urge = urge
        self._timer: threading.Timer | None = None
        self.received, self.deadline = 0, math.inf
        self.reserve = 0.0
        """Seconds of `PATIENCE` that saving will take."""

    @contextmanager
    def listening(self) -> Iterator[None]:
        with handled(self._note):
            try:
                yield
            finally:
                if self._timer is not None:
                    self._timer.cancel()
                    self._timer.join()

    def _note(self, number: int) -> None:
        if self.received:
            return self._urge()
        self.received, wait = number, max(0.0, PATIENCE - self.reserve)
        self.deadline = time.monotonic() + wait
        self._timer = threading.Timer(wait, signal.pthread_kill, (threading.get_ident(), number))
        self._timer.daemon = True
        self._timer.start()


@contextmanager
def quiet_interrupt() -> Iterator[None]:
    """Ctrl-C before training has begun, when there is nothing to save."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(exit_status(signal.SIGINT)) from None
