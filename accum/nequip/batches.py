"""NequIP's batches, in which each field is registered as per frame, per atom or per edge."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from nequip.data import AtomicDataDict as Keys
from nequip.data._key_registry import get_field_type

Data = dict[str, Any]
_EDGES = Keys.EDGE_INDEX_KEY  # the centres, then their neighbours


def kind_of(field: str) -> str | None:
    """One of "graph", "node" and "edge", or None if it is not registered."""
    return get_field_type(field, error_on_unregistered=False)


def joined(parts: list[Data]) -> Data:
    return {field: torch.cat([part[field] for part in parts]) for field in parts[0]}


def detached(data: Data) -> Data:
    return {field: value.detach() for field, value in data.items()}


class Batch:
    """Some batches as one."""

    def __init__(self, batches: list[Data]) -> None:
        self.data: Data = Keys.batched_from_list(batches)
        atoms, frame_of = self.data[Keys.NUM_NODES_KEY].view(-1), self.data[Keys.BATCH_KEY]
        edges = torch.bincount(frame_of[self.data[_EDGES][0]], minlength=len(atoms))
        self.atoms, self.edges = torch.stack([atoms, edges]).cpu().numpy()
        """Of each frame."""
        self._starts = np.concatenate([[0], self.atoms.cumsum()])

    def frames(self, where: slice) -> Data:
        if where == slice(0, len(self.atoms)):
            return self.data.copy()
        part = self._part(where, slice(int(self._starts[where.start]), int(self._starts[where.stop])))
        part[Keys.BATCH_KEY] = part[Keys.BATCH_KEY] - where.start
        return part

    def sample(self, frame: int, count: int) -> Data:
        """A frame's first `count` atoms, with as many edges as they have. It only stands for their cost."""
        start = int(self._starts[frame])
        part = self._part(slice(frame, frame + 1), slice(start, start + count))
        centres, others = part[_EDGES]
        part[_EDGES] = torch.stack([centres, (centres + 1 + others % (count - 1)) % count])
        part[Keys.BATCH_KEY] = part[Keys.BATCH_KEY] - frame
        part[Keys.NUM_NODES_KEY] = torch.full_like(part[Keys.NUM_NODES_KEY], count)
        return part

    def _part(self, frames: slice, atoms: slice) -> Data:
        heard = {
            field: ((index[0] >= atoms.start) & (index[0] < atoms.stop)).nonzero().view(-1)
            for field, index in self.data.items()
            if _EDGES in field  # as NequIP tells further lists of neighbours
        }
        rows = {"graph": frames, "node": atoms, "edge": heard[_EDGES]}
        part = {}
        for field, value in self.data.items():
            if field in heard:
                part[field] = value[:, heard[field]] - atoms.start
            else:
                part[field] = value[rows[kind]] if (kind := kind_of(field)) else value
        return part
