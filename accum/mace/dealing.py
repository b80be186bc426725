"""`--global_batch_size` on several ranks: each runs some of a batch, and all get one process's result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from mace.modules import loss as stock

from ..plan.passes import Part
from . import internals, pieces
from .pieces import PREDICTIONS, Passes
from .team import Team


@contextmanager
def as_one_process(team: Team) -> Iterator[None]:
    """Keep MACE's statistics, losses and metrics from looking at the process group."""
    with (
        patch.object(
            internals.module("cli.run_train"), "init_distributed", lambda _: (team.rank, team.local_rank, 1)
        ),
        patch.object(stock, "is_ddp_enabled", lambda: False),
        patch("torchmetrics.metric.jit_distributed_available", lambda: False),
    ):
        yield


def share_of_loss(
    loss_fn: Any, batch: Any, team: Team, idle: bool
) -> tuple[Callable[[dict[str, Any]], Any], bool]:
    """A loss whose mean over the ranks is `loss_fn` of all their frames, and whether any is periodic.

    With `ddp=True`, each of MACE's losses takes every mean through `reduce_loss`. The counts depend on shapes
    alone, so they are summed over the ranks here, once, with the labels standing in for the outputs.
    """
    counts = []

    def count(raw_loss: Any, ddp: bool | None = None) -> Any:
        counts.append(0 if idle else raw_loss.numel())
        return raw_loss.sum()

    with patch.object(stock, "reduce_loss", count):
        loss_fn(pred={name: batch[name] for name in PREDICTIONS}, ref=batch, ddp=True)
    *totals, periodic_ranks = team.total([*counts, int(pieces.is_periodic(batch))]).tolist()

    def loss(outputs: dict[str, Any]) -> Any:
        factors = (0.0 if idle else team.size / total for total in totals)
        with patch.object(stock, "reduce_loss", lambda raw_loss, ddp=None: raw_loss.sum() * next(factors)):
            return loss_fn(pred=outputs, ref=batch, ddp=True)

    return loss, bool(periodic_ranks)


class SharedPasses(Passes):
    """For evaluation, in which every rank has the whole batch. Each runs a part, and gets all the outputs."""

    def __init__(self, team: Team, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._team = team

    def run(self, model: Any, batch: Any, call: Any, work: Any, undo: Any = lambda: None) -> Any:
        team, parts = self._team, []
        own = Part(0, team.rank, team.size).items(np.diff(batch.__slices__["edge_index"]) + 1)
        if own.stop > own.start:
            with pieces.electrostatics(model, pieces.is_periodic(batch)):
                parts = super().run(model, pieces.frames_of(batch, own), call, work, undo)
        every = team.gather([_on(part, torch.device("cpu")) for part in parts])
        return [_on(part, batch.ptr.device) for theirs in every for part in theirs]


def _on(outputs: dict[str, Any], device: Any) -> dict[str, Any]:
    return {name: value.to(device) for name, value in outputs.items()}
