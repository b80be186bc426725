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

from accum.deepmd.passes.batches import GraphBatch
from accum.deepmd.run.loop import TrainingLoop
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
    loops, pieces = [], []
    os.environ["NUM_WORKERS"] = str(job.get("workers", 0))

    def train(self, span, *rest, real=TrainingLoop.train, job=job, loops=loops):
        loops.append(self)
        if job["fault"] == "sigterm" and kit.rank == 1 and span.stop == 4:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(self, span, *rest)

    def run(self, graph, extras, real=GraphBatch.run, job=job, pieces=pieces, loops=loops):
        rows = real(self, graph, extras)
        if loops and self.trainer.inner.training:
            pieces.append(len(graph.table))
            if job["fault"] == "memory" and kit.rank == 1 and pieces[-1] > 6 and len(pieces) > 1:
                run_out(rows.values["energy_derv_r"])
        return rows

    with mock.patch.object(TrainingLoop, "train", train), mock.patch.object(GraphBatch, "run", run):
        try:
            status = call(
                "accum", job["backend"], job["arguments"], job["folder"], job.get("false_device", True)
            )
        except SystemExit as stop:
            status = stop.code
    params = loops[0].trainer.inner.parameters() if loops else ()
    replica = np.concatenate([[], *(kit.numpy(p).ravel() for p in params)])
    np.savez(Path(job["folder"]) / f"rank-{kit.rank}.npz", replica=replica, status=status, atoms=pieces)
    kit.dist.barrier()
