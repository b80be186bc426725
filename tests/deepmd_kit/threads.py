"""Ends the threads with which Paddle's stock loaders read ahead, so that they outlive no test."""

from __future__ import annotations

import functools
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_PATIENCE = 10.0  # seconds, so that a read that hangs does not hold up the exit


def _empty(buffer: queue.Queue[Any]) -> None:
    with suppress(queue.Empty):
        while True:
            buffer.get_nowait()


def _loader(thread: threading.Thread) -> Any:
    return getattr(getattr(thread, "_target", None), "__self__", None)


def _stopper(thread: threading.Thread) -> Callable[[], None] | None:
    """What brings `thread` to its end, if it reads data for Paddle."""
    if isinstance(thread, getattr(sys.modules.get("deepmd.pd.utils.dataloader"), "BackgroundConsumer", ())):
        buffer = getattr(thread, "_queue", None)  # it ends with its loader, once it has room for the rest
        return None if buffer is None else functools.partial(_empty, buffer)
    return getattr(_loader(thread), "_exit_thread_expectedly", None)


def _stop(chosen: Callable[[threading.Thread], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE
    # Kept to the end, because a loader that is freed by its own thread holds that thread for seconds.
    stoppers: dict[threading.Thread, Callable[[], None]] = {}
    while time.monotonic() < deadline:
        # Each time anew: a loader starts the threads of those that it reads from.
        stoppers |= {t: stop for t in threading.enumerate() if chosen(t) and (stop := _stopper(t))}
        running = [thread for thread in stoppers if thread.is_alive()]
        if not running:
            break
        for thread in running:  # one by one: a reader sleeps a second if its loader is still ending
            stoppers[thread]()
            thread.join(0.5)


@contextmanager
def stopped_afterwards() -> Iterator[None]:
    """Threads that were there before are left alone."""
    before = set(threading.enumerate())
    try:
        yield
    finally:
        _stop(lambda thread: thread not in before)
