"""Computes where each window lies on DeePMD-kit's schedule.

A position counts what `numb_steps` counts: micro-batches or updates. A window's index counts the windows
before it, skipped ones too, so the whole run is known at start-up.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from ..input.settings import Settings


class Span(NamedTuple):
    """One window: the positions that it covers, and the batches that this rank runs in it."""

    start: int
    stop: int
    batches: int

    def crosses(self, every: int) -> bool:
        return every > 0 and self.stop // every > self.start // every


@dataclass(frozen=True)
class Schedule:
    """The windows of a run that ends at the position `end`, as one rank sees them."""

    settings: Settings
    end: int
    rank: int
    ranks: int

    def acc_freq(self, index: int) -> int:
        """Return the number of batches on this rank in a full window."""
        if (total := self.settings.global_acc_freq) is not None:
            return total // self.ranks + (self.rank < total % self.ranks)
        reached = [n for start, n in self.settings.ramp.items() if start <= index]
        return reached[-1] if reached else self.settings.acc_freq

    def global_batches(self, index: int) -> int:
        return self.settings.global_acc_freq or self.acc_freq(index) * self.ranks

    def span(self, position: int, index: int) -> Span:
        batches = self.acc_freq(index)
        if self.settings.step_unit == "update":
            return Span(position, position + 1, batches)
        batches = max(1, min(batches, self.end - position))
        return Span(position, position + batches, batches)

    def total(self, span: Span) -> int:
        """Return the number of a window's batches over all ranks."""
        return self.settings.global_acc_freq or span.batches * self.ranks

    def numbers(self, position: int, index: int, first: int) -> Iterator[range]:
        """Yield the numbers of the batches of each window from here to the end, over all ranks."""
        while position < self.end:
            span = self.span(position, index)
            yield range(first, first + self.total(span))
            position, index, first = span.stop, index + 1, first + self.total(span)

    def batches_before(self, position: int) -> int:
        """Count the batches of all ranks before `position`, had the run always had these settings."""
        if self.settings.step_unit != "update":
            return position * self.ranks
        edges = sorted({0, position, *(start for start in self.settings.ramp if start < position)})
        return sum((stop - start) * self.global_batches(start) for start, stop in pairwise(edges))

    def windows(self, position: int, index: int, until: int) -> tuple[int, int]:
        """Return how many windows lead from `position` to `until`, and where the last of them starts."""
        first, last_start = index, position
        while position < until:
            stride = 1 if self.settings.step_unit == "update" else self.acc_freq(index)
            count = -((position - until) // stride)
            count = min([count] + [start - index for start in self.settings.ramp if start > index])
            last_start = position + (count - 1) * stride
            position, index = last_start + stride, index + count
        return index - first, last_start
