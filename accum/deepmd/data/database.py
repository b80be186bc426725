"""An LMDB database, as a source of batches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from .batch import Frame
from .sampler import FramePool, Numbers, Source

Stretch = tuple[int, int, int]
"""A run of like batches: the atoms of its largest frame, its number of frames, and its batch size."""


def _mixed(runs: Sequence[Stretch]) -> list[Stretch]:
    """Return the stretches for `mix:N`, given one for each size of frame in rising order.

    The frames that one size leaves over share a batch with the next size, if such a batch has room for them.
    """
    stretches, left, largest = [], 0, 0
    for atoms, frames, size in runs:
        if left >= size:
            stretches.append((largest, left, left))
            left = 0
        whole, left = divmod(left + frames, size)
        stretches.append((largest := atoms, whole * size, size))
    return [stretch for stretch in (*stretches, (largest, left, left)) if stretch[1]]


class Database(Source):
    """An LMDB database, read through DeePMD-kit's `LmdbDataReader`.

    Each block of `auto_prob` is one pool of frames, and the frames of no block are another.
    """

    def __init__(self, reader: Any, section: Mapping[str, Any]) -> None:
        from deepmd.dpmodel.utils import lmdb_data

        self._reader, self.names = reader, [PurePath(reader.lmdb_path).name]
        systems, style, blocks = reader.frame_system_ids, section.get("auto_prob"), []
        self._block_of: Numbers | None = None
        self._totals: dict[tuple[int | None, int], tuple[int, int]] = {}
        """The frames and the batches of one pass, by block (None for all) and by size of frame."""
        if style and systems is not None:
            blocks = lmdb_data.compute_block_targets(style, reader.nsystems, reader.system_nframes)
        if not blocks:
            self.pools, repeats = [self._frame_pool(-1)], [1.0]
        else:
            self._block_of = lmdb_data.system_block_lookup(blocks).astype(np.int32).take(systems, mode="clip")
            self.pools = [self._frame_pool(block) for block in range(-1, len(blocks))]
            targets = [self.pools[0].frames, *(frames for _, frames in blocks)]
            repeats = [n / max(pool.frames, 1) for n, pool in zip(targets, self.pools, strict=True)]
        self.shares = [pool.batches * repeat for pool, repeat in zip(self.pools, repeats, strict=True)]
        self.epoch = math.ceil(sum(self.shares))

    def _frame_pool(self, block: int) -> FramePool:
        """Build a block's pool. A batch's frames have the same labels and, but for `mix:N`, size."""
        reader, runs = self._reader, []
        members = None if self._block_of is None else self._block_of == block
        kinds: dict[int, list[tuple[int, Numbers]]] = {}
        for atoms, frames in sorted(reader.nloc_groups.items()):
            for group in reader.availability_groups(frames):
                if len(run := group if members is None else group[members[group]].astype(np.uint32)):
                    kinds.setdefault(self._kind(run, kinds), []).append((atoms, run))
        stretches: list[Stretch] = []
        for kind in kinds.values():
            runs += [run for _, run in kind]
            sized = [(atoms, len(run), reader.get_batch_size_for_nloc(atoms)) for atoms, run in kind]
            stretches += _mixed(sized) if reader.mixed_nloc else sized
        for atoms, count, size in stretches:
            for key in ((block, atoms), (None, atoms)):
                so_far, batches = self._totals.get(key, (0, 0))
                self._totals[key] = so_far + count, batches + math.ceil(count / size)
        return FramePool(runs, [(count, size) for _, count, size in stretches])

    def _kind(self, run: Numbers, kinds: Mapping[int, object]) -> int:
        """Return the frame in `kinds` that has the labels of those in `run`, or else the first of `run`."""
        groups = self._reader.availability_groups
        return next((kind for kind in kinds if len(groups(np.array([kind, run[0]]))) == 1), int(run[0]))

    def describe(self, pool: int, numbers: list[int]) -> list[Frame]:
        path, atoms = self._reader.lmdb_path, self._reader.frame_nlocs
        return [Frame(0, path, number, int(atoms[number])) for number in numbers]

    def mean_frames(self, frame: Frame | None, atoms: int, stock_ranks: int = 0) -> float | None:
        """The frames of one size in one block count as a system here."""
        block = None if frame is None or self._block_of is None else int(self._block_of[frame.number])
        totals = self._totals.get((block, atoms))
        return totals[0] / totals[1] if totals else None

    def read(self, frames: Sequence[Frame]) -> dict[str, Any]:
        return self._reader.decode_batch([frame.number for frame in frames])
