"""One of two ranks. It runs every job with stock and with accum, and saves what happened."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch

from mace_trainer.runs import accum_mace, arguments, run, stock

JOBS = {
    # Its terms are means over both ranks.
    "stress": {"loss": "stress", "clip_grad": 1, "swa": True, "start_swa": 1},
    # Its force is a mean over both ranks, and its energy and stress are means over each.
    "universal": {"loss": "universal", "huber_delta": 0.5},
}
OURS = {"stress": {"max_atoms": 20}, "universal": {"batch_size": 2, "acc_freq": 2}}

if __name__ == "__main__":
    data, results = Path(sys.argv[1]), {}
    with patch.object(torch.distributed, "destroy_process_group"):  # the jobs share one
        for name, flags in JOBS.items():
            flags = {"distributed": True, "launcher": "torchrun", "batch_size": 4, **flags}
            results[name] = [
                run(accum_mace, f"{name}-accum", arguments(data, **{**flags, **OURS[name]})),
                run(stock, f"{name}-stock", arguments(data, **flags)),
            ]
            del results[name][1].records[0]  # each of MACE's ranks logs the first validation
    torch.save(results, f"rank{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
