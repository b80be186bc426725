"""How large a pass may be: as the user says, or from what a small one costs."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from . import passes
from .memory import Room
from .passes import Sizes

# The rest is for the allocator's fragments. On the host a mistake is fatal, so it leaves more.
_USABLE_ON_HOST, _USABLE_ON_DEVICE = 0.6, 0.8
_COPIES = 6  # of the weights, still to come: two gradients, Adam's two moments, and two while it steps
_PEAK_OVER_SAVED = 1.5  # the least that is believed. A small pass may lie in memory that the process held.
# What it costs to start an operation, and to go through a weight, in elements of a pass's tensors on one
# thread. That fits four models on both frameworks.
_OPERATION, _WEIGHT = 5000, 0.25
_OVERHEADS = 16  # a pass of so many times its overhead is within 6% of the speed of any larger one
# If its tensors cannot be counted, a pass is large enough with both so many bytes a thread and such a size.
_AMPLE_BYTES, _AMPLE_SIZE = 256 << 20, 128


class Cost(NamedTuple):
    """Of one pass, forward and backward."""

    size: float
    peak: float
    """Bytes, above what was held before."""
    tensors: int = 0
    """How many it saved for the backward pass, or 0 if they could not be seen."""
    elements: int = 0
    """Theirs, but for the weights'."""
    saved: int = 0
    """Their bytes, likewise."""
    weights: int = 0
    """The elements of the weights among them."""


class Limit:
    """`given` is a number, "auto", or None for no limit."""

    def __init__(self, given: float | str | None) -> None:
        self.auto, self.off = given == "auto", given is None
        self._most = math.inf if given is None or isinstance(given, str) else given
        self._measured = self._enough = math.inf
        self._learnt: dict[Hashable, tuple[float, float, float]] = {}
        self._each = math.inf  # bytes for each unit of size
        self.room: Room | None = None
        """What "auto" found to be free."""

    @property
    def fits(self) -> float:
        """The largest pass that may run."""
        return min(self._most, self._measured)

    @property
    def best(self) -> float:
        """The size of a pass that accum makes up, by cutting or by packing. A larger one gains nothing."""
        return min(self.fits, self._enough)

    def cut(self, sizes: Sizes, items: slice = slice(None)) -> list[slice]:
        """The passes of a batch, or of some of its items. What fits stays whole."""
        if np.sum(sizes[items]) <= self.fits:
            return [slice(*items.indices(len(sizes))[:2])]
        return passes.cut(sizes, self.best, items)

    def learn(
        self, cost: Cost, room: Room, weight_bytes: int, on_host: bool, threads: int, kind: Hashable = None
    ) -> None:
        """A pass costs at most in proportion to its size, so `cost` bounds that of every larger one.

        It replaces what was known of passes of that `kind`. The limit is the least of any kind's.
        """
        usable = (room.bytes - _COPIES * weight_bytes) * (_USABLE_ON_HOST if on_host else _USABLE_ON_DEVICE)
        each = max(cost.peak - weight_bytes, _PEAK_OVER_SAVED * cost.saved, 1) / cost.size
        enough = max(2.0 ** round(math.log2(_AMPLE_BYTES * threads / each)), _AMPLE_SIZE)
        if cost.elements:  # counted, and not timed, so that a run plans alike each time
            overhead = _OPERATION * threads * cost.tensors + _WEIGHT * cost.weights
            enough = max(_OVERHEADS * overhead * cost.size / cost.elements, 1)
        self.room, self._learnt[kind] = room, (max(usable / each, 1), enough, each)
        self._measured, self._enough, self._each = map(min, zip(*self._learnt.values(), strict=True))

    def size_of(self, taken: float) -> float:
        """Of a pass that takes so many bytes. It is 0 unless that has been measured."""
        return taken / self._each

    def halve(self, size: float) -> None:
        """A pass of that size has run out of memory."""
        self._most = min(self._most, size / 2)
