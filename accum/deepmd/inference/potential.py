"""A DeePMD-kit model by itself, without a trainer, as accum's passes see it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...passes.cut_layers import Layer
from ...passes.potential import AtomPieces, Counts, Integers, Outputs, Potential
from ...plan import graphs
from ...plan.graphs import NOBODY, Graph
from ..data import neighbours
from ..data.batch import Tensors, is_tensor
from ..data.neighbours import Reach, TiedGraph
from ..passes import joining
from ..passes.batches import GraphPieces
from ..passes.lower import Extras, Lower, Rows
from ..passes.potential import SEARCH_BYTES, cuttable_layers

Array = NDArray[Any]
Arrays = dict[str, Array]
OF_ATOMS = ("coord", "atype", "aparam", "spin")
"""The inputs whose second axis is the atoms. The others are "box", "fparam" and "charge_spin"."""
_SORT_BYTES = 24  # that DeePMD-kit takes for each pair of atoms, to sort a list of neighbours by type


class Request(NamedTuple):
    """What a caller wants to know of some frames."""

    names: Sequence[str]
    """DeePMD-kit's inner names of the outputs, such as "energy_redu" and "energy_derv_r"."""
    stock: Callable[[Arrays], Sequence[Array]]
    """DeePMD-kit's own way to those outputs, with its own search for neighbours."""
    is_one_frame: bool = False
    """Whether the caller has only one frame, as in molecular dynamics."""


@dataclasses.dataclass(frozen=True)
class Frames:
    """Frames of equal width. Every array has them along its first axis."""

    potential: ModelPotential
    request: Request
    arrays: Arrays
    counts: Counts
    graphs: Callable[[], Sequence[Graph]]
    """It searches when it is first called, which is never if DeePMD-kit runs the frames itself."""
    by_stock: bool = False
    sample: Graph | None = None

    @property
    def lower(self) -> Lower:
        assert self.potential.lower is not None
        return self.potential.lower

    def joined(self) -> tuple[Graph, Extras]:
        (frames, width), like = self.arrays["atype"].shape, self.potential.like
        rows = {"fparam": frames, "charge_spin": frames, "aparam": frames * width}
        given = {
            name: self.lower.framework.like(self.arrays[name].reshape(count, -1).copy(), like)
            for name, count in rows.items()
            if name in self.arrays
        }
        atomic_virial = any(name.endswith("_derv_c") for name in self.request.names)
        extras = Extras(like, np.arange(frames + 1) * width, **given, atomic_virial=atomic_virial)
        return graphs.join(self.graphs(), [width] * frames), extras

    def run(self, graph: Graph, extras: Extras) -> Rows:
        """A sample keeps its graph in any case, since the tensors that it saves tell what a pass takes."""
        derivatives = any("_derv_" in name for name in self.request.names)
        with (
            nullcontext()
            if derivatives or self.potential.is_measuring
            else self.lower.framework.lib.no_grad()
        ):
            return self.lower.run(graph, extras, derivatives)

    def completed(self, sums: Tensors) -> Tensors:
        """With the mask of the atoms that count, and with means where the model gives those for a frame."""
        lower, types, like = self.lower, self.arrays["atype"], self.potential.like
        mask = (types >= 0) & ~np.isin(types, lower.model.atomic_model.atom_exclude_types or [])
        outputs = {**sums, "mask": lower.framework.like(mask.ravel().astype(float), like)}
        for name in (f"{name}_redu" for name, output in lower.outputs.items() if output.intensive):
            outputs[name] = sums[name] / lower.framework.like(mask.sum(1, keepdims=True), sums[name])
        return {name: outputs[name] for name in self.request.names if name in outputs}


class _Pieces(GraphPieces):
    def __init__(self, frames: Frames) -> None:
        super().__init__(frames)
        self._frames = frames

    def combine(self, pieces: Sequence[slice], joined: Tensors) -> Tensors:
        return self._frames.completed(super().combine(pieces, joined))


