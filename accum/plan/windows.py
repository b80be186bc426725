"""A rank's part of a window, as micro-steps and their passes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from . import passes
from .limit import Limit
from .passes import Part


class Load(NamedTuple):
    """What the planner knows of a batch."""

    sizes: Sequence[int]
    """Of its items."""
    kind: Hashable = None
    """Only batches of one kind share a pass."""
    divisible: bool = False
    """Whether a pass may hold some of an item's units: some of a frame's atoms."""
    part: Part = Part(0)
    """This rank's, if ranks divide it."""
    shared_in_units: bool = False
    """Whether they divide its units, and not its items."""


class Planned(NamedTuple):
    """A micro-step: whole batches in one pass, or one batch in `pieces`."""

    batches: Sequence[int]
    pieces: Sequence[slice] | None = None
    """This rank's, of which there may be none."""
    in_units: bool = False
    """Whether the pieces count the batch's units, and not its items."""


def of_batch(batch: int, load: Load, limit: Limit) -> Planned:
    if load.part.of == 1 and sum(load.sizes) <= limit.fits:
        return Planned([batch])
    if load.shared_in_units:
        units = np.ones(sum(load.sizes), int)
        own = load.part.items(units)
    else:
        own = load.part.items(load.sizes)
        if not (load.divisible and max(load.sizes[own], default=0) > limit.fits):
            pieces = limit.cut(load.sizes, own) if own.start < own.stop else []
            return Planned([batch], None if load.part.of == len(pieces) == 1 else pieces)
        units = np.ones(sum(load.sizes), int)
        own = slice(sum(load.sizes[: own.start]), sum(load.sizes[: own.stop]))
    return Planned([batch], limit.cut(units, own) if own.start < own.stop else [], in_units=True)


def of_window(loads: Sequence[Load], limit: Limit, packs: bool, first_alone: bool) -> list[Planned]:
    """Those for which other ranks wait come first. With `first_alone`, only batch 0 comes before them."""
    planned = [of_batch(batch, load, limit) for batch, load in enumerate(loads)]
    first = planned[:first_alone]
    rest = sorted(planned[first_alone:], key=lambda each: loads[each.batches[0]].part.of == 1)
    if not packs:
        return first + rest
    whole = [each.batches[0] for each in rest if each.pieces is None]
    packed = passes.pack([sum(loads[b].sizes) for b in whole], [loads[b].kind for b in whole], limit.best)
    cut = [each for each in rest if each.pieces is not None]
    return first + cut + [Planned([whole[at] for at in members]) for members in packed]
