"""How much more memory this process may take, before the user's budget ends or something kills it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ..errors import ConfigError

READER = 48 << 20
"""What a forked process that reads data comes to hold of its own."""
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, which version 2 leaves empty: the files of the limits and of the use, and the statistics
# for the cache of files, which the kernel gives up before it kills.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", r"^(?:in)?active_file (\d+)"),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"),
}
# What launchers say of the ranks on one host. A Slurm task may itself be a launcher, so the most counts.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "PADDLE_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)
BUDGET = "ACCUM_MAX_MEMORY"


class Room(NamedTuple):
    bytes: float
    bound: str
    """What sets it, for a message."""
    recovers: bool = False
    """Whether an allocation beyond it fails with an error, after which the process can go on."""


def budget() -> float | None:
    """The most bytes that the user lets one rank hold. A bare number is in megabytes, as in Slurm."""
    if not (text := os.environ.get(BUDGET, "").strip()):
        return None
    if not (found := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(?:I?B)?)?", text.upper())):
        raise ConfigError(f"{BUDGET} is {text!r}, but it must be a size such as 1300M or 20G.")
    return float(found[1]) * 1024 ** (1 + "KMGT".index(found[2] or "M"))


def check_budget(held: int, where: str) -> None:
    """Raise `ConfigError` if the `held` bytes leave nothing of the budget."""
    if (most := budget()) is not None and most <= held:
        raise ConfigError(
            f"{BUDGET} is {os.environ[BUDGET].strip()}, but this process already holds {held >> 20}M of "
            f"{where} before any pass. Raise it."
        )


def _number(name: str) -> int:
    """The largest in a variable such as `4(x2),3`, or 0."""
    return max(map(int, re.findall(r"(?<![x\d])\d+", os.environ.get(name, ""))), default=0)


def local_ranks() -> int:
    """How many ranks share this host, or more if the launcher does not say."""
    return max(map(_number, _LOCAL_RANKS)) or _number("WORLD_SIZE") or 1


def cores() -> int:
    """How many of the cores that this process may use are its own share."""
    allowed = len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1
    # Slurm gives each task its cores, and the other launchers' ranks share theirs.
    return max(allowed // max(_number("LOCAL_WORLD_SIZE"), _number("PADDLE_LOCAL_SIZE"), 1), 1)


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
    shares = {
        "SLURM_MEM_PER_NODE": _number("SLURM_MEM_PER_NODE") * 2**20 / ranks,
        "SLURM_MEM_PER_CPU": _number("SLURM_MEM_PER_CPU")
        * (_number("SLURM_CPUS_ON_NODE") or 1)
        * 2**20
        / ranks,
        BUDGET: budget(),
    }
    for name, share in shares.items():
        if share:
            yield Room(share - held.rss - max(to_come, sum(_of_children(process))), name)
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
