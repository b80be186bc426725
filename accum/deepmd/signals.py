"""SIGTERM, which a batch system sends to every process of a job some time before it kills them."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

EXIT_STATUS = 128 + signal.SIGTERM


@contextmanager
def noting_sigterm() -> Iterator[list[int]]:
    """A list that is no longer empty once SIGTERM has come."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    owner = os.getpid()

    def note(number: int, _: object) -> None:
        if os.getpid() != owner:  # a forked child that its parent wants gone
            os._exit(EXIT_STATUS)
        received.append(number)

    before = signal.signal(signal.SIGTERM, note)
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)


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
