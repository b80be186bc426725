"""The pretended device's memory, and its counts of kernels, waits and uploads."""

import copy
import json
import os
import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch

_BLOCK = 512  # PyTorch's allocator rounds each size up to this
_NOT_THE_PROGRAM = (str(Path(__file__).parent) + os.sep, str(Path(torch.__file__).parent) + os.sep)


@dataclass
class Counts:
    kernels: int = 0
    waits: int = 0
    uploads: int = 0
    overlapped_uploads: int = 0
    places: Counter = field(default_factory=Counter)


def _calling_line():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_PROGRAM):
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-3:])}:{frame.f_lineno}"


class Device:
    def __init__(self):
        self.capacity, self.fraction = 0, 1.0
        self.held = self.peak = self.peak_since_reset = self.failed_allocations = 0
        self.times_idle = 0
        """How often the host has known that the device had done all its work."""
        self.counts = Counts()
        """Since the last step of an optimizer."""
        self._setup, self._steps = None, []
        self._report, self._process = None, os.getpid()

    def wait(self):
        self.counts.waits += 1
        self.counts.places[_calling_line()] += 1
        self.times_idle += 1

    def upload(self, overlapped=False):
        self.counts.uploads += 1
        self.counts.overlapped_uploads += overlapped

    def allocate(self, storage):
        """Holds the storage's bytes for as long as it lives."""
        size = -(-storage.nbytes() // _BLOCK) * _BLOCK
        if self.held + size > self.capacity * self.fraction:
            self.failed_allocations += 1
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB. The pretended GPU allows "
                f"{self.capacity * self.fraction / 2**20:.2f} MiB, and {self.held / 2**20:.2f} are in use."
            )
        weakref.finalize(storage, self._free, size).atexit = False
        self.held += size
        self.peak, self.peak_since_reset = max(self.peak, self.held), max(self.peak_since_reset, self.held)

    def _free(self, size):
        self.held -= size

    def reset_peak(self):
        self.peak_since_reset = self.held

    def optimizer_made(self):
        self._setup = self._setup or copy.deepcopy(self.counts)

    def optimizer_stepped(self):
        self._steps.append(self.counts)
        self.counts = Counts()
        self.write_report()  # now, since the process may be killed

    def report_to(self, path):
        self._report = path

    def write_report(self):
        if self._report and os.getpid() == self._process:
            first, *later = self._steps or [self.counts]
            report = {
                "setup": vars(self._setup or first),
                "before_first_step": vars(first),
                "steps": [vars(counts) for counts in later],
                "peak_memory": self.peak,
                "failed_allocations": self.failed_allocations,
            }
            self._report.write_text(json.dumps(report, indent=1))


DEVICE = Device()
