"""One of two ranks. Each job is stopped by a signal to rank 1 alone, and then goes on to its end."""

import itertools
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import torch

from accum.mace.step import Step
from accum.plan import regions
from mace_trainer.runs import accum_mace, arguments, run

JOBS = {
    "eventful": {"lr": 0.3, "scheduler_patience": 0, "patience": 2, "start_swa": 7, "max_num_epochs": 10},
    # Its energy and stress are plain means, unless it is told of the ranks.
    "universal": {"loss": "universal", "huber_delta": 0.5, "clip_grad": 1, "valid_batch_size": 2},
    "idle": {"batch_size": 1, "max_num_epochs": 1},
    "on disk": {
        "train_file": "../train.h5",
        "valid_file": "../train.h5",
        "atomic_numbers": "[1, 6, 8]",
        "max_num_epochs": 3,
    },
}
IN_REGIONS = {"loss": "stress", "pair_repulsion": True, "distance_transform": "Agnesi", "model": "MACE"}
RANKS = {"distributed": True, "launcher": "torchrun", "resume": True}


def flags_of(job, ours):
    flags = {"batch_size": 3, **JOBS[job]}
    return {**flags, "batch_size": None, "global_batch_size": flags["batch_size"]} if ours else flags


def stopped(folder, argv):
    calls = itertools.count(1)

    def take_step(*given, real=Step.take, **named):
        if next(calls) == 2 and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGTERM)
        return real(*given, **named)

    try:
        with patch.object(Step, "take", take_step):
            run(accum_mace, folder, argv)
    except SystemExit as stop:
        return stop.code


if __name__ == "__main__":
    data, results = Path(sys.argv[1]), {}
    with patch.object(torch.distributed, "destroy_process_group"):  # the jobs share one
        for name in JOBS:
            argv = arguments(data, **flags_of(name, ours=True), **RANKS)
            results[name] = stopped(name, argv), run(accum_mace, name, argv)
        with patch.object(regions, "is_worth_sharing", return_value=True):
            argv = arguments(data, **IN_REGIONS, global_batch_size=3, batch_size=None, **RANKS)
            results["in regions"] = run(accum_mace, "regions", argv)
        stopped("moved", arguments(data, **flags_of("universal", ours=True), **RANKS))
        argv = arguments(data, batch_size=2, **RANKS)
        results["by rank"] = (
            stopped("cut", argv),
            run(accum_mace, "cut", argv),
            run(accum_mace, "whole", argv),
        )
        results["verify"] = [
            accum_mace(arguments(data, **RANKS, verify=True, loss="universal", **flags))
            for flags in ({"global_batch_size": 5}, {"batch_size": 4})
        ]
    torch.save(results, f"rank{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
