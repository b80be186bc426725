"""Turns a window's batches into passes on ranks. Pure Python, no tensors."""

from __future__ import annotations

import heapq
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

PASS = 64
"""What a pass costs beyond its atoms, in atoms, for a model that has not been sized up."""
_FORWARD = 0.4  # the forward pass's share of the time, for which all ranks wait if any share a batch
_WORTH = 0.95  # sharing costs an exchange, so it must gain more than this leaves


class Size(NamedTuple):
    frames: int
    width: int
    """Atoms a frame."""
    kind: Hashable = None
    """Only batches of one kind share a pass."""
    overhead: float = PASS
    """What a pass of that kind costs beyond its atoms."""


class Part(NamedTuple):
    """Number `place` of the `of` equal parts of a batch."""

    batch: int
    place: int = 0
    of: int = 1


def frames_of(place: int, of: int, frames: int) -> range:
    return range(place * frames // of, (place + 1) * frames // of)


def in_turn(count: int, ranks: int) -> list[list[Part]]:
    return [[Part(batch) for batch in range(rank, count, ranks)] for rank in range(ranks)]


def _deal(
    sizes: Sequence[Size], ranks: int, seats: Sequence[int], pinned: int, overhead: int
) -> tuple[tuple[bool, float], list[list[Part]]]:
    """With batch b shared by seats[b] ranks: whether a rank idles needlessly, the time, and the parts."""
    hands: list[list[Part]] = [[Part(rank)] if rank < pinned else [] for rank in range(ranks)]
    loads = [
        float(sum(sizes[p.batch].frames * sizes[p.batch].width + overhead for p in hand)) for hand in hands
    ]
    free, wait = sorted(range(ranks), key=lambda rank: -loads[rank]), 0.0
    for batch in (b for b, count in enumerate(seats) if count > 1):
        for place in range(seats[batch]):
            work = len(frames_of(place, seats[batch], sizes[batch].frames)) * sizes[batch].width + PASS
            hands[rank := free.pop()].append(Part(batch, place, seats[batch]))
            loads[rank] += (1 - _FORWARD) * work
            wait = max(wait, _FORWARD * work)
    heap = sorted((load, rank) for rank, load in enumerate(loads))
    whole = [batch for batch in range(pinned, len(sizes)) if seats[batch] == 1]
    for batch in sorted(whole, key=lambda b: -sizes[b].frames * sizes[b].width):
        load, rank = heap[0]
        heapq.heapreplace(heap, (load + sizes[batch].frames * sizes[batch].width + overhead, rank))
        hands[rank].append(Part(batch))
    idles = sum(map(bool, hands)) < min(ranks, sum(size.frames for size in sizes))
    return (idles, (wait + max(heap)[0]) / (_WORTH if wait else 1)), hands


def deal(
    sizes: Sequence[Size], ranks: int, splits: bool = True, pins: bool = False, packs: bool = False
) -> list[list[Part]]:
    """Each rank's parts, balanced by atoms. A rank has at most one part of a batch that is shared.

    With `pins`, rank r begins with the whole of batch r, so that its first is no choice by size.
    """
    if ranks == 1:
        return in_turn(len(sizes), 1)
    pinned, overhead, seats = ranks * (pins and len(sizes) >= ranks), 0 if packs else PASS, [1] * len(sizes)
    best = _deal(sizes, ranks, seats, pinned, overhead)
    ideal = sum(size.frames * size.width + overhead for size in sizes) / ranks
    # The batch with the most atoms a seat gets one more seat, for as long as there are ranks to fill them.
    while splits and (best[0][0] or best[0][1] > ideal / _WORTH):
        taken = sum(count for count in seats if count > 1)
        fits = [
            b
            for b in range(pinned, len(sizes))
            if seats[b] < sizes[b].frames and taken + 1 + (seats[b] == 1) <= ranks
        ]
        if not fits:
            break
        seats[max(fits, key=lambda b: sizes[b].frames * sizes[b].width / seats[b])] += 1
        best = min(best, _deal(sizes, ranks, seats, pinned, overhead), key=lambda plan: plan[0])
    return best[1]


def cut(frames: range, width: int, max_atoms: int | None) -> list[slice]:
    """Pieces of whole frames, one at least, that are as large as `max_atoms` allows."""
    size = len(frames) if max_atoms is None else max(1, max_atoms // width)
    return [slice(start, min(start + size, frames.stop)) for start in frames[::size]]


def _bands(sizes: Sequence[Size], batches: list[int], limit: float) -> Iterator[list[int]]:
    """Groups that are padded to one width, such that passes and padding cost least together."""
    by_width: dict[int, list[int]] = {}
    for batch in sorted(batches, key=lambda b: -sizes[b].width):
        by_width.setdefault(sizes[batch].width, []).append(batch)
    widths, frames = list(by_width), [sum(sizes[b].frames for b in group) for group in by_width.values()]
    overhead = sizes[batches[0]].overhead
    best = [(0.0, 0)]  # for the first so many widths: the cost, and the last band's start
    for stop in range(1, len(widths) + 1):
        options, count = [], 0
        for start in reversed(range(stop)):
            count += frames[start]
            atoms = count * widths[start]
            options.append((best[start][0] + atoms + overhead * max(1, math.ceil(atoms / limit)), start))
        best.append(min(options))
    stop = len(widths)
    while stop:
        yield [batch for width in widths[best[stop][1] : stop] for batch in by_width[width]]
        stop = best[stop][1]


def pack(sizes: Sequence[Size], max_atoms: int | None) -> list[list[int]]:
    """The batches of each pass, widest first. One that is too large for a pass stands alone, to be cut."""
    limit, passes = max_atoms or math.inf, []
    kinds: dict[Hashable, list[int]] = {}
    for batch, size in enumerate(sizes):
        if size.frames * size.width > limit:
            passes.append([batch])
        else:
            kinds.setdefault(size.kind, []).append(batch)
    for band in (band for batches in kinds.values() for band in _bands(sizes, batches, limit)):
        room = 0.0  # in frames
        for batch in band:
            if sizes[batch].frames > room:
                passes.append([])
                room = max_atoms // sizes[batch].width if max_atoms else math.inf
            passes[-1].append(batch)
            room -= sizes[batch].frames
    return passes
