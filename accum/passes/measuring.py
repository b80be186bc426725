"""What a pass costs in memory."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import numpy as np
import psutil

from ..backends.base import Device, SavedTensor
from ..errors import says_out_of_memory
from ..plan import memory
from ..plan.limit import Cost

_SAMPLE_SECONDS = 0.001
_CREEP = 24 << 20
_BLOCK = 31 << 20  # glibc adapts to blocks of up to 32 MiB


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
        self._process = psutil.Process()
        self._floor = self._last = self._process.memory_info().rss
        self._one_pass = 0

    def between_passes(self) -> None:
        now = self._process.memory_info().rss
        self._one_pass, self._last = max(self._one_pass, now - self._last), now
        if now - self._floor > 1.25 * self._one_pass + _CREEP:
            trim()
            self._floor = self._last = self._process.memory_info().rss


@contextmanager
def _resident_peak() -> Iterator[Callable[[], int]]:
    """It is sampled, since the kernel's own mark cannot be read without resetting it for everyone."""
    trim()  # or the pass could hide in what was freed before
    process, done = psutil.Process(), threading.Event()
    before = most = process.memory_info().rss

    def added() -> int:
        nonlocal most
        most = max(process.memory_info().rss, most)
        return most - before

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            added()

    (sampler := threading.Thread(target=sample, daemon=True)).start()
    try:
        yield added
    finally:
        done.set()
        sampler.join()


def peak(device: Device) -> AbstractContextManager[Callable[[], int]]:
    """Gives a function for the most bytes that have been held so far, above those held at the start."""
    return _resident_peak() if device.on_host else device.peak()


def most_held(device: Device) -> int:
    """The most bytes that this process has held on it."""
    if not device.on_host:
        return device.most_held()
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def check_budget(device: Device) -> None:
    """Raise `ConfigError` if the user's budget cannot be read, or the process holds more already."""
    if device.on_host:
        memory.check_budget(psutil.Process().memory_info().rss, "the host's memory")
    else:
        memory.check_budget(device.held(), "the GPU's memory")


def room_of(device: Device, readers: int) -> memory.Room:
    """What this rank may still take there. `readers` is how many processes it forks to read its data."""
    if device.on_host:
        return memory.host_room(readers)
    room, most = device.room(), memory.budget()
    return room if most is None else min(room, memory.Room(most - device.held(), memory.BUDGET))


def cost_of(device: Device, small_pass: Callable[[], float]) -> Cost:
    """`small_pass` runs forward and backward, and returns its size."""
    saved: list[SavedTensor] = []
    with peak(device) as added:
        try:
            with device.noting_saved(saved):
                size = small_pass()
        except Exception as error:  # torch.func forbids the hooks. Any other error comes again without them.
            if says_out_of_memory(error):
                raise
            saved.clear()
            size = small_pass()
        most = added()
    own = [each for each in saved if not each.is_weight]
    return Cost(
        size,
        most,
        len(saved),
        sum(each.elements for each in own),
        sum({each.address: each.bytes for each in own}.values()),
        sum(each.elements for each in saved if each.is_weight),
    )
