"""A DeePMD-kit trainer's models and losses, as accum's passes see them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from ...passes.cut_layers import Layer
from ...passes.potential import AtomPieces, BatchGraph, Counts, Integers, Loss, Outputs, Pool, Potential
from ...plan.graphs import NOBODY
from .. import patches
from ..data.batch import LoadedBatch
from ..data.neighbours import Reach, TiedGraph
from ..trainers import Trainer
from . import joining
from .batches import ForwardBatch, GraphBatch, GraphPieces, ModelBatch, as_batch_graph
from .layers import has_regions, layers_of
from .lower import Listed, Lower, lower_of

SEARCH_BYTES = 64  # that DeePMD-kit's quadratic search takes for each pair of an atom and an image


def uncompiled(model: Any) -> Any:
    return getattr(model, "original_model", model)


def searches_in_linear_time(model: Any) -> bool:
    """DPA-4 on `pt` does, and so does `pt_expt`'s route for graphs unless its method is the dense one."""
    method = getattr(uncompiled(model), "neighbor_graph_method", None) or "dense"
    return hasattr(model, patches.SHOULD_COMPILE.name) or method != "dense"


def cuttable_layers(model: Any) -> list[Layer]:
    """DPA-4's compiled graph calls no layers, so it is not used while they are cut."""
    layers, name = layers_of(model), patches.SHOULD_COMPILE.name
    return layers + [Layer(model, name, lambda *_: False)] * (bool(layers) and hasattr(model, name))


