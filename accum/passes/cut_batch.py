"""One batch in pieces of frames or of atoms, with the loss of the whole batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .pieces import DescribedPieces
from .pooling import BatchLoss
from .potential import B, Outputs, Potential, Tensor

Combine = Callable[[Sequence[slice], Outputs], Outputs]
"""From some consecutive pieces and their outputs end to end, to what they add to the batch's outputs."""


class CutBatch:
    """`forward`, `pieces` and `loss` are for `backward_pieces`. The pieces are this rank's, end to end.

    `share` is the part of the batch that they hold. It is below 1 if ranks divide the batch.
    """

    def __init__(
        self,
        pieces: DescribedPieces,
        share: float,
        predict: Callable[[slice], Outputs],
        combine: Combine,
        guess: Callable[[Outputs], Outputs],
        loss: BatchLoss[Any],
    ) -> None:
        self.pieces, self.share, self._framework = pieces, share, loss.potential.framework
        self._predict, self._combine, self._guess, self._loss = predict, combine, guess, loss
        self._seen: dict[int, Outputs] = {}  # by the start of each piece that has run, without a graph
        self._fixed: Outputs | None = None  # the batch's outputs without a graph, or a guess at them
        self.details: Any = {}
        """Of the last call of the loss, which is the one with the true outputs."""

    @classmethod
    def of_frames(
        cls,
        potential: Potential[B],
        batch: B,
        pieces: Sequence[slice],
        predict: Callable[[slice], Outputs],
        loss: BatchLoss[Any],
    ) -> CutBatch:
        def rows(name: Hashable) -> list[int]:
            each = potential.rows(batch, str(name))
            return [int(each[piece].sum()) for piece in pieces]

        def guess(first: Outputs) -> Outputs:
            fixed = {name: value for name, value in first.items() if not potential.framework.has_graph(value)}
            return {**combine(pieces[:1], fixed), **potential.guess(batch, fixed)}

        combine, frames = partial(_among_zeros, potential, batch), len(potential.counts(batch).atoms)
        share = (pieces[-1].stop - pieces[0].start) / frames
        return cls(DescribedPieces(pieces, rows=rows), share, predict, combine, guess, loss)

    @classmethod
    def of_atoms(
        cls,
        potential: Potential[B],
        batch: B,
        pieces: Sequence[slice],
        predict: Callable[[slice], Outputs],
        combine: Combine,
        loss: BatchLoss[Any],
    ) -> CutBatch:
        why = "a frame is cut, and the loss needs the outputs of all its atoms"
        share = (pieces[-1].stop - pieces[0].start) / int(potential.counts(batch).atoms.sum())
        return cls(DescribedPieces(pieces, why_twice=why), share, predict, combine, lambda _: {}, loss)

    def added_by(self, pieces: Sequence[slice]) -> Outputs:
        """What these pieces add to the batch's outputs, without a graph. They must have run."""
        each = [self._seen[piece.start] for piece in pieces]
        return self._combine(pieces, {k: self._framework.concat([own[k] for own in each]) for k in each[0]})

    def forward(self, piece: slice) -> Outputs:
        outputs = self._predict(piece)
        if len(self._seen) < len(self.pieces):
            self._seen[piece.start] = {name: value.detach() for name, value in outputs.items()}
            if piece is self.pieces[-1]:
                self._fixed = self._loss.settle(self.added_by(self.pieces))
            elif self._fixed is None:
                self._fixed = self._guess(outputs)
        return {name: value for name, value in outputs.items() if self._framework.has_graph(value)}

    def loss(self, joined: Outputs) -> Tensor:
        own = self._loss.with_others(self._combine(self.pieces, joined))
        value, self.details = self._loss({**(self._fixed or {}), **own})
        # It enters the window with its share of the batch's weight, but its gradient must count in full.
        return value if self.share == 1 else value.detach() + (value - value.detach()) / self.share

    def predict(self) -> Outputs:
        """The outputs of the whole batch, without a graph."""
        self._fixed = {}  # no loss needs a guess
        for piece in self.pieces:
            self.forward(piece)
        return self._fixed


def _among_zeros(potential: Potential[B], batch: B, pieces: Sequence[slice], joined: Outputs) -> Outputs:
    """The outputs of those frames, with zeros for the batch's other frames."""
    framework, placed = potential.framework, {}
    for name, own in joined.items():
        rows = potential.rows(batch, name)
        before, after = (
            [framework.like(np.zeros([count, *own.shape[1:]]), own)] if count else []
            for count in (rows[: pieces[0].start].sum(), rows[pieces[-1].stop :].sum())
        )
        placed[name] = framework.concat([*before, own, *after])
    return placed
