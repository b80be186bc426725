"""The host's memory: how much more this process may take before something refuses it or kills it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

READER = 48 << 20
"""What a forked process that reads data comes to hold of its own."""
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, which version 2 leaves empty: the files of the limits and of the use, and the statistics
# for the cache of files, which the kernel gives up before it kills.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", r"^(?:in)?active_file (\d+)"),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"),
}
# The first of these that is set counts. A Slurm task may itself be a launcher, so those come first.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "PADDLE_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
    "WORLD_SIZE",
)


class Room(NamedTuple):
    bytes: float
    bound: str
    """What sets it, for a message."""


def _number(name: str) -> int:
    """The largest in a variable such as `4(x2),3`, or 0."""
    return max(map(int, re.findall(r"(?<![x\d])\d+", os.environ.get(name, ""))), default=0)


def local_ranks() -> int:
    """How many ranks share this host, or more if the launcher does not say."""
    return next((count for count in map(_number, _LOCAL_RANKS) if count > 1), 1)


def _under_cgroups() -> Iterator[float]:
    """What is left under each limit. A job's often lies on a group above the process's own."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            limits, usage, cache = _CGROUP_FILES[controller]
            for above in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
                folder = _CGROUPS / controller / above
                for name in limits:
                    with suppress(OSError, ValueError):  # no such limit there, or "max"
                        cached = re.findall(cache, (folder / "memory.stat").read_text(), re.M)
                        used = int((folder / usage).read_text()) - sum(map(int, cached))
                        yield int((folder / name).read_text()) - used


def _of_children(process: psutil.Process) -> Iterator[int]:
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            yield child.memory_full_info().uss


def _rooms(readers: int) -> Iterator[Room]:
    process, ranks, to_come = psutil.Process(), local_ranks(), readers * READER
    held = process.memory_info()
    yield Room(psutil.virtual_memory().available / ranks - to_come, "the host's free memory")
    for left in _under_cgroups():
        yield Room(left / ranks - to_come, "the cgroup's limit")
    for name, count in (("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", _number("SLURM_CPUS_ON_NODE") or 1)):
        if megabytes := _number(name) * count:
            others = max(to_come, sum(_of_children(process)))
            yield Room(megabytes * 2**20 / ranks - held.rss - others, name)
    if psutil.LINUX:
        for kind, used, name in (
            (psutil.RLIMIT_AS, held.vms, "the limit of the address space"),
            (psutil.RLIMIT_DATA, held.data, "the limit of the data segment"),
        ):
            if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield Room(most - used, name)


def host_room(readers: int = 0) -> Room:
    """This rank's share, less what so many `readers` of its own will take."""
    return min(_rooms(readers))
