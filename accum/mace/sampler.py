"""The frames of each update, in MACE's own order, and those of them that this rank reads."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader

from ..plan import passes, regions
from ..runs.ranks import Ranks

_KEPT = ("collate_fn", "num_workers", "pin_memory", "multiprocessing_context", "generator")


class RankBatch(NamedTuple):
    """What this rank runs of one update."""

    collated: Any
    """MACE's batch, or None if the update has fewer frames than there are ranks and this one has none."""
    weight: float
    """It is the same on every rank that has frames, since each one's loss already counts it by its frames."""
    regions: bool = False
    """Whether every rank has all the update's frames, and runs a region of their atoms."""


def _edges_in_memory(dataset: Any) -> Any:
    """1 more than each frame's edges, or 0 for a frame on disk, whose neighbours are found as it is read."""
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([_edges_in_memory(part) for part in dataset.datasets])
    if isinstance(dataset, list):
        return np.array([frame.num_edges + 1 for frame in dataset], np.int64)
    return np.zeros(len(dataset), np.int64)


def own_frames(edges: Sequence[float], ranks: Ranks) -> list[int]:
    """Which of the frames with so many edges this rank runs, so that all have about as many."""
    parts = passes.assign([[each] for each in edges], ranks.size, splits=False, packs=True)
    return sorted(part.batch for part in parts[ranks.rank])


class WindowSampler:
    """Joins every `acc_freq` batches of `loader` into one. An epoch's last holds those that are left.

    If `is_global`, every rank's loader has the same batches, and their frames are divided among the ranks.
    """

    def __init__(self, loader: Any, acc_freq: int, ranks: Ranks, is_global: bool) -> None:
        self._loader, self._acc_freq, self._ranks = loader, acc_freq, ranks
        self.divides = is_global and ranks.size > 1
        self._edges = _edges_in_memory(loader.dataset) if self.divides else np.ones(0, np.int64)
        self._learned = np.zeros_like(self._edges)  # by this rank alone, so nothing may be divided by it yet
        self.has_regions = False
        """Set it if the model lets ranks share a frame."""
        self.updates = math.ceil(len(loader) / acc_freq)
        """In an epoch."""
        self.frames = loader.batch_size * acc_freq * (1 if self.divides else ranks.size)
        """Of a full update, over all ranks."""

    def windows(self, loader: Any = None) -> Iterator[list[int]]:
        """The frames of each update of an epoch, by their places in the data set."""
        for batches in BatchSampler((loader or self._loader).batch_sampler, self._acc_freq, drop_last=False):
            yield [frame for batch in batches for frame in batch]

    def epoch(self, done: int = 0, loader: Any = None) -> Iterator[RankBatch]:
        """This rank's batch for each update after the first `done`, which are not read.

        MACE may have put another `loader` in the place of the first.
        """
        loader, known = loader or self._loader, self._edges[self._edges > 0]
        usual, learns = float(known.mean()) if len(known) else 1.0, len(known) < len(self._edges)
        drawn = deque[tuple[list[int], float, bool]]()

        def to_read() -> Iterator[list[int]]:
            for frames in itertools.islice(self.windows(loader), done, None):
                own, sharers, shared = frames, 1, False
                if self.divides:
                    edges, ranks = [each or usual for each in self._edges[frames].tolist()], self._ranks
                    sizes = np.divide(edges, regions.EDGES_AN_ATOM)
                    shared = self.has_regions and regions.is_worth_sharing(
                        sizes.max(), sizes.sum(), ranks.size
                    )
                    if not shared:
                        own, sharers = (
                            [frames[at] for at in own_frames(edges, ranks)],
                            min(len(frames), ranks.size),
                        )
                drawn.append((own, len(frames) / sharers, shared))
                yield own or frames[:1]  # a loader cannot collate no frames

        options = {name: getattr(loader, name) for name in _KEPT}
        for collated in DataLoader(loader.dataset, batch_sampler=to_read(), **options):
            own, weight, shared = drawn.popleft()
            if own and learns:
                self._learned[own] = np.diff(collated.__slices__["edge_index"]) + 1
            yield RankBatch(collated if own else None, weight, shared)
        if learns:
            self._edges = np.max([self._edges, *self._ranks.gather(self._learned)], axis=0)
