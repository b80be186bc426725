"""Runs the jobs listed in jobs.json one after another, on the ranks of one launch."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import kits
import numpy as np

from accum.deepmd.loop import Loop
from accum.deepmd.stock import Stock
from deepmd_kit.jobs import call

jobs = json.loads(Path("jobs.json").read_text())
kit = kits.make(sys.argv[1])
if kit.name == "torch":
    kit.start_ranks()
    mock.patch.multiple(kit.dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT).start()
else:
    kit.start_ranks(fleet=True)
    mock.patch("paddle.distributed.fleet.init").start()

for job in jobs:
    loops, forwards = [], []

    def iterate(self, batch, real=Loop.iterate, job=job, loops=loops):
        loops.append(self)
        if job["fault"] == "sigterm" and kit.rank == 1 and self.position == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(self, batch)

    def forward(self, batch, rate, real=Stock.forward, job=job, forwards=forwards):
        loss, errors = real(self, batch, rate)
        forwards.append(batch.frames)
        if job["fault"] == "memory" and kit.rank == 1 and batch.frames > 1 and len(forwards) > 3:
            loss.register_hook(lambda _: kit.lib.zeros([2**45]))  # a real failure, inside backward
        return loss, errors

    with mock.patch.object(Loop, "iterate", iterate), mock.patch.object(Stock, "forward", forward):
        try:
            status = call("accum", job["backend"], job["arguments"], job["folder"])
        except SystemExit as stop:
            status = stop.code
    replica = np.concatenate([kit.numpy(p).ravel() for p in loops[0].stock.inner.parameters()])
    np.savez(Path(job["folder"]) / f"rank-{kit.rank}.npz", replica=replica, status=status)
    kit.dist.barrier()
