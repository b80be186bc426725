"""Ends the threads with which Paddle and its trainer read data ahead.

Stock leaves them running. One that is still reading when Python exits prints a traceback after the
command's own last words, or aborts a process that had succeeded.
"""

from __future__ import annotations

import queue
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PATIENCE = 10.0  # seconds for all of them, so that a read that hangs does not hold up the exit


def _stop(thread: threading.Thread, deadline: float) -> None:
    loader = getattr(getattr(thread, "_target", None), "__self__", None)
    buffering = getattr(sys.modules.get("deepmd.pd.utils.dataloader"), "BackgroundConsumer", ())
    if loader is not None and hasattr(loader, "_exit_thread_expectedly"):  # a Paddle DataLoader's iterator
        loader._exit_thread_expectedly()
        thread.join(deadline - time.monotonic())
    elif isinstance(thread, buffering) and (buffer := getattr(thread, "_queue", None)) is not None:
        # Its loader began before it and so has ended. It follows once it has room for the rest.
        while thread.is_alive() and time.monotonic() < deadline:
            with suppress(queue.Empty):
                buffer.get(timeout=0.01)


@contextmanager
def stopped_afterwards() -> Iterator[None]:
    """Threads that were there before, or that do not read for Paddle, are left alone."""
    seen = set(threading.enumerate())
    try:
        yield
    finally:
        deadline = time.monotonic() + _PATIENCE
        # Oldest first, and again after each round: a loader starts the threads of those that it reads from.
        while time.monotonic() < deadline and (new := [t for t in threading.enumerate() if t not in seen]):
            seen.update(new)
            for thread in new:
                _stop(thread, deadline)
