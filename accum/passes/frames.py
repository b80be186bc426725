"""A batch of graphs in pieces of whole frames, and a frame that does not fit with its layers in pieces."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..plan import passes
from .executor import Executor

T = TypeVar("T")
Counts = NDArray[np.integer[Any]]
_EDGES_AN_ATOM = 10  # an atom's own tensors take about the memory of so many edges
_FIRST_TRIAL = 16  # atoms


class Frames(NamedTuple):
    """Consecutive ones of a batch. The counts also tell `backward_pieces` how many rows to expect."""

    where: slice
    frames: int
    atoms: int
    edges: int


class Graphs(NamedTuple):
    """A trainer's batch, and how its model runs on it."""

    atoms: Counts
    edges: Counts
    forward: Callable[[slice, int | None], Any]
    """On those frames, with the layers on so many atoms at a time if that is given."""
    trial: Callable[[slice, int | None], tuple[int, int]]
    """Forward and backward, on those frames or so many atoms of one. It returns the atoms and the edges."""


class FramePasses:
    """Those of one model in one `use`. It is `cuttable` if its layers can run in pieces."""

    def __init__(self, executor: Executor, cuttable: bool, use: str, say: Callable[[str], object]) -> None:
        self._executor, self._cuttable, self._use, self._say = executor, cuttable, use, say
        self._edges_of_an_atom = 0.0  # in the first batch
        self._said: set[str] = set()

    def run(
        self,
        graphs: Graphs,
        work: Callable[[Callable[[Frames], Any], list[Frames]], T],
        undo: Callable[[], object] = lambda: None,
        most_frames: float = math.inf,
    ) -> T:
        """`work(forward, pieces)`, begun again after `undo()` if a piece does not fit."""
        executor, atoms, edges = self._executor, graphs.atoms, graphs.edges
        self._edges_of_an_atom = self._edges_of_an_atom or edges.sum() / atoms.sum() + _EDGES_AN_ATOM
        sizes = self._size(atoms, edges) if executor.limit.auto else atoms
        groups = passes.cut(np.ones(len(atoms)), most_frames)

        def forward(piece: Frames) -> Any:
            inner = self._starting(float(sizes[piece.where].sum()), piece)
            return graphs.forward(piece.where, inner if inner < piece.atoms else None)

        def attempt() -> T:
            cuts = [at for group in groups for at in executor.limit.cut(sizes, group)]
            counts = ((at.stop - at.start, int(atoms[at].sum()), int(edges[at].sum())) for at in cuts)
            return work(forward, [Frames(at, *own) for at, own in zip(cuts, counts, strict=True)])

        needed = max(sizes[group].sum() for group in groups)
        executor.size_up(partial(self._trial, graphs, sizes), _FIRST_TRIAL, needed)
        self._say_once("limit", f"{self._use} with {executor.describe('atoms')}")
        return executor.run(attempt, undo)

    def finished(self) -> None:
        """No piece is to blame for a lack of memory from here on."""
        self._executor.finished()

    def _size(self, atoms: Any, edges: Any) -> Any:
        """Memory follows edges, so "auto" counts in atoms with as many edges as those of the first batch."""
        return (edges + _EDGES_AN_ATOM * atoms) / self._edges_of_an_atom

    def _starting(self, size: float, piece: Frames) -> int:
        """How many of the piece's atoms run at a time."""
        limit, inner, least = self._executor.limit, piece.atoms, ""
        if piece.frames == 1 and size > limit.fits:
            inner = max(math.floor(limit.best * piece.atoms / size), 1) if self._cuttable else inner
            how = (
                f"runs its layers on {inner} at a time" if self._cuttable else "runs whole: it cannot be cut"
            )
            self._say_once("cut", f"a frame of {piece.atoms} atoms {how}")
        if piece.frames == 1 and (inner == 1 or not self._cuttable):
            how = "even with its layers in pieces" if self._cuttable else "and this model cannot be cut"
            least = (
                f"One frame of {piece.atoms} atoms does not fit in memory, {how}. Use a smaller model or "
                "r_max, or a device with more memory."
            )
        self._executor.starting(size * inner / piece.atoms, least)
        return inner

    def _trial(self, graphs: Graphs, sizes: Any, most: float) -> float:
        largest = int(sizes.argmax())
        at = next(at for at in passes.cut(sizes, most) if largest < at.stop)
        count = max(math.floor(graphs.atoms[largest] * most / sizes[largest]), 2)
        self._executor.starting(min(sizes[at].sum(), most))
        return self._size(*graphs.trial(at, count if count < graphs.atoms[largest] else None))

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(f"accum: {text}.")
