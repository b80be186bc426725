"""The signals that ask a run to stop. A batch system sends them to every process of a job."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

STOPS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


def exit_status(number: int) -> int:
    return 128 + int(number)


@contextmanager
def handled(note: Callable[[int], None]) -> Iterator[None]:
    """Have `note` called with the number of each that comes. Only the main thread can ask for that."""
    owner = os.getpid()

    def handle(number: int, _: object) -> None:
        if os.getpid() == owner:
            note(number)
        elif number == signal.SIGTERM:  # a forked child that its parent wants gone
            os._exit(exit_status(number))

    with ExitStack() as stack:
        for number in STOPS if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handle) or signal.SIG_DFL)
        yield


@contextmanager
def quiet_interrupt() -> Iterator[None]:
    """Ctrl-C before training has begun, when there is nothing to save."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(exit_status(signal.SIGINT)) from None


def outlive_sigterm(_worker: int) -> None:
    """Keep a data loader's worker alive until its parent ends it, so that the window can be finished."""
    if not hasattr(signal, "sigwaitinfo"):
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def wait_for_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=wait_for_parent, daemon=True).start()
