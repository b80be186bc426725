"""An LMDB database, as a source of batches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from .batch import Frame
from .order import Deck, Numbers, Source


def _filled(runs: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The stretches for `mix:N`, from the `(frames, batch size)` of each size of frame in rising order.

    What a size leaves over shares a batch with the next, if a batch of the next size has room for it.
    """
    stretches, left = [], 0
    for frames, size in runs:
        if left >= size:
            stretches.append((left, left))
            left = 0
        whole, left = divmod(left + frames, size)
        stretches.append((whole * size, size))
    return [stretch for stretch in (*stretches, (left, left)) if stretch[0]]


class Database(Source):
    """`reader` is stock's `LmdbDataReader`. Each block of `auto_prob` is a deck, and so is all the rest."""

    def __init__(self, reader: Any, section: Mapping[str, Any]) -> None:
        from deepmd.dpmodel.utils import lmdb_data

        self._reader, self.names = reader, [PurePath(reader.lmdb_path).name]
        systems, style, blocks = reader.frame_system_ids, section.get("auto_prob"), []
        if style and systems is not None:
            blocks = lmdb_data.compute_block_targets(style, reader.nsystems, reader.system_nframes)
        if not blocks:
            self.decks, repeats = [self._deck(None)], [1.0]
        else:
            block_of = lmdb_data.system_block_lookup(blocks).astype(np.int32).take(systems, mode="clip")
            self.decks = [self._deck(block_of == block) for block in range(-1, len(blocks))]
            targets = [self.decks[0].frames, *(frames for _, frames in blocks)]
            repeats = [n / max(deck.frames, 1) for n, deck in zip(targets, self.decks, strict=True)]
        self.shares = [deck.batches * repeat for deck, repeat in zip(self.decks, repeats, strict=True)]
        self.epoch = math.ceil(sum(self.shares))

    def _deck(self, members: Any) -> Deck:
        """Frames share a batch only if they have the same labels, and but for `mix:N` the same size."""
        reader, runs = self._reader, []
        kinds: dict[int, list[tuple[int, Numbers]]] = {}
        for atoms, frames in sorted(reader.nloc_groups.items()):
            for group in reader.availability_groups(frames):
                if len(run := group if members is None else group[members[group]].astype(np.uint32)):
                    kinds.setdefault(self._kind(run, kinds), []).append((atoms, run))
        stretches: list[tuple[int, int]] = []
        for kind in kinds.values():
            runs += [run for _, run in kind]
            sized = [(len(run), reader.get_batch_size_for_nloc(atoms)) for atoms, run in kind]
            stretches += _filled(sized) if reader.mixed_nloc else sized
        return Deck(runs, stretches)

    def _kind(self, run: Numbers, kinds: Mapping[int, object]) -> int:
        """A frame that stands for those with the same labels as `run`."""
        groups = self._reader.availability_groups
        return next((kind for kind in kinds if len(groups(np.array([kind, run[0]]))) == 1), int(run[0]))

    def describe(self, deck: int, numbers: list[int]) -> list[Frame]:
        path, atoms = self._reader.lmdb_path, self._reader.frame_nlocs
        return [Frame(0, path, number, int(atoms[number])) for number in numbers]

    def full(self, system: int | None, atoms: int) -> int:
        return self._reader.get_batch_size_for_nloc(atoms)

    def read(self, frames: Sequence[Frame]) -> dict[str, Any]:
        return self._reader.decode_batch([frame.number for frame in frames])
