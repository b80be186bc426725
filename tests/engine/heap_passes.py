"""Passes that only allocate, in a process of their own. It prints what the case in its argument has found."""

import ctypes
import json
import mmap
import os
import re
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from accum.passes.executor import Executor
from accum.passes.keeping import Keeping

MB, ROOM = 1 << 20, 400
LIBC = ctypes.CDLL(None)
LIBC.malloc.restype = ctypes.c_void_p


def status(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


class Host:
    on_host = True

    def threads(self):
        return 1

    def weight_bytes(self):
        return 0

    def noting_saved(self, saved):
        return nullcontext()


def small_blocks(megabytes):
    """Of a size that glibc takes from its heap."""
    blocks = [LIBC.malloc(MB // 16) for _ in range(16 * megabytes)]
    for block in blocks:
        ctypes.memset(block, 1, MB // 16)
    return blocks


def leave_gaps(megabytes):
    """Every 25th block stays, so no gap has room for 2 MB."""
    for at, block in enumerate(small_blocks(megabytes), 1):
        if at % 25:
            LIBC.free(ctypes.c_void_p(block))


def hold(megabytes):
    held = []
    for _ in range(megabytes // 2):
        held.append(np.ones(2 * MB, np.uint8))
        time.sleep(0.003)  # a real pass computes between its allocations
    return megabytes


def peak_of(executor, begin, end=lambda: None):
    """A pass that never holds more than 70% of the room, though it touches 130%."""
    executor.run(lambda: (begin(), leave_gaps(260), hold(260), end()))
    return {"peak": status("VmHWM") - START, "threads": threading.active_count()}


def whole_pass(executor):
    return peak_of(executor, lambda: executor.starting(executor.limit.estimate))


def cut_pass(executor):
    def begin():
        executor.starting(1, whole=False)
        Keeping(executor).measured_share(10 * ROOM, None, [100], lambda: 0)

    return peak_of(executor, begin, executor.finished)  # which ends the measuring


def rooms(executor):
    """The room found before each pass, and what the process then held."""
    found, kept = {}, []

    def beside_the_heap():
        kept.append(mmap.mmap(-1, 60 * MB))
        np.frombuffer(kept[-1], np.uint8).fill(1)

    between = {
        "first": list,
        "same": list,
        "in the gaps": lambda: small_blocks(60),
        "beside": beside_the_heap,
    }

    def one_pass():
        executor.starting(1, whole=False)
        before = executor.free_bytes(roughly=True) / MB, status("VmRSS") - START
        leave_gaps(100)
        return before

    for name, grow in between.items():
        grow()
        found[name] = executor.run(one_pass)
    return found


if __name__ == "__main__":
    START = status("VmRSS")
    os.environ["ACCUM_MAX_MEMORY"] = f"{START + ROOM}M"
    sized = Executor(Host(), "auto", "max_atoms")
    sized.size_up(lambda most: hold(16), 16, 16)
    print(json.dumps(globals()[sys.argv[1]](sized)))