class DeepmdPotential(Potential[ModelBatch]):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.inner)
        self._trainer, models = trainer, {task: trainer.inner.model[task] for task in trainer.tasks}
        self.lowers: dict[str, Lower] = {
            task: lower
            for task, model in models.items()
            if trainer.zero_stage < 2
            and trainer.compute.knows_loss(task)  # ZeRO needs the wrapper's `forward`
            if (lower := lower_of(uncompiled(model), trainer.package))
        }
        """By task, for those whose batches run as graphs."""
        self.in_regions = {
            task
            for task, lower in self.lowers.items()
            if isinstance(lower, Listed) and has_regions(lower.model)
        }
        """The tasks whose models pass messages, and let ranks share a frame."""
        self._linear = {task for task, model in models.items() if searches_in_linear_time(model)}
        self.reaches = {task: Reach(models[task].get_rcut(), None, True, ()) for task in self._linear}
        """By task, the neighbours that readers are to find: for a graph, or only to count them."""
        self.reaches |= {task: lower.reach for task, lower in self.lowers.items()}
        self._compiled = {task for task, lower in self.lowers.items() if lower.model is not models[task]}
        self._layers = {(task, ForwardBatch): cuttable_layers(model) for task, model in models.items()} | {
            (task, GraphBatch): cuttable_layers(lower.model) for task, lower in self.lowers.items()
        }

    def prepare(self, loaded: LoadedBatch, rate: float) -> ModelBatch:
        """As a graph if its model and its frames allow that."""
        lower = self.lowers.get(loaded.task)
        if lower and (found := joining.graphs_of(self.framework, loaded, lower.reach)):
            return GraphBatch(self._trainer, loaded, rate, lower, found)
        return self._for_forward(loaded, rate)

    def _for_forward(self, loaded: LoadedBatch, rate: float, counts: Counts | None = None) -> ForwardBatch:
        atoms = np.array([count for member in loaded.members for count in member.atoms] or loaded.atoms)
        counts = counts._replace(atoms=atoms) if counts else Counts(atoms, np.zeros_like(atoms))
        if loaded.task not in self._linear:
            images = 1 if loaded.inputs.get("box") is None else 27
            counts = counts._replace(extra_bytes=atoms**2 * images * SEARCH_BYTES)
        elif found := joining.graphs_of(self.framework, loaded, self.reaches[loaded.task]):
            neighbours = [np.count_nonzero(graph.table != NOBODY, axis=1) for graph in found]
            counts = Counts(atoms, *(np.array([f(each) for each in neighbours]) for f in (np.sum, np.max)))
        return ForwardBatch(self._trainer, loaded, rate, counts)

    def is_tied(self, batch: ModelBatch) -> bool:
        """Whether the model's own search may choose other neighbours among equals than accum's."""
        return isinstance(batch, GraphBatch) and any(isinstance(graph, TiedGraph) for graph in batch.graphs)

    def stock_form(self, batch: ModelBatch) -> ModelBatch:
        if self.is_tied(batch) or not isinstance(batch, GraphBatch):
            return batch
        return self._for_forward(batch.loaded, batch.rate, batch.counts)

    def quicker_form(self, batch: ModelBatch) -> ModelBatch | None:
        """A compiled model makes its own search."""
        return self.stock_form(batch) if batch.loaded.task in self._compiled else None

    def counts(self, batch: ModelBatch) -> Counts:
        return batch.counts

    def kind(self, batch: ModelBatch) -> Hashable:
        return batch.loaded.task

    def take(self, batch: ModelBatch, frames: slice) -> ModelBatch:
        return batch.take(frames)

    def sample(self, batch: ModelBatch, frame: int, atoms: int) -> ModelBatch:
        return batch.sample(frame, atoms)

    def packs_with(self, batch: ModelBatch) -> Hashable:
        return type(batch), batch.packs_with

    def join(self, batches: Sequence[ModelBatch]) -> ModelBatch:
        return batches[0].join(batches)

    def predict(self, batch: ModelBatch) -> Outputs:
        return batch.predict()

    def rows(self, batch: ModelBatch, name: str) -> Integers:
        return batch.rows(name)

    def guess(self, batch: ModelBatch, first: Outputs) -> Outputs:
        return batch.guess(first)

    def layers(self, batch: ModelBatch) -> Sequence[Layer]:
        return self._layers[batch.loaded.task, type(batch)]  # type: ignore[index]

    def is_local(self, batch: ModelBatch) -> bool:
        return isinstance(batch, GraphBatch) and batch.lower.is_local

    def atom_pieces(self, batch: ModelBatch) -> AtomPieces:
        assert isinstance(batch, GraphBatch)
        return GraphPieces(batch)

    def graph(self, batch: ModelBatch) -> BatchGraph | None:
        if isinstance(batch, GraphBatch) and batch.loaded.task in self.in_regions:
            return as_batch_graph(batch)
        return None

    def loss(self, outputs: Outputs, batch: ModelBatch, pool: Pool) -> Loss:
        return batch.loss(outputs)

    def losses(self, batches: Sequence[ModelBatch]) -> list[Loss]:
        """One batch for the model's own `forward` runs through the trainer's wrapper, as without accum."""
        (first, *others), compute = batches, self._trainer.compute
        if others or not isinstance(first, ForwardBatch) or first.loaded.members:
            return super().losses(batches)
        return [Loss(*compute.forward(first.loaded.copy(), first.rate, learning=self.model.training))]

    def stock_gradient(self, batches: Sequence[tuple[ModelBatch, float]]) -> None:
        """That of DeePMD-kit's own forward passes, with its own search for neighbours."""
        for batch, factor in batches:
            (self.losses([self.stock_form(batch)])[0].value * factor).backward()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """A sample is an uncompiled pass of training, even if a validation batch has led to it."""
        with ExitStack() as undo:
            undo.callback(self.model.train if self.model.training else self.model.eval)
            self.model.train()
            for model in (self.model.model[task] for task in self._trainer.tasks):
                if hasattr(model, patches.SHOULD_COMPILE.name):
                    undo.enter_context(patches.SHOULD_COMPILE.replace(lambda: False, on=model))
            yield

    def describe(self, batch: ModelBatch, frame: int) -> str:
        return batch.loaded.describe(frame)
