"""What the callback adds to a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lightning.pytorch.utilities import move_data_to_device

from .. import ConfigError
from ..runs.ranks import Ranks

FORMAT = 3


class RankState(NamedTuple):
    """One rank's part of the window that is open."""

    batches: int
    """How many batches it has in that window."""
    state: dict[str, Any]
    """The accumulator's `state_dict()`."""
    sizes: list[list[int]]
    """The first axes of the window's batches."""
    equal: bool
    """Whether the window's plain losses count equally, and not by size."""
    held: Sequence[dict[str, Any]] = ()
    """Those of its batches that have not been run yet."""
    ahead: bool = False
    """Whether it holds a batch that Lightning has not finished."""


def dump(own: RankState, ranks: Ranks, rest: Mapping[str, Any]) -> dict[str, Any]:
    """It holds every rank's part of an open window, since only rank 0's checkpoint is written."""
    # On the CPU, or a rank that unpickles another's tensors would open that rank's device.
    on_host = move_data_to_device(own._asdict(), "cpu")
    return {"format": FORMAT, "ranks": ranks.gather(on_host) if own.batches else [on_host], **rest}


def parse(saved: Mapping[str, Any], rank: int, ranks: int) -> RankState:
    """This rank's part. Between two windows, one part serves all ranks."""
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
