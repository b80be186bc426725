"""A batch's model and its loss, apart from each other.

DeePMD-kit's losses call the model themselves. So a loss is run against a stand-in, which answers with outputs
that accum's own passes have computed.
"""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ...plan import graphs
from ...plan.graphs import Graph
from .. import patches
from ..data.batch import LoadedBatch, Tensors, is_tensor, stack
from ..trainers import Trainer
from . import joining
from .lower import Extras, Lower, Rows


class _Asked(Exception):
    def __init__(self, inputs: Tensors) -> None:
        self.inputs = inputs


def _stop(**inputs: Any) -> None:
    raise _Asked(inputs)


class _StandIn:
    def __init__(self, model: Any, answer: Callable[..., Any]) -> None:
        self._model, self._answer, self.forward_ragged = model, answer, answer

    def __call__(self, **inputs: Any) -> Any:
        return self._answer(**inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _call(model: Any, inputs: Tensors) -> Tensors:
    return model.forward_ragged(**inputs) if "n_node" in inputs else model(**inputs)


class Question(ABC):
    """What a batch's loss asks of the model, and what it makes of the answer."""

    sizes: list[int]
    """The atoms that a pass holds for each frame."""

    def __init__(self, trainer: Trainer, batch: LoadedBatch, rate: float) -> None:
        self.trainer, self.batch, self.rate = trainer, batch, rate

    def _answered(self, answer: Callable[..., Any]) -> tuple[Any, Tensors]:
        inner, task = self.trainer.inner, self.batch.task
        vars(inner)["model"] = {task: _StandIn(inner.model[task], answer)}  # hides the submodule of that name
        try:
            return self.trainer.compute.forward(self.batch.copy(), self.rate, learning=False)
        finally:
            del vars(inner)["model"]

    @property
    @abstractmethod
    def kind(self) -> Hashable:
        """The same for all batches that can share a pass."""

    @abstractmethod
    def outputs(self, parts: Sequence[tuple[Any, slice]]) -> list[Tensors]:
        """From one pass, those of some frames of each of several questions of this one's kind."""

    @abstractmethod
    def loss(self, outputs: Tensors) -> tuple[Any, Tensors]:
        """With the errors that stock displays."""

    def rows(self, name: str, frames: int) -> int:
        """Those of an output in so many of the first frames."""
        return frames

    def guess(self, first: Tensors) -> Tensors:
        """Stand-ins for the outputs that have no gradient, from those of the first piece."""
        return {}


class WholeQuestion(Question):
    """For the model's own `forward`, which takes frames of one shape."""

    def __init__(self, trainer: Trainer, batch: LoadedBatch, rate: float) -> None:
        super().__init__(trainer, batch, rate)
        self._members = [WholeQuestion(trainer, member, rate) for member in batch.members]
        self.sizes = [size for member in self._members for size in member.sizes] or batch.atoms
        self._rewind: Callable[[], object] = lambda: None

    @functools.cached_property
    def inputs(self) -> Tensors:
        """A loss may change the batch's, and draws the same random numbers when it is run again."""
        if self.batch.seed is None:
            self._rewind = self.trainer.framework.random_state()
        try:
            self._answered(_stop)
        except _Asked as asked:
            return asked.inputs
        return {}

    @property
    def kind(self) -> Hashable:
        if self._members or self.batch.is_ragged:
            return id(self)
        shapes = ((k, tuple(v.shape[1:]) if is_tensor(v) else repr(v)) for k, v in self.inputs.items())
        return self.batch.task, *shapes

    def outputs(self, parts: Sequence[tuple[WholeQuestion, slice]]) -> list[Tensors]:
        framework = self.trainer.framework
        if self._members:
            return [self._of_members(parts[0][1])]
        inputs = stack(framework, [each.batch.cut(each.inputs, at) for each, at in parts])
        with self.trainer.compute.predicting():
            found = _call(self.trainer.inner.model[self.batch.task], inputs)
        frames = [at.stop - at.start for _, at in parts]
        rows = {sum(frames), inputs["atype"].shape[0]}
        split = {
            name: framework.split(value, frames)
            for name, value in found.items()
            if is_tensor(value) and len(value.shape) and value.shape[0] in rows
        }
        return [{name: own[at] for name, own in split.items()} for at in range(len(parts))]

    def _of_members(self, frames: slice) -> Tensors:
        """The model sees no padding. Its outputs get some, which the loss's mask leaves out."""
        framework, each = self.trainer.framework, []
        starts = itertools.accumulate((member.batch.frames for member in self._members), initial=0)
        for member, start in zip(self._members, starts, strict=False):
            own = slice(max(frames.start - start, 0), min(frames.stop - start, member.batch.frames))
            if own.start < own.stop:
                (found,) = member.outputs([(member, own)])
                # Each atomic output has a name that says so, and its atoms along the second axis.
                atomic = [k for k in found if k.startswith(("atom_", "mask", "force")) or k == "population"]
                wide = {k: [self.batch.width, *found[k].shape[2:]] for k in atomic}
                each.append({k: framework.pad(v, wide[k], 0) if k in wide else v for k, v in found.items()})
        return stack(framework, each)

    def loss(self, outputs: Tensors) -> tuple[Any, Tensors]:
        self._rewind()
        return self._answered(lambda **_: dict(outputs))

    def guess(self, first: Tensors) -> Tensors:
        """Every frame like the first, but for the mask of atoms that count, which the inputs tell."""
        framework, types = self.trainer.framework, self.batch.inputs["atype"]
        guess = {name: framework.concat([value[:1]] * self.batch.frames) for name, value in first.items()}
        if "mask" in first and (self.batch.is_ragged or guess["mask"].shape == types.shape):
            counts = types >= 0
            for excluded in self.trainer.compute.excluded_types(self.batch.task):
                counts = counts & (types != excluded)
            guess["mask"] = framework.like(counts, first["mask"])
        return {**guess, "n_node": self.batch.inputs["n_node"]} if self.batch.is_ragged else guess


class GraphQuestion(Question):
    """For a model that takes graphs. Outputs have a row for each atom of the batch, or for each frame."""

    def __init__(
        self, trainer: Trainer, batch: LoadedBatch, rate: float, lower: Lower, found: list[Graph]
    ) -> None:
        super().__init__(trainer, batch, rate)
        self.lower, self.graphs, self._atoms = lower, found, batch.atoms
        self.sizes = [len(graph.table) for graph in found]

    @property
    def kind(self) -> Hashable:
        return self.batch.task, *(
            self.batch.inputs.get(k) is None for k in ("fparam", "aparam", "charge_spin")
        )

    def rows(self, name: str, frames: int) -> int:
        return frames if joining.is_per_frame(name) else sum(self._atoms[:frames])

    def joined(self, parts: Sequence[tuple[GraphQuestion, slice]]) -> tuple[Graph, Extras]:
        extras = joining.extras_of(self.lower.framework, [(each.batch, at) for each, at in parts])
        found = [graph for each, at in parts for graph in each.graphs[at]]
        return graphs.join(found, np.diff(extras.starts).tolist()), extras

    def run(self, graph: Graph, extras: Extras) -> Rows:
        if self.batch.seed is not None:
            self.lower.framework.seed(self.batch.seed)
        with self.trainer.compute.predicting():
            return self.lower.run(graph, extras)

    def outputs(self, parts: Sequence[tuple[GraphQuestion, slice]]) -> list[Tensors]:
        graph, extras = self.joined(parts)
        frames = [at.stop - at.start for _, at in parts]
        atoms = [sum(each._atoms[at]) for each, at in parts]
        split = {
            name: self.lower.framework.split(value, frames if joining.is_per_frame(name) else atoms)
            for name, value in joining.summed(self.lower, self.run(graph, extras), extras).items()
        }
        return [{name: own[at] for name, own in split.items()} for at in range(len(parts))]

    @functools.cached_property
    def _mask(self) -> Any:
        """On the host: the atoms that count."""
        mask, excluded = (
            np.zeros(sum(self._atoms), np.int32),
            self.trainer.compute.excluded_types(self.batch.task),
        )
        for graph, start in zip(self.graphs, itertools.accumulate(self._atoms, initial=0), strict=False):
            counts = ~np.isin(graph.types[: len(graph.table)], excluded) if excluded else 1
            mask[start + graph.centres] = counts
        return mask

    def loss(self, outputs: Tensors) -> tuple[Any, Tensors]:
        framework, batch, lower = self.lower.framework, self.batch, self.lower
        found = {**outputs, "mask": framework.beside(self._mask, batch.inputs["coord"])}
        for name in (f"{name}_redu" for name, output in lower.outputs.items() if output.intensive):
            counts = np.add.reduceat(self._mask, np.cumsum(self._atoms) - self._atoms)
            found[name] = found[name] / framework.like(counts[:, None], found[name])
        if batch.is_ragged:
            seam, found["n_node"] = f"{lower.seam}_ragged", batch.inputs["n_node"]
        else:
            seam, shape = lower.seam, [batch.frames, batch.width]
            found = {
                k: v if joining.is_per_frame(k) else v.reshape([*shape, *v.shape[1:]])
                for k, v in found.items()
            }
        with patches.COMMON_FORWARD[seam].replace(lambda *_, **__: found, on=lower.model):
            return self._answered(lambda **inputs: _call(lower.model, inputs))
