"""NequIP's batches, in which each field is registered as per frame, per atom or per edge."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from nequip.data import AtomicDataDict as Keys
from nequip.data._key_registry import get_field_type
from torch.utils.weak import WeakIdKeyDictionary

from .. import ConfigError
from ..passes.potential import Counts, counts_of_graph

Data = dict[str, Any]
_EDGES = Keys.EDGE_INDEX_KEY  # the centres, then their neighbours
_counted = WeakIdKeyDictionary()  # by the tensor of a batch's edges, for as long as that lives


def kind_of(field: str) -> str | None:
    """One of "graph", "node" and "edge", or None if the field is not registered."""
    return get_field_type(field, error_on_unregistered=False)


def _counts(data: Data) -> Counts:
    if data[_EDGES] not in _counted:
        atoms = data[Keys.NUM_NODES_KEY].view(-1).cpu().numpy()
        _counted[data[_EDGES]] = counts_of_graph(atoms, data[_EDGES][0].cpu().numpy())
    return _counted[data[_EDGES]]


def count_and_move(move: Callable[..., Any], batch: Any, *args: Any, **named: Any) -> Any:
    """Stands in for the move to the device, after which counting a batch's edges would mean a wait."""
    if not (isinstance(batch, dict) and {_EDGES, Keys.NUM_NODES_KEY} <= batch.keys()):
        return move(batch, *args, **named)
    counts, moved = _counts(batch), move(batch, *args, **named)
    _counted[moved[_EDGES]] = counts
    return moved


class NequipBatch(NamedTuple):
    data: Data
    counts: Counts
    is_whole: bool = True
    """False for some frames of a batch."""

    @classmethod
    def of(cls, batches: Sequence[Data], needed: Collection[str] = ()) -> NequipBatch:
        """Some batches as one. A field that only some have is left out, unless it is `needed`."""
        batches = [Keys.with_batch_(batch.copy()) for batch in batches]
        shared = set.intersection(*map(set, batches))
        for field in sorted({field for batch in batches for field in batch if field in needed} - shared):
            raise ConfigError(
                f"Only some of a window's frames have the field {field!r}, which the model or the loss "
                "reads. Give it to all. A label may be NaN, if its term has ignore_nan."
            )
        data = Keys.batched_from_list([{k: v for k, v in batch.items() if k in shared} for batch in batches])
        each = [_counts(batch)[:3] for batch in batches]
        return cls(data, Counts(*map(np.concatenate, zip(*each, strict=True))))

    def take(self, frames: slice) -> NequipBatch:
        """Each frame's edges are consecutive, as NequIP collates them."""
        counts = self.counts
        atoms, edges = (
            slice(int(each[: frames.start].sum()), int(each[: frames.stop].sum())) for each in counts[:2]
        )
        return NequipBatch(self._part(frames, atoms, edges), counts.of(frames), False)

    def sample(self, frame: int, count: int) -> NequipBatch:
        """The frame's first atoms with their edges, which are made to come from those atoms too."""
        one = self.take(slice(frame, frame + 1))
        part = one._part(slice(0, 1), slice(0, count), (one.data[_EDGES][0] < count).nonzero().view(-1))
        centres, others = part[_EDGES]
        part[_EDGES] = torch.stack([centres, (centres + 1 + others % (count - 1)) % count])
        part[Keys.NUM_NODES_KEY] = torch.full_like(part[Keys.NUM_NODES_KEY], count)
        return NequipBatch(part, Counts(np.array([count]), np.array([len(centres)])), False)

    def of_region(self, nodes: Any, edges: Any, edge_index: Any) -> Data:
        """Those atoms and edges of all its frames. `edge_index` counts in `nodes`, with the senders first."""
        rows = {"node": nodes, "edge": edges}
        part = {
            field: v[rows[kind]] if (kind := kind_of(field)) in rows else v
            for field, v in self.data.items()
            if _EDGES not in field
        }
        return part | {_EDGES: edge_index.flip(0), Keys.BATCH_KEY: self.data[Keys.BATCH_KEY][nodes]}

    def _part(self, frames: slice, atoms: slice, edges: Any) -> Data:
        rows, part = {"graph": frames, "node": atoms, "edge": edges}, {}
        for field, value in self.data.items():
            if field == _EDGES:
                part[field] = value[:, edges] - atoms.start
            elif _EDGES in field:  # which is how NequIP tells a further list of neighbours
                part[field] = value[:, (value[0] >= atoms.start) & (value[0] < atoms.stop)] - atoms.start
            else:
                part[field] = value[rows[kind]] if (kind := kind_of(field)) else value
        part[Keys.BATCH_KEY] = part[Keys.BATCH_KEY] - frames.start
        return part
