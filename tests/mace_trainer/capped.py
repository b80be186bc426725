"""Runs accum with only so much memory to spare once training begins, and saves the result."""

import re
import resource
import sys
from pathlib import Path

import torch
from mace import tools

from mace_trainer import runs

if __name__ == "__main__":
    room, *argv = sys.argv[1:]
    train = tools.train

    def capped_train(**keywords):
        held = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (held + int(room) * 2**20, resource.RLIM_INFINITY))
        train(**keywords)

    tools.train = capped_train
    torch.save(runs.run(runs.accum_mace, "capped", argv), "result.pt")
