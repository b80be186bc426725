"""Which gradients are handled together. Pure Python, no tensors."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

# All in elements. A tensor of ALONE or more is reduced where it lies; smaller ones are packed.
ALONE = 1 << 20
BUCKET = 1 << 22
# Tensors are joined for the norm in pieces that stay in the processor's cache.
NORM_PIECE = 1 << 16


class Spec(NamedTuple):
    """What the core knows of a parameter."""

    shape: tuple[int, ...]
    dtype: str
    device: str

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def half(self) -> bool:
        return self.dtype in ("float16", "bfloat16")

    @property
    def sum_dtype(self) -> str:
        """The dtype in which its gradients are summed and reduced."""
        return "float32" if self.half else self.dtype


class Bucket(NamedTuple):
    """Gradients of one dtype and device that go through a collective as one tensor."""

    indices: tuple[int, ...]
    packed: bool
    dtype: str
    device: str


def _fill(items: Iterable[tuple[int, Hashable, int]], limit: int) -> list[tuple[int, ...]]:
    """Group (index, key, size) by key, in order, starting a new group where one would pass `limit`."""
    groups: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index, key, size in items:
        group, total = filling.get(key, ([], 0))
        if not group or total + size > limit:
            group, total = [], 0
            groups.append(group)
        group.append(index)
        filling[key] = group, total + size
    return [tuple(group) for group in groups]


def plan_buckets(specs: Sequence[Spec], copied: bool = False) -> list[Bucket]:
    """Buckets for the reduction. The first is always packed, so that the ranks' reports can ride in it.

    Buckets that the collective copies are smaller, since several copies of one exist at a time.
    """
    limit = BUCKET // 4 if copied else BUCKET
    small = ((i, (s.sum_dtype, s.device), s.numel) for i, s in enumerate(specs) if s.numel < ALONE)
    packed = [Bucket(g, True, specs[g[0]].sum_dtype, specs[g[0]].device) for g in _fill(small, limit)]
    alone = [Bucket((i,), False, s.sum_dtype, s.device) for i, s in enumerate(specs) if s.numel >= ALONE]
    return (packed or [Bucket((), True, specs[0].sum_dtype, specs[0].device)]) + alone


def plan_calls(buckets: Sequence[Bucket], specs: Sequence[Spec]) -> list[list[Bucket]]:
    """Which buckets share a call of a collective that copies them: each call costs time, each copy memory."""
    items = ((n, (b.dtype, b.device), sum(specs[i].numel for i in b.indices)) for n, b in enumerate(buckets))
    return [[buckets[n] for n in call] for call in _fill(items, BUCKET // 2)]


def plan_norm(specs: Sequence[Spec], stacked: bool = False) -> list[tuple[int, ...]]:
    """Groups of small tensors that are measured as one. If `stacked`, they join along axis 0 as they are."""
    kinds = [
        (s.sum_dtype, s.device, stacked and (s.shape[1:] if s.shape else str(i))) for i, s in enumerate(specs)
    ]
    return _fill(((i, kinds[i], s.numel) for i, s in enumerate(specs) if s.numel), NORM_PIECE)
