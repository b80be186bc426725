"""Lightning's own requeue under Slurm, with a real signal inside a backward pass."""

import signal
from pathlib import Path

import pytest
import torch

from .problem import Net, Signalled, accumulated, assert_same, batches, large, slurm


def on_plateau(optimizer):
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
    return {"scheduler": scheduler, "monitor": "valid"}


@pytest.mark.parametrize("limit", [{}, {"max_steps": 9, "max_epochs": None}], ids=["epochs", "steps"])
@pytest.mark.parametrize("count", [1, 10, 14, 15, 19, 20])
def test_the_requeued_job_ends_as_if_it_had_not_been_stopped(count, limit):
    flags, updates = {"valid": batches([8], 1), **limit}, []
    before = signal.getsignal(signal.SIGUSR1)
    with slurm():
        accumulated(Net(schedule=on_plateau), callbacks=[Signalled(count)], **flags)
        assert Path("requeued.txt").read_text() == "requeue 7\n"
        ours = accumulated(Net(schedule=on_plateau), settings={"on_update": updates.append}, **flags)
    assert updates[0].index == count // 10 * 3 + count % 10 // 4
    assert_same(ours, large(Net(schedule=on_plateau), **flags))
    assert signal.getsignal(signal.SIGUSR1) == before
