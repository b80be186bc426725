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

from accum.deepmd.run import cutting
from accum.deepmd.run.loop import Loop
from accum.deepmd.trainers.compute import Compute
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


def run_out(tensor):
    """A real failure, inside backward."""
    tensor.register_hook(lambda _: kit.lib.zeros([2**45], **({"device": "cpu"} if torch else {})))


for job in jobs:
    loops, forwards, pieces = [], [], []
    os.environ["NUM_WORKERS"] = str(job.get("workers", 0))

    def train(self, span, *rest, real=Loop.train, job=job, loops=loops):
        loops.append(self)
        if job["fault"] == "sigterm" and kit.rank == 1 and span.stop == 4:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(self, span, *rest)

    def predict(*arguments, real=cutting.predict, job=job, pieces=pieces):
        outputs = real(*arguments)
        pieces.append(next(iter(outputs.values())).shape[0])
        if job["fault"] == "memory" and kit.rank == 1 and pieces[-1] > 1 and len(pieces) > 1:
            run_out(outputs["force"])
        return outputs

    def forward(self, batch, *rest, real=Compute.forward, job=job, forwards=forwards, **keys):
        loss, errors = real(self, batch, *rest, **keys)
        if (
            keys.get("learning", rest[-1]) is not False and job["fault"] == "memory"
        ):  # a whole batch, in training
            forwards.append(batch.frames)
            if kit.rank == 1 and batch.frames > 1 and len(forwards) > 3:
                run_out(loss)
        return loss, errors

    with (
        mock.patch.object(Loop, "train", train),
        mock.patch.object(Compute, "forward", forward),
        mock.patch.object(cutting, "predict", predict),
    ):
        try:
            status = call(
                "accum", job["backend"], job["arguments"], job["folder"], job.get("false_device", True)
            )
        except SystemExit as stop:
            status = stop.code
    params = loops[0].trainer.inner.parameters() if loops else ()
    replica = np.concatenate([[], *(kit.numpy(p).ravel() for p in params)])
    np.savez(Path(job["folder"]) / f"rank-{kit.rank}.npz", replica=replica, status=status, frames=pieces)
    kit.dist.barrier()
