"""Counts the neighbours in the training data in linear time, on all of a job's ranks and cores."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...plan.memory import cores
from ...runs.ranks import Ranks
from .. import patches
from ..data import neighbours
from ..data.batch import is_tensor
from ..trainers import Package

Counted = tuple[NDArray[Any], NDArray[Any]]
"""With a row for each frame: its least squared distance, and its most neighbours of each type."""

_FEW_PAIRS = 1 << 12  # in a frame, up to which DeePMD-kit's batched search is the quicker
_MOST_PAIRS = 1 << 19  # that one call of that search goes through
_ATOMS_AT_ONCE = 1 << 16  # in the frames that the threads search at one time
_FRAMES_A_TASK = 16


def _of_frame(counter: Any, coord: Any, types: Any, box: Any) -> tuple[float, Any] | None:
    """Return a frame's least squared distance and most neighbours, or None if it cannot be searched."""
    coord, box = np.float64(1) * coord, None if box is None else np.float64(1) * box
    if not neighbours.is_sound(coord, box) or (box is None and len(coord) < 2):
        return None
    for doublings in itertools.count():  # the least distance may be beyond the cutoff
        i, j, shift, distance = neighbours.pairs(coord, box, counter.rcut * 2**doublings)
        if box is not None:  # stock does not move atoms into the cell, and misses images of those far outside
            near = (abs(shift) <= neighbours.images_needed(box, counter.rcut)).all(1)
            i, j, distance = i[near], j[near], distance[near]
        if len(distance):
            break
    i, j = (i[:0], j[:0]) if doublings else (i, j)
    mixed = counter.mixed_types if hasattr(counter, "mixed_types") else counter.mixed_type
    kinds, seen = (1, np.minimum(types[j], 0)) if mixed else (counter.ntypes, types[j])
    counts = np.bincount((i * kinds + seen)[seen >= 0], minlength=len(types) * kinds)
    return distance.min() ** 2, counts.reshape(-1, kinds).max(0)


def _count(stock: Callable[..., Any], counter: Any, coord: Any, atype: Any, cell: Any) -> Counted:
    """Stand in for DeePMD-kit's count in some frames. `counter` has the cutoff and the types."""
    (frames, atoms), found = atype.shape, []

    def by_stock(at: slice) -> Counted:
        least, most = stock(counter, coord[at], atype[at], None if cell is None else cell[at])
        return least.reshape(len(most), -1).min(1, keepdims=True), most

    def by_search(at: slice) -> list[tuple[float, Any] | None]:
        some = {"coord": coord[at], "atype": atype[at], "box": None if cell is None else cell[at]}
        return [_of_frame(counter, *frame) for frame in neighbours.frames_of(some)]

    def slices(size: int) -> list[slice]:
        return [slice(start, start + size) for start in range(0, frames, size)]

    if (pairs := atoms**2 * 27 ** (cell is not None)) <= _FEW_PAIRS:
        found = [by_stock(at) for at in slices(_MOST_PAIRS // pairs)]
    else:
        with ThreadPoolExecutor(max(min(cores(), _ATOMS_AT_ONCE // atoms), 1)) as threads:
            searched = [own for some in threads.map(by_search, slices(_FRAMES_A_TASK)) for own in some]
        for at, own in enumerate(searched):
            found.append((np.array([[own[0]]]), own[1][None]) if own else by_stock(slice(at, at + 1)))
    least, most = zip(*found, strict=True)
    return np.concatenate(least), np.concatenate(most)


class _Shared:
    """Gives the frames to the ranks in turn. `join()` connects the ranks."""

    def __init__(self, package: Package, join: Callable[[], Ranks]) -> None:
        self._package, self._join = package, join
        self._rank, self._ranks = 0, 1
        self._seen = self._taken = 0  # frames

    def execute(self, stock: Callable[..., Any], counter: Any, *given: Any) -> Counted:
        """Count in this rank's frames. The rows of the others' hold values that change no result."""
        coord, atype, cell = (self._package.framework.numpy(v) if is_tensor(v) else v for v in given)
        own = slice((self._rank - self._seen) % self._ranks, None, self._ranks)
        least = np.full((len(atype), 1), np.inf)
        most = np.zeros((len(atype), 1 if counter.mixed_type else counter.ntypes), int)
        if len(atype[own]):
            some = (None if v is None else np.ascontiguousarray(v[own]) for v in (coord, atype, cell))
            least[own], most[own] = _count(stock, counter, *some)
        self._seen, self._taken = self._seen + len(atype), self._taken + len(atype[own])
        return least, most

    def iterator(self, stock: Callable[..., Iterator[Any]], counter: Any, data: Any) -> Iterator[Any]:
        """Yield the most neighbours, the least squared distance and the name of each set, over all ranks."""
        ranks = self._join()
        self._rank, self._ranks = ranks.rank, ranks.size
        own = []
        sets: dict[str, tuple[Any, float]] = {}
        for most, least, name in stock(counter, data):
            if self._taken:
                own.append((most, least, str(name)))
            self._taken = 0
        for most, least, name in (each for rank in ranks.gather(own) for each in rank):
            before = sets.get(name, (most, least))
            sets[name] = np.maximum(most, before[0]), min(least, before[1])
        return ((most, least, name) for name, (most, least) in sets.items())


def _count_arrays(stock: Callable[..., Any], counter: Any, coord: Any, atype: Any, cell: Any) -> Any:
    """The count that all backends share is also called with tensors, by a backend's own."""
    if not isinstance(atype, np.ndarray):
        return stock(counter, coord, atype, cell)
    return _count(stock, counter, coord, atype, cell)


@contextmanager
def in_linear_time(package: Package, join: Callable[[], Ranks] | None = None) -> Iterator[None]:
    """The context in which DeePMD-kit counts neighbours with accum's search, on the ranks of `join()`."""
    shared = _Shared(package, join or (lambda: Ranks(package.framework)))
    with (
        patches.COUNT_NEIGHBOURS[package.name].wrap(shared.execute),
        patches.COUNT_IN_SETS[package.name].wrap(shared.iterator),
        patches.SHARED_COUNT_NEIGHBOURS.wrap(_count_arrays),
    ):
        yield
