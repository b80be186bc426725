"""A NequIP or Allegro model, as accum's passes see it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from nequip.data import AtomicDataDict as Keys

from ..passes.cut_layers import Layer
from ..passes.potential import BatchGraph, Counts, Integers, Outputs, Potential
from ..plan.regions import Region
from . import patches
from .batches import Data, NequipBatch, kind_of
from .layers import has_regions, layers_of, name_of

_INNER = {Keys.NODE_FEATURES_KEY, Keys.NODE_ATTRS_KEY, Keys.FEATURE_NORM_FACTOR_KEY}
SUMS = {Keys.TOTAL_ENERGY_KEY, Keys.PER_ATOM_ENERGY_KEY, Keys.FORCE_KEY, Keys.STRESS_KEY, Keys.VIRIAL_KEY}
"""The outputs to which each region of a frame adds its part."""
_NAME_THEIR_FIELD = {"BaseModifier", "PerAtomModifier", "MappedFieldModifier"}


def fields_read_by(managers: Iterable[Any]) -> set[str] | None:
    """The outputs that these `MetricsManager`s read, or None if one of their metrics may read any."""
    fields = [entry.field for each in managers if each is not None for entry in each.entries.values()]
    return {field.field for field in fields} if {*map(name_of, fields)} <= _NAME_THEIR_FIELD else None


def _is_inner(field: str) -> bool:
    return field in _INNER or kind_of(field) == "edge"


class NequipPotential(Potential[NequipBatch]):
    """`forward` runs `model`. The model's inner features are left out of the outputs unless they are `read`.

    If `read` is None, all are kept.
    """

    def __init__(self, model: Any, forward: Callable[[Data], Data], read: Collection[str] | None) -> None:
        super().__init__(model)
        self._forward, self._read = forward, read
        self._graph_models = [each for each in model.modules() if hasattr(each, "is_compile_graph_model")]
        self.inputs = {field for each in self._graph_models for field in each.model_input_fields}
        self._layers = layers_of(model, read is None or any(map(_is_inner, read)))
        self.has_regions = read is not None and {*read} <= SUMS and has_regions(model)
        """Whether ranks can share a frame."""

    def counts(self, batch: NequipBatch) -> Counts:
        return batch.counts

    def take(self, batch: NequipBatch, frames: slice) -> NequipBatch:
        return batch.take(frames)

    def sample(self, batch: NequipBatch, frame: int, atoms: int) -> NequipBatch:
        return batch.sample(frame, atoms)

    def predict(self, batch: NequipBatch) -> Outputs:
        return {
            field: value
            for field, value in self._forward(batch.data.copy()).items()
            # A compiled model hands the labels back too, but not for a single frame.
            if kind_of(field) and field not in self.inputs and value is not batch.data.get(field)
            if self._read is None or field in self._read or not _is_inner(field)
            if value.is_floating_point() and (value.numel() or kind_of(field) == "edge")  # no cell, no stress
        }

    def with_inputs(self, outputs: Outputs, batch: NequipBatch) -> Data:
        """As the model would return them."""
        return {**{field: value for field, value in batch.data.items() if field in self.inputs}, **outputs}

    def layers(self, batch: NequipBatch) -> Sequence[Layer]:
        return self._layers

    def graph(self, batch: NequipBatch) -> BatchGraph | None:
        if not self.has_regions:
            return None
        positions, edges = (
            self.framework.numpy(batch.data[f]) for f in (Keys.POSITIONS_KEY, Keys.EDGE_INDEX_KEY)
        )
        return BatchGraph(positions, edges[::-1], partial(self._predict_region, batch))

    def _predict_region(self, batch: NequipBatch, region: Region) -> Outputs:
        framework, like = self.framework, batch.data[Keys.POSITIONS_KEY]
        nodes, *edges = (framework.beside(a, like) for a in (region.nodes, region.edges, region.edge_index))
        data = batch.of_region(nodes, *edges)
        with self.measuring():  # a compiled model calls no layers
            found = self._forward(data.copy())
        own = found[Keys.PER_ATOM_ENERGY_KEY] * framework.like(
            region.is_own[:, None], found[Keys.PER_ATOM_ENERGY_KEY]
        )
        outputs = {
            Keys.TOTAL_ENERGY_KEY: framework.sum_rows(own, data[Keys.BATCH_KEY], len(batch.counts.atoms)),
            Keys.PER_ATOM_ENERGY_KEY: framework.sum_rows(own, nodes, len(like)),
            Keys.FORCE_KEY: framework.sum_rows(
                found[Keys.FORCE_KEY] * (not region.borrows), nodes, len(like)
            ),
        }
        of_cells = [
            field for field in (Keys.STRESS_KEY, Keys.VIRIAL_KEY) if field in found and found[field].numel()
        ]
        return outputs | {field: found[field] * (not region.borrows) for field in of_cells}

    def rows(self, batch: NequipBatch, name: str) -> Integers:
        atoms, edges = batch.counts[:2]
        return {"node": atoms, "edge": edges}.get(kind_of(name) or "", np.ones_like(atoms))

    @contextmanager
    def measuring(self) -> Iterator[None]:
        with ExitStack() as undo:
            for each in self._graph_models:
                if each.is_compile_graph_model:
                    eager: Any = super(type(each), each)
                    undo.enter_context(patches.COMPILED.replace(eager.forward, on=each))
            yield
