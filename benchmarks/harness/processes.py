"""Runs a command on one thread and under a time limit, and measures a process's time and memory."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

BENCHMARKS = Path(__file__).resolve().parents[1]
ROOT = BENCHMARKS.parent
THREADS = ("OMP_NUM_THREADS", "DP_INTRA_OP_PARALLELISM_THREADS", "DP_INTER_OP_PARALLELISM_THREADS")
ONE_THREAD = {**dict.fromkeys(THREADS, "1"), "GLOO_SOCKET_IFNAME": "lo"}
_POLL_SECONDS = 0.1
_POLLS_A_CENSUS = 5  # how seldom the children are listed, unless their memory is wanted


class Failed(SystemExit):
    """A command failed or ran out of time. Unless this is caught, it ends the benchmark with the output."""


class Finished(NamedTuple):
    status: int
    output: str
    seconds: float
    """On the clock."""
    cpu_seconds: float
    """With those of the children that it waited for."""
    peak: int
    """The most resident bytes of the process, or of any one child."""
    peak_with_children: int | None
    """If it was asked for: the most that it and its children held together, sampled, and at least `peak`."""


def environment(path: Sequence[Path | str] = (), **extra: str) -> dict[str, str]:
    """For a child, which looks for modules in `path`, then where this process does, then in this checkout."""
    inherited = [os.path.abspath(part) for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part]
    modules = os.pathsep.join(map(str, [*path, *inherited, ROOT, BENCHMARKS]))
    return {**os.environ, **ONE_THREAD, "PYTHONPATH": modules, **extra}


def launcher(ranks: int = 1, framework: str = "torch") -> list[str]:
    """What goes before a script or `-m`, to run it on so many ranks of this host."""
    if ranks == 1:
        return [sys.executable]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    if framework == "torch":
        start = f"torch.distributed.run --nnodes 1 --master_addr 127.0.0.1 --master_port {port}"
    else:
        start = f"paddle.distributed.launch --master 127.0.0.1:{port} --host 127.0.0.1"
    return [sys.executable, "-m", *start.split(), "--nproc_per_node", str(ranks)]


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def unpack_commit(commit: str, folder: Path) -> Path:
    """Puts that commit's package into `folder`, which is returned for a child's `path`."""
    archive = subprocess.run(["git", "archive", commit, "accum"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise Failed(f"git cannot give accum at {commit}: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
    if not (entry := folder / "accum" / "entry.py").exists():  # which the installed entry points name
        entry.write_text("import accum.deepmd.plugin\n")
    return folder


def _children(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return process.children(recursive=True)
    return []


def _held_together(process: psutil.Process, children: list[psutil.Process]) -> int:
    """A child shares pages with its parent, so only those that are its own are added."""
    with contextlib.suppress(psutil.Error):
        return process.memory_info().rss + sum(child.memory_full_info().uss for child in children)
    return 0


def run(
    command: Sequence[object],
    folder: Path,
    limit: float = 1200,
    check: bool = True,
    path: Sequence[Path | str] = (),
    with_children: bool = False,
    **variables: str,
) -> Finished:
    """Runs `command` in `folder` for at most `limit` seconds. Its output also goes to output.txt there.

    Its children end with it. Sampling their memory, `with_children`, takes time from the other cores.
    """
    words, log, start = list(map(str, command)), folder / "output.txt", time.perf_counter()
    with log.open("w") as file:
        process = psutil.Popen(
            words, cwd=folder, env=environment(path, **variables), stdout=file, stderr=subprocess.STDOUT
        )
    family, most, polls = {process}, 0, itertools.count()
    try:
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if time.perf_counter() - start > limit:
                raise Failed(f"{' '.join(words)} did not end in {limit:.0f} s:\n{log.read_text()[-4000:]}")
            if with_children or next(polls) % _POLLS_A_CENSUS == 0:
                family.update(children := _children(process))
                most = max(most, _held_together(process, children) if with_children else 0)
            time.sleep(_POLL_SECONDS)
    finally:
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.wait()
    _, status, usage = ended
    status, output, peak = os.waitstatus_to_exitcode(status), log.read_text(errors="replace"), usage.ru_maxrss
    if check and status:
        raise Failed(f"{' '.join(words)} failed:\n{output[-4000:]}")
    seconds, cpu_seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    together = max(most, peak * 1024) if with_children else None
    return Finished(status, output, seconds, cpu_seconds, peak * 1024, together)


def measured(arguments: Sequence[object], ranks: int = 1, framework: str = "torch", **variables: str) -> list:
    """Runs a script in a new folder, and returns what each of its ranks gave to `hand_back`."""
    with scratch() as folder:
        run([*launcher(ranks, framework), *arguments], folder, RESULTS=str(folder), **variables)
        return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]


def hand_back(result: Any, rank: int = 0) -> None:
    Path(os.environ.get("RESULTS", "."), f"rank-{rank}.json").write_text(json.dumps(result))


# What follows measures the process that calls it.


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def resident(trim: bool = False) -> int:
    """The bytes held now. With `trim`, the pages of what has been freed are handed back first."""
    if trim:
        ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def peak_resident() -> int:
    """Unlike getrusage's peak, this is not inherited from the parent."""
    return _status("VmHWM")


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def allow_only(room: int, device: str) -> None:
    """From now on, an allocation fails if it would add more than `room` bytes to what is held."""
    if device == "cuda":
        cuda = sys.modules["torch"].cuda
        cuda.empty_cache()
        cuda.set_per_process_memory_fraction((cuda.memory_reserved() + room) / cuda.mem_get_info()[1])
    else:
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (_status("VmData") + room, hard))


def cpu_seconds_with_children() -> float:
    process = psutil.Process()
    times = process.cpu_times()
    running = sum(sum(child.cpu_times()[:4]) for child in process.children())
    return time.process_time() + times.children_user + times.children_system + running


def clock(device: str, on_cpu: Callable[[], float] = time.process_time) -> float:
    """On a GPU, the time on the clock once it has done its work. On the CPU, CPU time."""
    if device == "cpu":
        return on_cpu()
    sys.modules["torch"].cuda.synchronize()
    return time.perf_counter()
