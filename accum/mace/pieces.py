"""A batch's passes: pieces of whole frames, and a frame that does not fit with its layers in pieces."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from mace.tools.torch_geometric import Batch, Data

from ..backends import device_of
from ..passes.executor import Executor
from ..plan import passes
from . import layers

log = logging.getLogger("accum")

T = TypeVar("T")
Call = Callable[[Any, dict[str, Any]], dict[str, Any]]
"""From a model and its input to the outputs that are used."""

# What MACE's losses and metrics read from the model. Each has a row for every frame or for every atom.
PREDICTIONS = ("energy", "forces", "virials", "stress", "dipole", "polarizability", "magforces")
_EDGES_AN_ATOM = 10  # an atom's own tensors take about the memory of so many edges
_FIRST_TRIAL = 16  # atoms
_OF_EDGES = ("shifts", "unit_shifts")


class Piece(NamedTuple):
    """Consecutive frames of a batch. The counts also tell `backward_pieces` how many rows to expect."""

    where: slice
    frames: int
    atoms: int


class Passes:
    """Those of one model in one use. `max_frames` bounds a piece beside `max_atoms`."""

    def __init__(
        self, model: Any, use: str, max_atoms: int | str | None, max_frames: float, readers: int
    ) -> None:
        self._model, self._use, self._max_frames = bare(model), use, max_frames
        self._executor = Executor(device_of(self._model), max_atoms, "--max_atoms", readers)
        self._cuttable = layers.cuttable(self._model)
        self._edges_of_an_atom = 0.0  # in the first batch
        self._said: set[str] = set()

    def run(
        self,
        model: Any,
        batch: Batch,
        call: Call,
        work: Callable[[Callable[[Piece], dict[str, Any]], list[Piece]], T],
        undo: Callable[[], object] = lambda: None,
    ) -> T:
        """`work(forward, pieces)`, begun again after `undo()` if a piece does not fit.

        `model` may be a wrapper of the one that this was made for.
        """
        executor, atoms = self._executor, batch.ptr.diff().cpu().numpy()
        sizes = self._sizes(batch, atoms) if executor.limit.auto else atoms
        groups = passes.cut(np.ones(len(atoms)), self._max_frames)

        def forward(piece: Piece) -> dict[str, Any]:
            inner = self._starting(float(sizes[piece.where].sum()), piece)
            with layers.in_layers(self._model, inner) if inner < piece.atoms else nullcontext():
                return call(model, frames_of(batch, piece.where).to_dict())

        def attempt() -> T:
            cuts = [where for group in groups for where in executor.limit.cut(sizes, group)]
            return work(forward, [Piece(at, at.stop - at.start, int(atoms[at].sum())) for at in cuts])

        with electrostatics(self._model, is_periodic(batch)):
            needed = max(sizes[group].sum() for group in groups)
            executor.size_up(partial(self._trial, batch, atoms, sizes, call), _FIRST_TRIAL, needed)
            self._say("limit", f"{self._use} with {executor.describe('atoms')}")
            return executor.run(attempt, undo)

    def finished(self) -> None:
        """No piece is to blame for a lack of memory from here on."""
        self._executor.finished()

    def _sizes(self, batch: Batch, atoms: Any) -> Any:
        """Memory follows edges, so "auto" counts in atoms with as many edges as those of the first batch."""
        edges = np.diff(batch.__slices__["edge_index"]) + _EDGES_AN_ATOM * atoms
        self._edges_of_an_atom = self._edges_of_an_atom or edges.sum() / atoms.sum()
        return edges / self._edges_of_an_atom

    def _starting(self, size: float, piece: Piece) -> int:
        """How many of the piece's atoms run at a time."""
        limit, inner, least = self._executor.limit, piece.atoms, ""
        if piece.frames == 1 and self._cuttable and size > limit.fits:
            inner = max(math.floor(limit.best * piece.atoms / size), 1)
            self._say("cut", f"a frame of {piece.atoms} atoms runs its layers on {inner} at a time")
        if piece.frames == 1 and (inner == 1 or not self._cuttable):
            how = "even with its layers in pieces" if self._cuttable else "and this model cannot be cut"
            least = (
                f"One frame of {piece.atoms} atoms does not fit in memory, {how}. Use a smaller model or "
                "--r_max, or a device with more memory."
            )
        self._executor.starting(size * inner / piece.atoms, least)
        return inner

    def _trial(self, batch: Batch, atoms: Any, sizes: Any, call: Call, most: float) -> float:
        largest = int(sizes.argmax())
        where = next(at for at in passes.cut(sizes, most) if largest < at.stop)
        sample = frames_of(batch, where)
        if sizes[where].sum() > most:
            count = max(math.floor(atoms[largest] * most / sizes[largest]), _FIRST_TRIAL)
            sample = _part_of_a_frame(sample, count) if count < atoms[largest] else sample
        size = (sample.num_edges + _EDGES_AN_ATOM * sample.num_nodes) / self._edges_of_an_atom
        self._executor.starting(size)
        outputs = call(self._model, sample.to_dict()).values()
        if roots := [output.sum() for output in outputs if output is not None and output.requires_grad]:
            trained = [param for param in self._model.parameters() if param.requires_grad]
            torch.autograd.grad(roots, trained, allow_unused=True)
        return size

    def _say(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.info("accum: %s.", text)


def frames_of(batch: Batch, where: slice | list[int]) -> Batch:
    if where == slice(0, batch.num_graphs):
        return batch
    batch.__data_class__ = Data  # MACE's own class cannot be built empty, which taking a batch apart needs
    return Batch.from_data_list(batch.index_select(where)).to(batch.ptr.device)


def _part_of_a_frame(frame: Batch, count: int) -> Batch:
    """The first `count` atoms with as many edges as they have. It costs what they do, and means nothing."""
    frame.__data_class__ = Data
    part, heard = frame.get_example(0), frame.edge_index[1] < count
    for key, value in part:
        if key == "edge_index":
            senders, receivers = value[:, heard]
            part[key] = torch.stack([(receivers + 1 + senders % (count - 1)) % count, receivers])
        elif key in _OF_EDGES:
            part[key] = value[heard]
        elif isinstance(value, torch.Tensor) and value.shape[:1] == (frame.num_nodes,):
            part[key] = value[:count]
    part.num_nodes = count
    return Batch.from_data_list([part]).to(frame.ptr.device)


def is_periodic(batch: Batch) -> bool:
    return batch["pbc"] is not None and bool(batch.pbc.any())


@contextmanager
def electrostatics(model: Any, periodic: bool) -> Iterator[None]:
    """Make PolarMACE treat each piece as it would the whole batch.

    It sums a molecule's electrostatics in real space, unless any frame beside it is periodic.
    """
    if getattr(model, "pbc_handling", None) != "auto" or not periodic:
        yield
        return
    model.set_electrostatic_pbcs("mixed_periodic")
    try:
        yield
    finally:
        model.set_electrostatic_pbcs("auto")


def bare(model: Any) -> Any:
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
