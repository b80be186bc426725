"""How much of a frame that is cut keeps its inner tensors, so that it need not be computed again.

The first share comes from the limit, which leaves wide margins. A training pass then shows how much memory
was left over, and the next frame of that size gets it. What a larger share costs is taken from an upper
bound, so the share approaches what fits from below.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from .executor import Executor

_BETWEEN_LAYERS = 0.1  # about the share of a frame's memory that stays when all its layers are recomputed
_ALIKE = 1.04  # frames whose atoms, edges and angles are within this factor take the same memory
_LEAST_STEP = 0.02  # a share that would change by less has settled
_SHRUNK = 0.95  # with less than this of the room in which it was found, a share is found anew
_MOST = 0.9


@dataclass
class _Known:
    """What has been found for the frames of one kind and size."""

    share: float
    room: float = 0.0
    """The bytes that were free when the last measured pass began."""
    is_settled: bool = False


class Keeping:
    """The shares for one model under "auto". `whole` is always the size of the frame's pass uncut."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._limit = executor, executor.limit
        self._known: dict[Hashable, _Known] = {}

    def expected_share(self, whole: float) -> float:
        """What the limit alone leaves room for, beside one piece."""
        return min(max((self._limit.estimate - self._limit.best) / whole - _BETWEEN_LAYERS, 0), _MOST)

    def measured_share(
        self, whole: float, kind: Hashable, rows: Iterable[float], kept: Callable[[], float]
    ) -> float:
        """The share for a training pass that the executor is starting.

        `rows` are the frame's atoms, edges and angles. After the pass, `kept()` is the share that it kept.
        """
        executor, first = self._executor, self.expected_share(whole)
        if executor.has_misjudged:
            return first
        key = (kind, *(int(math.log(1 + count, _ALIKE)) for count in rows))
        room = executor.free_bytes(roughly=key in self._known and self._known[key].is_settled)
        if key not in self._known or room < _SHRUNK * self._known[key].room:
            self._known[key] = _Known(first)
        known = self._known[key]

        def learn(spare: float) -> None:
            share = min(max(kept() + spare / whole, 0), _MOST)
            self._known[key] = _Known(share, room, abs(share - known.share) < _LEAST_STEP)

        if not known.is_settled:
            executor.measure_spare(room, learn)
        executor.is_above_estimate = known.share > first
        return known.share
