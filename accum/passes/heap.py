"""Keeps what has been freed from counting against the host's memory, since glibc holds on to it."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import psutil

_CREEP = 24 << 20
_BLOCK = 31 << 20  # glibc adapts to blocks of up to 32 MiB
_SAMPLE_SECONDS = 0.001
_QUICKEST_GROWTH = 1e10  # the bytes of new pages that one thread can touch in a second
_TRIMMED_FROM = 0.85  # with this share of its room taken, a pass has its gaps handed back
_STEP = 0.02  # the share of the room by which the process may grow between two trims
_MOST_SKIPPED = 16  # trims in a row, since a pass may itself leave a little beside the heap
_process = functools.cache(psutil.Process)  # by its id, which a fork changes


class _HeapStatistics(ctypes.Structure):
    """glibc's `struct mallinfo2`, of which `hblkhd` and `uordblks` are read."""

    _fields_ = (
        ("unread", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("unread_too", ctypes.c_size_t * 2),
        ("in_heap", ctypes.c_size_t),
        ("unread_last", ctypes.c_size_t * 2),
    )


def _allocated() -> float:
    """The bytes that have been allocated and not freed. It is infinite without glibc 2.33 or later."""
    with suppress(AttributeError, OSError, TypeError):
        read = ctypes.CDLL(None).mallinfo2
        read.restype = _HeapStatistics
        return float((found := read()).in_heap + found.mapped)
    return math.inf


def resident() -> int:
    """The bytes that this process holds."""
    return _process(os.getpid()).memory_info().rss


@contextmanager
def sampling(look: Callable[[], object], pause: Callable[[], float] = lambda: 0) -> Iterator[None]:
    """Call `look` again and again from another thread, so that it also sees into a framework's own code.

    `pause()` gives the seconds for which nothing needs to be looked at.
    """
    done = threading.Event()

    def sample() -> None:
        while not done.wait(max(pause(), _SAMPLE_SECONDS)):
            look()

    (sampler := threading.Thread(target=sample, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        sampler.join()


def trim() -> None:
    """Have glibc hand back the pages of what has been freed."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_pages(room: float) -> None:
    """Where `room` is ample, spare each pass the faults for the pages that the one before it has freed.

    glibc keeps twice the largest block that it has seen freed, and small passes show it no large one.
    """
    if room > 32 * _BLOCK:
        np.empty(_BLOCK, np.uint8)


class Heap:
    """Keeps the process from growing with the number of passes.

    Each leaves small tensors among its large ones, and glibc then fails to reuse the gaps. Trimming after
    every pass would have the next one fault all its pages in again.
    """

    def __init__(self) -> None:
        self._floor = self._last = resident()
        self._one_pass = 0

    def between_passes(self) -> None:
        now = resident()
        self._one_pass, self._last = max(self._one_pass, now - self._last), now
        if now - self._floor > 1.25 * self._one_pass + _CREEP:
            trim()
            self._floor = self._last = resident()


class Ceiling:
    """Keeps the gaps in the heap from taking a large pass over the limit of the host's memory.

    The tensors of a pass take the same bytes each time. The gaps between them are a matter of chance, and can
    add more than half as much again, so no measurement of earlier passes bounds them.
    """

    def __init__(self) -> None:
        self._level, self._step, self._growth = math.inf, 0.0, _QUICKEST_GROWTH
        self._is_guarding = False
        self._trimmed = self._after_pass = 0  # the bytes held after `gaps` last trimmed, and after a pass
        self._most_allocated, self._trims_to_skip = 0.0, 0

    def place(self, room: float, threads: int, gaps: int = 0) -> None:
        """The process may take `room` bytes more than it holds now without its `gaps`."""
        self._level, self._step = resident() - gaps + _TRIMMED_FROM * room, max(_STEP * room, 1 << 20)
        self._growth = _QUICKEST_GROWTH * threads

    def gaps(self, may_stay: bool) -> int:
        """Before a pass: the bytes of the gaps that the process holds, which is 0 if they were handed back.

        If they `may_stay`, the pass is spared the faults for their pages. They stay only while their size is
        known, which is while the process has not grown in any other way, inside the heap or beside it.
        """
        held, allocated = resident(), _allocated()
        self._most_allocated -= max(held - self._after_pass, 0)
        if may_stay and self._trims_to_skip and allocated < self._most_allocated:
            self._trims_to_skip -= 1
            return max(held - self._trimmed, 0)
        trim()
        self._trimmed, self._trims_to_skip = resident(), _MOST_SKIPPED
        self._most_allocated = allocated + self._step
        return 0

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Around a pass: whenever the process comes near the ceiling, the gaps are handed back."""
        if self._is_guarding or math.isinf(self._level):
            yield
            return
        held, left = resident(), 0  # `left` is what was held after the last trim

        def level() -> float:
            return max(self._level, left + self._step)

        def look() -> None:
            nonlocal held, left
            if (held := resident()) > level():
                trim()
                held = left = resident()

        self._is_guarding = True
        try:
            with sampling(look, lambda: (level() - held) / self._growth):
                yield
        finally:
            self._is_guarding, self._after_pass = False, resident()
