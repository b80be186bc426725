"""A batch in the two forms in which a DeePMD-kit model can take it, with its loss apart from its model.

DeePMD-kit's losses call the model themselves. So a loss is run against a stand-in, which returns the outputs
that accum's own passes have computed.
"""

from __future__ import annotations

import copy
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from ...passes.potential import BatchGraph, Counts, Integers, Loss
from ...plan import graphs
from ...plan.graphs import Graph, Indices
from ...plan.regions import Region
from .. import patches
from ..data.batch import LoadedBatch, Tensors, is_tensor, stack
from ..trainers import Trainer
from . import joining
from .lower import Extras, Lower, Rows, is_derivative

M = TypeVar("M", bound="ModelBatch")


class _ModelCalled(Exception):
    """Leaves a loss at its call of the model, with the inputs of that call."""

    def __init__(self, inputs: Tensors) -> None:
        self.inputs = inputs


def _stop_at_the_call(**inputs: Any) -> None:
    raise _ModelCalled(inputs)


class _StandIn:
    """The model, but for a call, which goes to `forward`."""

    def __init__(self, model: Any, forward: Callable[..., Any]) -> None:
        self._model, self.forward_ragged = model, forward

    def __call__(self, **inputs: Any) -> Any:
        return self.forward_ragged(**inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _call(model: Any, inputs: Tensors) -> Tensors:
    return model.forward_ragged(**inputs) if "n_node" in inputs else model(**inputs)


class ModelBatch(ABC):
    """`loaded`, ready for a pass. `rate` is the learning rate, which sets the loss's prefactors."""

    def __init__(self, trainer: Trainer, loaded: LoadedBatch, rate: float, counts: Counts) -> None:
        self.trainer, self.loaded, self.rate, self.counts = trainer, loaded, rate, counts
        self._chosen: list[tuple[Any, slice]] | None = None

    @property
    def parts(self) -> list[tuple[Any, slice]]:
        """The frames that `predict` runs, as some of each of several batches. At first they are its own."""
        return self._chosen or [(self, slice(0, len(self.counts.atoms)))]

    def take(self: M, frames: slice) -> M:
        part = copy.copy(self)
        part._chosen, part.counts = [(self, frames)], self.counts.of(frames)
        return part

    def join(self: M, batches: Sequence[M]) -> M:
        joined = copy.copy(self)
        joined._chosen = [part for batch in batches for part in batch.parts]
        return joined

    def _loss_with(self, forward: Callable[..., Any]) -> Loss:
        """Run DeePMD-kit's loss, with `forward` in the place of the model."""
        inner, task = self.trainer.inner, self.loaded.task
        vars(inner)["model"] = {
            task: _StandIn(inner.model[task], forward)
        }  # hides the submodule of that name
        try:
            return Loss(*self.trainer.compute.forward(self.loaded.copy(), self.rate, learning=False))
        finally:
            del vars(inner)["model"]

    @property
    @abstractmethod
    def packs_with(self) -> Hashable: ...

    @abstractmethod
    def sample(self, frame: int, atoms: int) -> ModelBatch: ...

    @abstractmethod
    def predict(self) -> Tensors: ...

    @abstractmethod
    def rows(self, name: str) -> Integers: ...

    @abstractmethod
    def loss(self, outputs: Tensors) -> Loss:
        """Its details are the errors that DeePMD-kit displays."""

    def guess(self, first: Tensors) -> Tensors:
        return {}


def _is_per_atom(name: str) -> bool:
    """Each of a model's outputs that is for atoms has a name that says so."""
    return name.startswith(("atom_", "mask", "force")) or name == "population"


class ForwardBatch(ModelBatch):
    """A batch for the model's own `forward`, which finds the neighbours and takes frames of one shape."""

    def __init__(self, trainer: Trainer, loaded: LoadedBatch, rate: float, counts: Counts) -> None:
        super().__init__(trainer, loaded, rate, counts)
        ends = itertools.pairwise(itertools.accumulate((each.frames for each in loaded.members), initial=0))
        self._members = [
            (start, ForwardBatch(trainer, member, rate, counts.of(slice(start, stop))))
            for member, (start, stop) in zip(loaded.members, ends, strict=True)
        ]
        self._rewind: Callable[[], object] = lambda: None

    @functools.cached_property
    def inputs(self) -> Tensors:
        """What the loss calls the model with. It may add noise, and draws the same when it is run again."""
        if self.loaded.seed is None:
            self._rewind = self.trainer.framework.random_state()
        try:
            self._loss_with(_stop_at_the_call)
        except _ModelCalled as called:
            return called.inputs
        return {}

    @property
    def packs_with(self) -> Hashable:
        """A loss of the user's may call the model in any way, so its batches run by themselves."""
        loss = type(self.trainer.compute.loss_of(self.loaded.task))
        if self._members or self.loaded.is_ragged or not loss.__module__.startswith("deepmd."):
            return id(self)
        shapes = ((k, tuple(v.shape[1:]) if is_tensor(v) else repr(v)) for k, v in self.inputs.items())
        return self.loaded.task, *shapes

    def sample(self, frame: int, atoms: int) -> ModelBatch:
        """The model's own `forward` takes only whole frames."""
        return self.take(slice(frame, frame + 1))

    def predict(self) -> Tensors:
        if self._members:
            return self._predict_members(self.parts[0][1])
        inputs = stack(self.trainer.framework, [each.loaded.cut(each.inputs, at) for each, at in self.parts])
        with self.trainer.compute.predicting():
            found = _call(self.trainer.inner.model[self.loaded.task], inputs)
        rows = {sum(at.stop - at.start for _, at in self.parts), inputs["atype"].shape[0]}
        return {name: v for name, v in found.items() if is_tensor(v) and len(v.shape) and v.shape[0] in rows}

    def _predict_members(self, frames: slice) -> Tensors:
        """The model sees no padding. Its outputs get some, which the loss's mask leaves out."""
        framework, each = self.trainer.framework, []
        for start, member in self._members:
            own = slice(max(frames.start - start, 0), min(frames.stop - start, member.loaded.frames))
            if own.start < own.stop:
                found = member.take(own).predict()
                wide = {k: [self.loaded.width, *found[k].shape[2:]] for k in filter(_is_per_atom, found)}
                each.append({k: framework.pad(v, wide[k], 0) if k in wide else v for k, v in found.items()})
        return stack(framework, each)

    def rows(self, name: str) -> Integers:
        atoms = self.counts.atoms
        return atoms if self.loaded.is_ragged and _is_per_atom(name) else np.ones_like(atoms)

    def loss(self, outputs: Tensors) -> Loss:
        self._rewind()
        return self._loss_with(lambda **_: dict(outputs))

    def guess(self, first: Tensors) -> Tensors:
        """Every frame is like the first, but for the mask of the atoms that count, which the inputs tell."""
        framework, loaded, types = self.trainer.framework, self.loaded, self.loaded.inputs["atype"]
        guess = {name: framework.concat([value[:1]] * loaded.frames) for name, value in first.items()}
        if "mask" in first and (loaded.is_ragged or guess["mask"].shape == types.shape):
            counts = types >= 0
            for excluded in self.trainer.compute.excluded_types(loaded.task):
                counts = counts & (types != excluded)
            guess["mask"] = framework.like(counts, first["mask"])
        return {**guess, "n_node": loaded.inputs["n_node"]} if loaded.is_ragged else guess


class GraphBatch(ModelBatch):
    """A batch whose neighbours accum has found, for the model's lower interface.

    Its outputs have DeePMD-kit's inner names, and a row for each frame or for each stored atom.
    """

    def __init__(
        self, trainer: Trainer, loaded: LoadedBatch, rate: float, lower: Lower, found: list[Graph]
    ) -> None:
        super().__init__(trainer, loaded, rate, lower.counts(found))
        self.lower, self.graphs, self._stored_atoms = lower, found, np.array(loaded.atoms)
        self._sample: Graph | None = None

    @property
    def packs_with(self) -> Hashable:
        lacks = (self.loaded.inputs.get(name) is None for name in ("fparam", "aparam", "charge_spin"))
        return self.loaded.task, *lacks

    def joined(self) -> tuple[Graph, Extras]:
        """Its parts as one graph."""
        extras = joining.extras_of(self.lower.framework, [(each.loaded, at) for each, at in self.parts])
        found = [graph for each, at in self.parts for graph in each.graphs[at]]
        return graphs.join(found, np.diff(extras.starts).tolist()), extras

    def run(self, graph: Graph, extras: Extras) -> Rows:
        if self.loaded.seed is not None:
            self.lower.framework.seed(self.loaded.seed)
        with self.trainer.compute.predicting():
            return self.lower.run(graph, extras)

    def sample(self, frame: int, atoms: int) -> ModelBatch:
        """A piece of a frame costs what a frame of its size would."""
        sample = self.take(slice(frame, frame + 1))
        sample._sample = graphs.piece(self.graphs[frame], np.arange(atoms))
        sample.counts = self.lower.counts([sample._sample])
        return sample

    def predict(self) -> Tensors:
        graph, extras = self.joined()
        if self._sample:
            return self.run(self._sample, extras).values
        return joining.summed(self.lower, self.run(graph, extras), extras)

    def rows(self, name: str) -> Integers:
        return np.ones_like(self._stored_atoms) if joining.is_per_frame(name) else self._stored_atoms

    @functools.cached_property
    def _mask(self) -> Any:
        """On the host, 1 for each stored atom that counts."""
        atoms, excluded = self._stored_atoms, self.trainer.compute.excluded_types(self.loaded.task)
        mask = np.zeros(atoms.sum(), np.int32)
        for graph, start in zip(self.graphs, np.cumsum(atoms) - atoms, strict=True):
            mask[start + graph.centres] = (
                ~np.isin(graph.types[: len(graph.table)], excluded) if excluded else 1
            )
        return mask

    def named(self, outputs: Tensors, call: Callable[[], Any]) -> Any:
        """`call()`, in which the model's own `forward` computes nothing and only names these outputs."""
        framework, loaded, lower, atoms = self.lower.framework, self.loaded, self.lower, self._stored_atoms
        found = {**outputs, "mask": framework.beside(self._mask, loaded.inputs["coord"])}
        for name in (f"{name}_redu" for name, output in lower.outputs.items() if output.intensive):
            counts = np.add.reduceat(self._mask, np.cumsum(atoms) - atoms)
            found[name] = found[name] / framework.like(counts[:, None], found[name])
        if loaded.is_ragged:
            seam, found["n_node"] = f"{lower.seam}_ragged", loaded.inputs["n_node"]
        else:
            seam, shape = lower.seam, [loaded.frames, loaded.width]
            found = {
                k: v if joining.is_per_frame(k) else v.reshape([*shape, *v.shape[1:]])
                for k, v in found.items()
            }
        with patches.COMMON_FORWARD[seam].replace(lambda *_, **__: found, on=lower.model):
            return call()

    def loss(self, outputs: Tensors) -> Loss:
        return self.named(outputs, lambda: self._loss_with(lambda **inputs: _call(self.lower.model, inputs)))


class OnGraph(Protocol):
    """Frames that run as one graph, in training or outside it."""

    @property
    def lower(self) -> Lower: ...
    def joined(self) -> tuple[Graph, Extras]: ...
    def run(self, graph: Graph, extras: Extras) -> Rows: ...


def as_batch_graph(batch: OnGraph) -> BatchGraph | None:
    """For a model that passes messages. It takes one charge for all atoms, so the frames must agree on it."""
    (graph, extras), framework = batch.joined(), batch.lower.framework
    if extras.charge_spin is not None and np.ptp(framework.numpy(extras.charge_spin), axis=0).any():
        return None
    receivers, columns = np.nonzero(graph.table != graphs.NOBODY)

    def predict(region: Region) -> Tensors:
        table, own = (
            np.full_like(graph.table, graphs.NOBODY),
            (receivers[region.edges], columns[region.edges]),
        )
        table[own] = graph.table[own]
        rows, values = batch.run(graphs.piece(graph._replace(table=table), region.nodes), extras), {}
        for name, value in rows.values.items():
            is_own = region.is_own.reshape([-1] + [1] * (len(value.shape) - 1))
            values[name] = value * (
                float(not region.borrows) if is_derivative(name) else framework.like(is_own, value)
            )
        return joining.summed(batch.lower, rows._replace(values=values), extras)

    senders = graph.atoms()[1][graph.table[receivers, columns]]
    return BatchGraph(graph.coord[: len(graph.table)], np.stack([senders, receivers]), predict)


class GraphPieces:
    """Frames of a local model, any run of whose atoms can be a pass."""

    def __init__(self, batch: OnGraph) -> None:
        self._batch, (self._graph, self._extras) = batch, batch.joined()
        self._places: dict[int, tuple[Indices, Indices]] = {}

    def predict(self, atoms: slice) -> Tensors:
        rows = self._batch.run(graphs.piece(self._graph, np.arange(atoms.start, atoms.stop)), self._extras)
        self._places[atoms.start] = rows.centres, rows.reached
        return rows.values

    def combine(self, pieces: Sequence[slice], joined: Tensors) -> Tensors:
        places = zip(*(self._places[piece.start] for piece in pieces), strict=True)
        return joining.summed(self._batch.lower, Rows(joined, *map(np.concatenate, places)), self._extras)
