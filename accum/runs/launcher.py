"""Ends a rank with its launcher. A launcher that is killed would leave it training, and holding the lock."""

from __future__ import annotations

import functools
import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any

from . import signals

_MARKS = frozenset({"TORCHELASTIC_RUN_ID", "PADDLE_GLOBAL_SIZE"})
"""What torchrun and Paddle's launcher put into the environment of their ranks."""
_GRACE = 30.0  # seconds after a signal to stop, in which the rank may still save


def _is_launcher(process: Any) -> bool:
    """Whether it is not, like a rank or a script around one, something that the launcher has started."""
    import psutil

    try:
        return _MARKS.isdisjoint(process.environ())
    except psutil.Error:
        return True


def _outlive(launcher: Any) -> None:
    import psutil

    with suppress(psutil.NoSuchProcess):
        while launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    while 0 < signals.waited() < _GRACE:
        time.sleep(0.2)
    os._exit(signals.exit_status(signal.SIGTERM))


@functools.cache
def follow() -> None:
    """Call it early: it can only find a launcher that is still there."""
    if _MARKS.isdisjoint(os.environ):
        return
    import psutil

    if launcher := next(filter(_is_launcher, psutil.Process().parents()), None):
        threading.Thread(target=_outlive, args=(launcher,), daemon=True).start()
