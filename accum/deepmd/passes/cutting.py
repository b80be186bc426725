"""One batch in pieces of frames or of atoms, on this rank or on several, with the loss of the whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ...passes.pieces import DescribedPieces
from ...passes.splitting import Items as Piece
from ...plan import graphs
from ...plan.graphs import Indices
from ..data.batch import Tensors
from . import joining
from .lower import Rows
from .questions import GraphQuestion, Question

Pass = Callable[[Question, int, int | None], AbstractContextManager[Any]]
"""The context of a pass, given its atoms and, if it holds one whole frame and no more, that frame."""


class _OfFrames:
    def __init__(self, question: Question, pieces: Sequence[slice], running: Pass) -> None:
        self._question, self._running, self._framework = question, running, question.trainer.framework
        atoms, self.items = question.batch.atoms, question.batch.frames
        self.pieces = [Piece(frames, sum(atoms[frames])) for frames in pieces]

    def outputs(self, piece: Piece) -> Tensors:
        question, frames = self._question, piece.items
        only = frames.start if frames.stop - frames.start == 1 else None
        with self._running(question, sum(question.sizes[frames]), only):
            return question.outputs([(question, frames)])[0]

    def placed(self, pieces: Sequence[Piece], joined: Tensors) -> Tensors:
        """With zeros for the other frames."""
        framework, start, stop = self._framework, pieces[0].items.start, pieces[-1].items.stop

        def place(name: str, own: Any) -> Any:
            before, after, every = (self._question.rows(name, frames) for frames in (start, stop, self.items))
            ends = [
                [framework.like(np.zeros([rows, *own.shape[1:]]), own)] if rows else []
                for rows in (before, every - after)
            ]
            return framework.concat([*ends[0], own, *ends[1]])

        return {name: place(name, own) for name, own in joined.items()}


class _OfAtoms:
    def __init__(self, question: GraphQuestion, pieces: Sequence[slice], running: Pass) -> None:
        self._question, self._running = question, running
        self._graph, self._extras = question.joined([(question, slice(0, question.batch.frames))])
        self._places: dict[int, tuple[Indices, Indices]] = {}
        self.items = len(self._graph.table)
        self.pieces: list[Piece] = DescribedPieces(
            [Piece(atoms, atoms.stop - atoms.start) for atoms in pieces],
            "a frame is cut, and the loss needs the outputs of all its atoms",
        )

    def outputs(self, piece: Piece) -> Tensors:
        centres = np.arange(piece.items.start, piece.items.stop)
        with self._running(self._question, piece.size, None):
            rows = self._question.run(graphs.piece(self._graph, centres), self._extras)
        self._places[piece.items.start] = rows.centres, rows.reached
        return rows.values

    def placed(self, pieces: Sequence[Piece], joined: Tensors) -> Tensors:
        """What these atoms add to the batch's outputs."""
        places = zip(*(self._places[piece.items.start] for piece in pieces), strict=True)
        return joining.summed(self._question.lower, Rows(joined, *map(np.concatenate, places)), self._extras)


class CutBatch:
    """`forward`, `pieces` and `loss` are for `backward_pieces`. The pieces are this rank's, end to end.

    `others` is called with what they add to the outputs, and returns what all other pieces add. Until then
    the loss gets zeros for those, which the engine checks against the true loss as it does its own.
    """

    def __init__(
        self,
        question: Question,
        pieces: Sequence[slice],
        in_atoms: bool,
        running: Pass,
        others: Callable[[Tensors], Tensors] = lambda _: {},
    ) -> None:
        self._question, self._others, self._framework = question, others, question.trainer.framework
        self._cut = (
            _OfAtoms(question, pieces, running)
            if in_atoms and isinstance(question, GraphQuestion)
            else _OfFrames(question, pieces, running)
        )
        self.pieces = self._cut.pieces
        self.share = (pieces[-1].stop - pieces[0].start) / self._cut.items
        """Of the batch, that these pieces hold."""
        self._known: dict[int, Tensors] = {}
        self._rest: Tensors = {}
        self._fixed: Tensors | None = None  # all the outputs without their graph, or a guess at them
        self.errors: Tensors = {}

    def added_by(self, pieces: Sequence[Piece]) -> Tensors:
        """Without a graph. They must have run."""
        each = [self._known[piece.items.start] for piece in pieces]
        return self._cut.placed(
            pieces, {k: self._framework.concat([own[k] for own in each]) for k in each[0]}
        )

    def _with_rest(self, own: Tensors) -> Tensors:
        return {name: value + self._rest[name] if self._rest else value for name, value in own.items()}

    def forward(self, piece: Piece) -> Tensors:
        outputs, framework = self._cut.outputs(piece), self._framework
        if len(self._known) < len(self.pieces):
            self._known[piece.items.start] = known = {name: value.detach() for name, value in outputs.items()}
            if piece is self.pieces[-1]:
                own = self.added_by(self.pieces)
                self._rest = {name: framework.like(v, own[name]) for name, v in self._others(own).items()}
                self._fixed = self._with_rest(own)
            elif self._fixed is None:
                self._fixed = self._question.guess(known)
        return {name: value for name, value in outputs.items() if framework.has_graph(value)}

    def loss(self, joined: Tensors) -> Any:
        own = self._with_rest(self._cut.placed(self.pieces, joined))
        loss, self.errors = self._question.loss({**(self._fixed or {}), **own})
        # It enters with its share of the batch's weight, but its gradient must count in full.
        return loss if self.share == 1 else loss.detach() + (loss - loss.detach()) / self.share

    def evaluate(self) -> Any:
        """The loss, with no gradient."""
        for piece in self.pieces:
            self.forward(piece)
        return self.loss({})
