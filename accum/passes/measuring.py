"""What a pass costs in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import psutil

from ..backends.base import Device, SavedTensor
from ..errors import says_out_of_memory
from ..plan import memory
from ..plan.limit import Cost
from .heap import resident, sampling, trim


@contextmanager
def _resident_peak() -> Iterator[Callable[[], int]]:
    """It is sampled, since the kernel's own mark cannot be read without resetting it for everyone."""
    trim()  # or the pass could hide in what was freed before
    before = most = resident()

    def added() -> int:
        nonlocal most
        most = max(resident(), most)
        return most - before

    with sampling(added):
        yield added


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
        memory.check_budget(resident(), "the host's memory")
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
