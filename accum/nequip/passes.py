"""A batch's passes: pieces of whole frames, and a frame that does not fit with its layers in pieces."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import torch
from nequip.data import AtomicDataDict as Keys

from ..backends import device_of
from ..passes.executor import Executor
from ..plan import passes
from .batches import Batch, Data, kind_of
from .layers import Layers, name_of

log = logging.getLogger("accum")

T = TypeVar("T")
Model = Callable[[Data], Data]

_EDGES_AN_ATOM = 10  # an atom's own tensors take about the memory of so many edges
_FIRST_TRIAL = 16  # atoms
_INNER = {Keys.NODE_FEATURES_KEY, Keys.NODE_ATTRS_KEY, Keys.FEATURE_NORM_FACTOR_KEY}
_NAME_THEIR_FIELD = {"BaseModifier", "PerAtomModifier", "MappedFieldModifier"}


class Piece(NamedTuple):
    """Consecutive frames of a batch. The counts also tell `backward_pieces` how many rows to expect."""

    where: slice
    frames: int
    atoms: int
    edges: int


class Passes:
    """Those of one module in one use. `managers` are the `MetricsManager`s that read the outputs."""

    def __init__(self, module: Any, managers: Iterable[Any], use: str, max_atoms: int | str | None) -> None:
        self._module, self._use = module, use
        self._executor = Executor(device_of(module), max_atoms, "max_atoms")
        self._inputs = {field for model in module.model.values() for field in model.model_input_fields}
        fields = [entry.field for each in managers if each is not None for entry in each.entries.values()]
        self._named = {field.field for field in fields if name_of(field) in _NAME_THEIR_FIELD}
        self._keeps_all = any(name_of(field) not in _NAME_THEIR_FIELD for field in fields)
        self._layers = Layers(module.model, whole=self._keeps_all or any(map(_is_inner, self._named)))
        self._edges_of_an_atom = 0.0  # in the first batch
        self._said: set[str] = set()

    def run(self, model: Model, batch: Batch, work: Callable[[Callable[[Piece], Data], list[Piece]], T]) -> T:
        """`work(forward, pieces)`, begun again if a piece does not fit."""
        executor = self._executor
        sizes = self._sizes(batch) if executor.limit.auto else batch.atoms

        def forward(piece: Piece) -> Data:
            inner = self._starting(float(sizes[piece.where].sum()), piece)
            with self._layers.cut(inner) if inner < piece.atoms else nullcontext():
                output = model((data := batch.frames(piece.where)).copy())
            # A compiled model also hands the labels back, but not for a single frame.
            return {k: value for k, value in output.items() if k in self._inputs or value is not data.get(k)}

        def attempt() -> T:
            if (size := float(sizes.sum())) <= executor.limit.fits:
                return whole(size, Piece(slice(0, len(sizes)), len(sizes), *counts(slice(None))))
            cuts = executor.limit.cut(sizes)
            return work(forward, [Piece(at, at.stop - at.start, *counts(at)) for at in cuts])

        def whole(size: float, piece: Piece) -> T:
            """The executor hears of it only if it fails, since tending the heap would slow it by a tenth."""
            try:
                return work(lambda _: model(batch.frames(piece.where)), [piece])
            except Exception:
                self._starting(size, piece)
                raise

        def counts(where: slice) -> tuple[int, int]:
            return int(batch.atoms[where].sum()), int(batch.edges[where].sum())

        executor.size_up(partial(self._trial, model, batch, sizes), _FIRST_TRIAL, sizes.sum())
        self._say("limit", f"{self._use} with {executor.describe('atoms')}")
        return executor.run(attempt)

    def predictions(self, output: Data) -> Data:
        """What is joined over the pieces. The model's inner features are left out, unless they are read."""
        return {
            field: value
            for field, value in output.items()
            if kind_of(field) and field not in self._inputs and value.is_floating_point()
            if (self._keeps_all or field in self._named or not _is_inner(field))
            and (value.numel() or kind_of(field) == "edge")  # without a cell, the stress is empty
        }

    def output(self, batch: Batch, predictions: Data) -> Data:
        """As the model would return it for the whole batch."""
        return {**{field: v for field, v in batch.data.items() if field in self._inputs}, **predictions}

    def _sizes(self, batch: Batch) -> Any:
        """Memory follows edges, so "auto" counts in atoms with as many edges as those of the first batch."""
        edges = batch.edges + _EDGES_AN_ATOM * batch.atoms
        self._edges_of_an_atom = self._edges_of_an_atom or edges.sum() / batch.atoms.sum()
        return edges / self._edges_of_an_atom

    def _starting(self, size: float, piece: Piece) -> int:
        """How many of the piece's atoms run at a time."""
        limit, inner, least = self._executor.limit, piece.atoms, ""
        if piece.frames == 1 and size > limit.fits:
            if self._layers:
                inner = max(math.floor(limit.best * piece.atoms / size), 1)
            how = f"runs its layers on {inner} at a time" if self._layers else "runs whole: it cannot be cut"
            self._say("cut", f"a frame of {piece.atoms} atoms {how}")
        if piece.frames == 1 and (inner == 1 or not self._layers):
            how = "even with its layers in pieces" if self._layers else "and this model cannot be cut"
            least = (
                f"One frame of {piece.atoms} atoms does not fit in memory, {how}. Use a smaller model or "
                "r_max, or a device with more memory."
            )
        self._executor.starting(size * inner / piece.atoms, least)
        return inner

    def _trial(self, model: Model, batch: Batch, sizes: Any, most: float) -> float:
        largest = int(sizes.argmax())
        count = max(math.floor(batch.atoms[largest] * most / sizes[largest]), 2)
        if count < batch.atoms[largest]:
            sample = batch.sample(largest, count)
        else:
            sample = batch.frames(next(at for at in passes.cut(sizes, most) if largest < at.stop))
        size = (Keys.num_edges(sample) + _EDGES_AN_ATOM * Keys.num_nodes(sample)) / self._edges_of_an_atom
        self._executor.starting(size)
        with ExitStack() as undo:  # a trial must not be what NequIP traces and compiles
            for each in self._module.model.values():
                if each.is_compile_graph_model:
                    eager: Any = super(type(each), each)
                    undo.enter_context(patch.object(each, "forward", eager.forward))
            outputs = self.predictions(model(sample)).values()
        if self._module.training and (roots := [value.sum() for value in outputs if value.requires_grad]):
            trained = [param for param in self._module.parameters() if param.requires_grad]
            torch.autograd.grad(roots, trained, allow_unused=True)
        return size

    def _say(self, topic: str, text: str) -> None:
        if topic not in self._said and self._module.global_rank == 0:
            self._said.add(topic)
            log.info("accum: %s.", text)


def _is_inner(field: str) -> bool:
    return field in _INNER or kind_of(field) == "edge"
