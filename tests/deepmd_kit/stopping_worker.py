"""Runs the jobs of jobs.json on two ranks. Rank 1 is told twice to stop, in a pass of its third window."""

import json
import signal
import sys
from pathlib import Path
from unittest import mock

import kits

from accum.deepmd.run.loop import TrainingLoop
from accum.runs.stopping import Stopper
from deepmd_kit.jobs import call

kit = kits.make(sys.argv[1])
if kit.name == "torch":
    kit.start_ranks()
    mock.patch.multiple(kit.dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT).start()
else:
    kit.start_ranks(fleet=True)
    mock.patch("paddle.distributed.fleet.init").start()
due = []


def train(self, span, *rest, real=TrainingLoop.train):
    due[:] = [signal.SIGTERM] * 2 * (kit.rank == 1 and span.start == 2 and not self.trainer.origin.resumed)
    real(self, span, *rest)


def forward_pass(self, real=Stopper.forward_pass):
    while due:
        signal.raise_signal(due.pop())
    return real(self)


TrainingLoop.train, Stopper.forward_pass = train, forward_pass
for job in json.loads(Path("jobs.json").read_text()):
    statuses = []
    for _ in range(2):
        try:
            statuses.append(call("accum", job["backend"], job["arguments"], job["folder"], False))
        except SystemExit as stop:
            statuses.append(stop.code)
        kit.dist.barrier()
    (Path(job["folder"]) / f"rank-{kit.rank}.json").write_text(json.dumps(statuses))
