"""Runs the jobs listed in jobs.json one after another, on the ranks of one launch."""

import importlib
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import kits
import numpy as np

from accum.deepmd.run.loop import Loop
from accum.deepmd.trainers import Trainer
from deepmd_kit.jobs import call

jobs = json.loads(Path("jobs.json").read_text())
kit = kits.make(sys.argv[1])
if torch := kit.name == "torch":
    kit.start_ranks()
    mock.patch.multiple(kit.dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT).start()
else:
    kit.start_ranks(fleet=os.environ["PADDLE_TRAINERS_NUM"] == "2")
    mock.patch("paddle.distributed.fleet.init").start()
    if kit.size > 2:  # where fleet.init often fails to start on the CPU
        plain = {"distributed_model": kit.wrap, "distributed_optimizer": lambda optimizer: optimizer}
        mock.patch.multiple("paddle.distributed.fleet", **plain).start()

for backend in {job["backend"].replace("-", "_") for job in jobs}:
    importlib.import_module(f"deepmd.{backend}.utils.env")  # stock reads NUM_WORKERS once

for job in jobs:
    loops, forwards = [], []
    os.environ["NUM_WORKERS"] = str(job.get("workers", 0))

    def train(self, span, *rest, real=Loop.train, job=job, loops=loops):
        loops.append(self)
        if job["fault"] == "sigterm" and kit.rank == 1 and span.stop == 4:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(self, span, *rest)

    def forward(self, batch, *rest, real=Trainer.forward, job=job, forwards=forwards, **keys):
        loss, errors = real(self, batch, *rest, **keys)
        forwards.append(batch.frames)
        if job["fault"] == "memory" and kit.rank == 1 and batch.frames > 1 and len(forwards) > 3:
            loss.register_hook(
                lambda _: loss.new_zeros(2**45) if torch else kit.lib.zeros([2**45])
            )  # a real failure, inside backward
        return loss, errors

    with mock.patch.object(Loop, "train", train), mock.patch.object(Trainer, "forward", forward):
        try:
            status = call(
                "accum", job["backend"], job["arguments"], job["folder"], job.get("false_device", True)
            )
        except SystemExit as stop:
            status = stop.code
    replica = np.concatenate([kit.numpy(p).ravel() for p in loops[0].trainer.inner.parameters()])
    np.savez(Path(job["folder"]) / f"rank-{kit.rank}.npz", replica=replica, status=status)
    kit.dist.barrier()