class ModelPotential(Potential[Frames]):
    """Without a `lower` interface, DeePMD-kit runs every pass itself, and only the layers can be cut.

    `searches_linearly` says whether DeePMD-kit's own search for one frame's neighbours takes linear memory.
    """

    def __init__(self, model: Any, lower: Lower | None, searches_linearly: bool) -> None:
        from deepmd.env import GLOBAL_NP_FLOAT_PRECISION

        super().__init__(model)
        self.lower, self.is_measuring, self._searches_linearly = lower, False, searches_linearly
        self.reach = lower.reach if lower else Reach(model.get_rcut(), None, True, ())
        self._layers = cuttable_layers(model)
        self._precision = GLOBAL_NP_FLOAT_PRECISION
        weight = next(filter(is_tensor, model.state_dict().values()))
        self.like = self.framework.beside(np.zeros(1, self._precision), weight)
        """A tensor of the coordinates' dtype and device."""

    def _search(self, arrays: Arrays) -> list[Graph] | None:
        places = {name: arrays[name].astype(self._precision) for name in ("coord", "box") if name in arrays}
        found = neighbours.of_batch({**arrays, **places}, self.reach)
        return [graph for graph in found if graph] if all(found) else None

    def prepare(self, request: Request, arrays: Arrays, counts: Counts | None = None) -> Frames | None:
        """None if a frame cannot be searched. With `counts`, no search is made until a pass needs one."""
        search = functools.cache(lambda: self._search(arrays) or [])
        if counts is None and not search():
            return None
        frames = Frames(self, request, arrays, counts or self._count(search()), search)
        return frames if self.lower else self._for_stock(frames)

    def _count(self, found: Sequence[Graph]) -> Counts:
        if self.lower:
            return self.lower.counts(found)
        each = [np.count_nonzero(graph.table != NOBODY, axis=1) for graph in found]
        return Counts(*np.array([(len(own), own.sum(), own.max()) for own in each]).T)

    def _for_stock(self, frames: Frames) -> Frames:
        count, width = frames.arrays["atype"].shape
        each = SEARCH_BYTES * (27 if "box" in frames.arrays else 1)
        if self._searches_linearly and (count == 1 or not self.lower):
            each = 0 if self.reach.mixed else _SORT_BYTES
        counts = frames.counts._replace(extra_bytes=np.full(count, each * width**2))
        return dataclasses.replace(frames, counts=counts, by_stock=True)

    def quicker_form(self, batch: Frames) -> Frames | None:
        """DeePMD-kit's own code may be compiled. Where neighbours tie for a place, it also chooses its own."""
        if batch.request.is_one_frame or any(isinstance(graph, TiedGraph) for graph in batch.graphs()):
            return self._for_stock(batch)
        return None

    def counts(self, batch: Frames) -> Counts:
        return batch.counts

    def take(self, batch: Frames, frames: slice) -> Frames:
        arrays = {name: values[frames] for name, values in batch.arrays.items()}
        return dataclasses.replace(
            batch, arrays=arrays, counts=batch.counts.of(frames), graphs=lambda: batch.graphs()[frames]
        )

    def sample(self, batch: Frames, frame: int, atoms: int) -> Frames:
        """A piece of the frame's graph, or for DeePMD-kit's own search, the atoms nearest to its middle."""
        one = self.take(batch, slice(frame, frame + 1))
        if self.lower:
            piece = graphs.piece(one.graphs()[0], np.arange(atoms))
            return dataclasses.replace(one, counts=self.lower.counts([piece]), sample=piece)
        real = np.flatnonzero(one.arrays["atype"][0] >= 0)
        coord = one.arrays["coord"][0, real]
        near = real[np.linalg.norm(coord - np.median(coord, axis=0), axis=1).argsort()[:atoms]]
        arrays = {k: v[:, near] if k in OF_ATOMS else v for k, v in one.arrays.items() if k != "box"}
        return self.prepare(one.request, arrays) or one

    def predict(self, batch: Frames) -> Outputs:
        if batch.by_stock:
            count, found = len(batch.arrays["atype"]), batch.request.stock(batch.arrays)
            tensors = (self.framework.tensor(np.reshape(each, [count, -1])) for each in found)
            return dict(zip(batch.request.names, tensors, strict=True))
        graph, extras = batch.joined()
        if batch.sample:
            return batch.run(batch.sample, extras).values
        return batch.completed(joining.summed(batch.lower, batch.run(graph, extras), extras))

    def rows(self, batch: Frames, name: str) -> Integers:
        count, width = batch.arrays["atype"].shape
        return np.full(count, 1 if batch.by_stock or joining.is_per_frame(name) else width)

    def layers(self, batch: Frames) -> Sequence[Layer]:
        return self._layers

    def is_local(self, batch: Frames) -> bool:
        return self.lower is not None and self.lower.is_local

    def atom_pieces(self, batch: Frames) -> AtomPieces:
        return _Pieces(batch)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        self.is_measuring = True
        try:
            yield
        finally:
            self.is_measuring = False
