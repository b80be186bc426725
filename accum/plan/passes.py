"""Turns the sizes of a window's batches into passes on ranks.

A batch is a row of items, which no pass splits: frames, atoms or sequences. A size is whatever memory and
time follow: atoms, edges or tokens.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Sizes = Sequence[float] | NDArray[np.number]
"""Of a batch's items."""

OVERHEAD = 64
"""What a pass is taken to cost beyond its size when ranks are balanced, in atoms."""
_FORWARD = 0.4  # the forward pass's share of the time, for which all ranks wait if any share a batch
_WORTH = 0.95  # sharing costs an exchange, so it must gain more than this leaves


class Part(NamedTuple):
    """Number `place` of the `of` parts into which ranks divide a batch."""

    batch: int
    place: int = 0
    of: int = 1
    regions: bool = False
    """Whether the parts are regions of its atoms, one for each of all the ranks."""

    def items(self, sizes: Sizes) -> slice:
        """Consecutive ones, of about the same size as the other parts'. Some, if there are enough for all."""
        count, ends = len(sizes), np.cumsum(sizes)
        if self.of == 1 or count <= self.of:
            return slice(self.place * count // self.of, (self.place + 1) * count // self.of)
        middles, edges = ends - np.divide(sizes, 2), [0]
        for place in range(1, self.place + 2):
            even = int(np.searchsorted(middles, ends[-1] * place / self.of)) if place < self.of else count
            edges.append(min(max(even, edges[-1] + 1), count - self.of + place))
        return slice(*edges[-2:])


def cut(sizes: Sizes, limit: float, items: slice = slice(None)) -> list[slice]:
    """The passes of `items`, end to end. Each is as large as `limit` allows, with one item at least."""
    (start, stop, _), before = items.indices(len(sizes)), np.concatenate([[0], np.cumsum(sizes)])
    passes = []
    while start < stop:
        end = min(max(int(np.searchsorted(before, before[start] + limit, "right")) - 1, start + 1), stop)
        passes.append(slice(start, end))
        start = end
    return passes


def pack(totals: Sequence[float], kinds: Sequence[Hashable], limit: float) -> list[list[int]]:
    """The batches of each pass. Only those of one kind share one, and one above `limit` stands alone.

    The passes of a kind are as few as first fit makes them, and the batches of a pass keep their order.
    """
    passes: list[list[int]] = []
    rooms: dict[Hashable, dict[int, float]] = {}
    least = min(totals, default=0)
    for batch in sorted(range(len(totals)), key=lambda batch: -totals[batch]):
        room = rooms.setdefault(kinds[batch], {})
        at = next((at for at, left in room.items() if totals[batch] <= left), len(passes))
        if at == len(passes):
            passes.append([])
        passes[at].append(batch)
        room[at] = room.get(at, limit) - totals[batch]
        if room[at] < least:
            del room[at]
    return sorted(map(sorted, passes))


def in_turn(count: int, ranks: int) -> list[list[Part]]:
    """Each rank's whole batches, whatever their sizes."""
    return [[Part(batch) for batch in range(rank, count, ranks)] for rank in range(ranks)]


def _assign_with(
    batches: Sequence[Sizes],
    totals: Sequence[float],
    ranks: int,
    sharers: Sequence[int],
    pinned: int,
    overhead: float,
) -> tuple[tuple[bool, float], list[list[Part]]]:
    """With batch b shared by sharers[b] ranks: whether a rank idles needlessly, the time, and the parts."""
    by_rank: list[list[Part]] = [[Part(rank)] if rank < pinned else [] for rank in range(ranks)]
    loads = [float(sum(totals[part.batch] + overhead for part in own)) for own in by_rank]
    free, wait = sorted(range(ranks), key=lambda rank: -loads[rank]), 0.0
    for batch in (b for b, count in enumerate(sharers) if count > 1):
        for part in (Part(batch, place, sharers[batch]) for place in range(sharers[batch])):
            work = float(np.sum(batches[batch][part.items(batches[batch])])) + OVERHEAD
            by_rank[rank := free.pop()].append(part)
            loads[rank] += (1 - _FORWARD) * work
            wait = max(wait, _FORWARD * work)
    heap = sorted((load, rank) for rank, load in enumerate(loads))
    whole = [batch for batch in range(pinned, len(batches)) if sharers[batch] == 1]
    for batch in sorted(whole, key=lambda b: -totals[b]):
        load, rank = heap[0]
        heapq.heapreplace(heap, (load + totals[batch] + overhead, rank))
        by_rank[rank].append(Part(batch))
    idles = sum(map(bool, by_rank)) < min(ranks, sum(map(len, batches)))
    return (idles, (wait + max(heap)[0]) / (_WORTH if wait else 1)), by_rank


def assign(
    batches: Sequence[Sizes], ranks: int, splits: bool = True, pins: bool = False, packs: bool = False
) -> list[list[Part]]:
    """Each rank's parts, balanced by size. A rank has at most one part of a batch that is shared.

    Without `splits` no batch is shared. With `pins`, rank r begins with the whole of batch r, so that its
    first is no choice by size. With `packs`, a batch costs no pass of its own.
    """
    if ranks == 1:
        return in_turn(len(batches), 1)
    totals, sharers = [float(np.sum(sizes)) for sizes in batches], [1] * len(batches)
    pinned, overhead = ranks * (pins and len(batches) >= ranks), 0 if packs else OVERHEAD
    best = _assign_with(batches, totals, ranks, sharers, pinned, overhead)
    ideal = (math.fsum(totals) + overhead * len(totals)) / ranks
    # The batch with the most work for each of its ranks gets one more, for as long as ranks are left.
    while splits and (best[0][0] or best[0][1] > ideal / _WORTH):
        taken = sum(count for count in sharers if count > 1)
        fits = [
            b
            for b in range(pinned, len(batches))
            if sharers[b] < len(batches[b]) and taken + 1 + (sharers[b] == 1) <= ranks
        ]
        if not fits:
            break
        sharers[max(fits, key=lambda b: totals[b] / sharers[b])] += 1
        best = min(
            best, _assign_with(batches, totals, ranks, sharers, pinned, overhead), key=lambda tried: tried[0]
        )
    return best[1]
