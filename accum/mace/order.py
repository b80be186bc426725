"""The frames of each update, in MACE's own order, and those of them that this rank reads."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader

from ..plan import passes
from .pieces import frames_of
from .team import Team

_KEPT = ("collate_fn", "num_workers", "pin_memory", "multiprocessing_context", "generator")


def _edges_in_memory(dataset: Any) -> Any:
    """0 for a frame on disk, whose neighbours are found only as it is read."""
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([_edges_in_memory(part) for part in dataset.datasets])
    if isinstance(dataset, list):
        return np.array([frame.num_edges + 1 for frame in dataset], np.int64)
    return np.zeros(len(dataset), np.int64)


class Order:
    """Of `loader`, with every `acc_freq` batches as one. The last holds those that are left."""

    def __init__(self, loader: Any, acc_freq: int, team: Team) -> None:
        self._loader, self._acc_freq, self._team = loader, acc_freq, team
        self._edges = _edges_in_memory(loader.dataset) if team.deals else np.ones(0, np.int64)
        self._learned = np.zeros_like(self._edges)  # by this rank alone, so no deal may go by it yet
        self.updates = math.ceil(len(loader) / acc_freq)
        self.frames = loader.batch_size * acc_freq * (1 if team.deals else team.size)
        """Of a full update, over all ranks."""
        self.idle = False
        """Whether the batch that was given last is a stand-in, since this rank was dealt no frame."""

    def epoch(self, done: int = 0, loader: Any = None, whole: bool = False) -> Iterator[Any]:
        """This rank's batch for each update after the first `done`, which are not read.

        MACE may have put another `loader` in the place of the first. With `whole`, nothing is dealt out.
        """
        loader, hands = self._loader if loader is None else loader, deque[list[int]]()
        deals, known = self._team.deals and not whole, self._edges[self._edges > 0]
        usual = float(known.mean()) if len(known) else 1.0

        def own_frames() -> Iterator[list[int]]:
            windows = BatchSampler(loader.batch_sampler, self._acc_freq, drop_last=False)
            for batches in itertools.islice(windows, done, None):
                frames = [frame for batch in batches for frame in batch]
                hands.append(self._deal(frames, usual) if deals else frames)
                yield hands[-1] or frames[:1]

        options = {name: getattr(loader, name) for name in _KEPT}
        for batch in DataLoader(loader.dataset, batch_sampler=own_frames(), **options):
            self.idle = not (hand := hands.popleft())
            if deals and hand and len(known) < len(self._edges):
                self._learned[hand] = np.diff(batch.__slices__["edge_index"]) + 1
            yield batch
        if deals and len(known) < len(self._edges):
            self._edges = self._team.total(np.maximum(self._edges, self._learned), "MAX").cpu().numpy()

    def _hand(self, edges: list[float]) -> list[int]:
        hands = passes.deal([[each] for each in edges], self._team.size, splits=False, packs=True)
        return sorted(part.batch for part in hands[self._team.rank])

    def _deal(self, frames: list[int], usual: float) -> list[int]:
        return [frames[at] for at in self._hand([edges or usual for edges in self._edges[frames].tolist()])]

    def own_part(self, whole: Any) -> Any:
        """What this rank would be dealt of a batch that has been read."""
        if not self._team.deals:
            return whole
        hand = self._hand((np.diff(whole.__slices__["edge_index"]) + 1).tolist())
        self.idle = not hand
        return frames_of(whole, hand or [0])
