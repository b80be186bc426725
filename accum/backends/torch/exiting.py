"""Keeps a rank that exits just after a collective from aborting."""

from __future__ import annotations

import atexit
import functools
import time

_PAUSE = 0.2  # seconds


@functools.cache
def pause_at_exit() -> None:
    """Give gloo's threads time to free the tensors of the last collective before Python shuts down.

    They do that after `wait` has returned, and it needs the interpreter. If that is already shutting down,
    the process aborts, and its launcher reports a failed job. `destroy_process_group` does not wait for them
    while anything refers to the group, and PyTorch has no other call that does.
    """
    atexit.register(time.sleep, _PAUSE)
