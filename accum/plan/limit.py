"""How large a pass may be: as the user says, or from what passes have been seen to cost."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from . import passes
from .memory import Room
from .passes import Sizes

# The rest is for the allocator's fragments. On the host a mistake is fatal, so it leaves more.
_USABLE_ON_HOST, _USABLE_ON_DEVICE = 0.6, 0.8
_USABLE_IF_MEASURED = 0.8  # by a pass that is like one whose peak has been seen
_COPIES = 6  # of the weights, still to come: two gradients, Adam's two moments, and two while it steps
_PEAK_OVER_SAVED = 1.5  # the least that is believed. A small pass may lie in memory that the process held.
# What it costs to start an operation, and to go through a weight, in elements of a pass's tensors on one
# thread. That fits four models on both frameworks.
_OPERATION, _WEIGHT = 5000, 0.25
_OVERHEADS = 16  # a pass of so many times its overhead is within 6% of the speed of any larger one
# If its tensors cannot be counted, a pass is large enough with both so many bytes a thread and such a size.
_AMPLE_BYTES, _AMPLE_SIZE = 256 << 20, 128
_BELOW_A_FAILURE = 0.98  # of a pass that has run out of memory, the size that is still tried


class Cost(NamedTuple):
    """What one pass took, forward and backward."""

    size: float
    peak: float
    """The most bytes that it held, above what was held before."""
    tensors: int = 0
    """How many tensors it saved for the backward pass, or 0 if they could not be seen."""
    elements: int = 0
    """The elements of the saved tensors that are not weights."""
    saved: int = 0
    """The bytes of the saved tensors that are not weights."""
    weights: int = 0
    """The elements of the saved tensors that are weights."""


class _Rate(NamedTuple):
    """What is known of one kind of pass."""

    bytes_each: float
    """For each unit of its size."""
    enough: float
    """The bytes of a pass beyond which a larger one is no quicker."""


class Limit:
    """`given` is a number, "auto", or None for no limit.

    Under "auto", sizes are in units of the costliest kind of pass that has been measured.
    """

    def __init__(self, given: float | str | None) -> None:
        self.auto, self.off = given == "auto", given is None
        self._most = math.inf if given is None or isinstance(given, str) else given
        self._rates: dict[Hashable, _Rate] = {}
        self._bytes_each = 1.0
        self._usable = self._enough = self._failed = math.inf  # the first two in bytes
        self._correction = 1.0  # what real passes took, over what the trials foretold
        self.room: Room | None = None
        """What "auto" found to be free."""

    @property
    def recovers(self) -> bool:
        """Whether a pass that is too large fails with an error, and does not get the process killed."""
        return bool(self.room and self.room.recovers)

    @property
    def estimate(self) -> float:
        """The largest pass that is expected to fit."""
        expected = max(self._usable / (self._bytes_each * self._correction), 1)
        return min(self._most, expected, _USABLE_ON_DEVICE * self._failed)

    @property
    def fits(self) -> float:
        """The largest batch or item that runs whole. Where a failure is harmless, any may try."""
        return min(self._most, _BELOW_A_FAILURE * self._failed) if self.recovers else self.estimate

    @property
    def best(self) -> float:
        """The size of a pass that accum makes up, by cutting or by packing. A larger one gains nothing."""
        return min(self.estimate, max(self._enough / self._bytes_each, 1))

    def cut(self, sizes: Sizes, items: slice = slice(None)) -> list[slice]:
        """The passes of a batch, or of some of its items. What fits stays whole."""
        if np.sum(sizes[items]) <= self.fits:
            return [slice(*items.indices(len(sizes))[:2])]
        return passes.cut(sizes, self.best, items)

    def learn(
        self, cost: Cost, room: Room, weight_bytes: int, on_host: bool, threads: int, kind: Hashable = None
    ) -> None:
        """Take in a trial's cost, in the place of what was known of passes of that `kind`.

        A pass costs at most in proportion to its size, so `cost` bounds that of every larger one.
        """
        each = max(cost.peak - weight_bytes, _PEAK_OVER_SAVED * cost.saved, 1) / cost.size
        enough = max(2.0 ** round(math.log2(_AMPLE_BYTES * threads / each)), _AMPLE_SIZE)
        if cost.elements:  # counted, and not timed, so that a run plans alike each time
            overhead = _OPERATION * threads * cost.tensors + _WEIGHT * cost.weights
            enough = max(_OVERHEADS * overhead * cost.size / cost.elements, 1)
        self.room, self._rates[kind], before = room, _Rate(each, enough * each), self._bytes_each
        self._usable = (room.bytes - _COPIES * weight_bytes) * (
            _USABLE_ON_HOST if on_host else _USABLE_ON_DEVICE
        )
        self._bytes_each = max(rate.bytes_each for rate in self._rates.values())
        self._enough = min(rate.enough for rate in self._rates.values())
        if len(self._rates) > 1:  # the unit may have changed
            self._most, self._failed = (
                size * before / self._bytes_each for size in (self._most, self._failed)
            )

    def correct(self, size: float, taken: float) -> None:
        """A real pass of that size has taken so many bytes, which may be more or less than foretold."""
        self._correction = taken / (size * self._bytes_each)

    def relative_cost(self, kind: Hashable) -> float:
        """The size, in this limit's units, of one unit of a pass of that kind."""
        return self._rates[kind].bytes_each / self._bytes_each

    def size_of(self, taken: Any) -> Any:
        """Of a pass that takes so many bytes. It is 0 unless that has been measured."""
        return taken / self._bytes_each * bool(self._rates)

    def spare(self, room: float, taken: float, weight_bytes: int) -> float:
        """The size that would have fitted beside a real pass, which took so many of `room` bytes."""
        return self.size_of((room - _COPIES * weight_bytes) * _USABLE_IF_MEASURED - taken)

    def ran_out(self, size: float) -> None:
        """A pass of that size has run out of memory."""
        if self.recovers and size > self.estimate:  # it was only tried
            self._failed = min(self._failed, size)
        else:
            self._most = min(self._most, size / 2)
