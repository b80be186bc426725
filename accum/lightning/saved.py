"""What the callback adds to a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed
from lightning.pytorch.utilities import move_data_to_device

from .. import ConfigError

FORMAT = 2


class RankState(NamedTuple):
    """One rank's."""

    batches: int
    """In the open window."""
    state: dict[str, Any]
    """The accumulator's."""
    sizes: list[list[int]]
    """The first axes of the window's batches."""
    equal: bool
    """Whether the window's plain losses count equally, and not by size."""
    held: Sequence[dict[str, Any]] = ()
    """Those of its batches that have not been run yet."""
    ahead: bool = False
    """Whether it holds a batch that Lightning has not finished."""


def dump(share: RankState, ranks: int, order: dict[str, Any]) -> dict[str, Any]:
    """Every rank's share of an open window, since only rank 0's checkpoint is written."""
    # On the CPU, or a rank that unpickles another's tensors would open that rank's device.
    shares = [move_data_to_device(share._asdict(), "cpu")]
    if share.batches and ranks > 1:
        shares *= ranks
        torch.distributed.all_gather_object(shares, shares[0])
    return {"format": FORMAT, "ranks": shares, "order": order}


def parse(saved: Mapping[str, Any], rank: int, ranks: int) -> RankState:
    """At a boundary one share serves all ranks."""
    number = saved.get("format", 1)
    if number > FORMAT:
        raise ConfigError(
            f"Accumulate's part of the checkpoint has format {number}, and this accum reads up to {FORMAT}. "
            "Upgrade accum."
        )
    own = saved["ranks"][rank % len(saved["ranks"])]
    share = (
        RankState(saved["batches"], own, [], equal=saved["batches"] > 0) if number == 1 else RankState(**own)
    )
    if share.batches and len(saved["ranks"]) != ranks:
        raise ConfigError(
            f"The checkpoint holds an open window of world size {len(saved['ranks'])}, but this is "
            f"world size {ranks}. Resume on as many ranks, or from a checkpoint saved between windows."
        )
    return share
