"""Plans a rank's part of a window: which batches share a pass, and where the others are cut."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import passes
from .limit import Limit
from .passes import Part


class Load(NamedTuple):
    """What the planner knows of a batch. Its items are frames, and their units are atoms."""

    sizes: Sequence[int]
    """The units of each item. They are the same on every rank, so ranks divide a batch by them."""
    kind: Hashable = None
    """Only batches of one kind share a pass."""
    divisible: bool = False
    """Whether a pass may hold only some of an item's units."""
    part: Part = Part(0)
    """This rank's part, if ranks divide the batch."""
    shared_in_units: bool = False
    """Whether they divide its units, and not its items."""
    costs: Sequence[float] | None = None
    """How much of this rank's limit each item takes, if that is not its size."""
    max_items: float = math.inf
    """The most items that a pass may hold."""

    @property
    def cost_of_each(self) -> Sequence[float]:
        return self.sizes if self.costs is None else self.costs

    @property
    def cost(self) -> float:
        return sum(self.cost_of_each)

    def cost_of_units(self) -> NDArray[np.float64]:
        return np.repeat(np.divide(self.cost_of_each, self.sizes), self.sizes)

    def item_of(self, unit: int) -> int:
        return int(np.searchsorted(np.cumsum(self.sizes), unit, "right"))


class Planned(NamedTuple):
    """A micro-step: whole batches in one pass, or one batch in `pieces`."""

    batches: Sequence[int]
    pieces: Sequence[slice] | None = None
    """This rank's pieces, of which there may be none."""
    in_units: bool = False
    """Whether the pieces count the batch's units, and not its items."""


def of_batch(batch: int, load: Load, limit: Limit) -> Planned:
    """The passes of one batch by itself. `batch` is its number in the window."""
    costs = load.cost_of_each
    if load.part.of == 1 and load.cost <= limit.fits and len(costs) <= load.max_items:
        return Planned([batch])
    if load.shared_in_units:
        own = load.part.items(np.ones(sum(load.sizes), int))
    else:
        own = load.part.items(load.sizes)
        if not (load.divisible and max(costs[own], default=0) > limit.fits):
            groups = passes.cut(np.ones(len(costs)), load.max_items, own)
            pieces = [piece for group in groups for piece in limit.cut(costs, group)]
            return Planned([batch], None if load.part.of == len(pieces) == 1 else pieces)
        own = slice(sum(load.sizes[: own.start]), sum(load.sizes[: own.stop]))
    return Planned([batch], limit.cut(load.cost_of_units(), own) if own.start < own.stop else [], True)


def of_window(loads: Sequence[Load], limit: Limit, packs: bool, first_alone: bool) -> list[Planned]:
    """The micro-steps in their order. Batches for which other ranks wait come first.

    With `packs`, whole batches share passes. With `first_alone`, batch 0 runs by itself before all others.
    """
    planned = [of_batch(batch, load, limit) for batch, load in enumerate(loads)]
    first = planned[:first_alone]
    rest = sorted(planned[first_alone:], key=lambda each: loads[each.batches[0]].part.of == 1)
    if not packs:
        return first + rest
    whole = [each.batches[0] for each in rest if each.pieces is None]
    packed = passes.pack([loads[b].cost for b in whole], [loads[b].kind for b in whole], limit.best)
    cut = [each for each in rest if each.pieces is not None]
    return first + cut + [Planned([whole[at] for at in members]) for members in packed]
