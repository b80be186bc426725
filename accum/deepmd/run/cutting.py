"""One batch in pieces, on this rank or on several, with the loss of the whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..data.batch import Tensors, cut
from ..trainers import Trainer
from .model import Question, predict

Known = dict[int, Tensors]
"""Outputs without a graph, by the first frame of their piece."""


class CutBatch:
    """`forward` and `loss` are for `backward_pieces`. `pieces` are this rank's, and lie end to end.

    `others` is called once their outputs are known, and returns those of all the other frames. Until then
    the loss gets stand-ins for them, which the engine checks against the true loss as it does its own.
    """

    def __init__(
        self,
        trainer: Trainer,
        question: Question,
        pieces: list[slice],
        before: Callable[[int, int], None],
        others: Callable[[Known], Known] = lambda _: {},
    ) -> None:
        self._trainer, self._framework, self._question = trainer, trainer.framework, question
        self._pieces, self._before, self._others = pieces, before, others
        self._start, self._stop, self._frames = pieces[0].start, pieces[-1].stop, question.batch.frames
        self.known: Known = {}
        self._whole: Tensors | None = None
        self._guess: Tensors | None = None
        self.errors: Tensors = {}

    def forward(self, piece: slice) -> Tensors:
        batch, framework = self._question.batch, self._framework
        self._before(piece.stop - piece.start, batch.width)
        inputs = cut(self._question.inputs, self._frames, piece.start, piece.stop)
        outputs = predict(self._trainer, batch.task, inputs)
        if self._whole is None:
            self.known[piece.start] = {name: value.detach() for name, value in outputs.items()}
            if piece is self._pieces[-1]:
                each = list(self.known.values())
                own = {name: framework.concat([part[name] for part in each]) for name in outputs}
                every = [
                    part for _, part in sorted({**self._others({self._start: own}), self._start: own}.items())
                ]
                self._whole = {
                    k: framework.concat([framework.like(part[k], v) for part in every])
                    for k, v in own.items()
                }
        return {name: value for name, value in outputs.items() if framework.has_graph(value)}

    def _guessed(self) -> Tensors:
        """Every frame like the first, but for the mask of atoms that count, which the inputs tell."""
        if self._guess is None:
            framework, first = self._framework, self.known[self._start]
            self._guess = {
                name: framework.concat([value[:1]] * self._frames) for name, value in first.items()
            }
            types = self._question.inputs["atype"]
            if "mask" in first and self._guess["mask"].shape == types.shape:
                counts = types >= 0
                for excluded in self._trainer.compute.excluded_types(self._question.batch.task):
                    counts = counts & (types != excluded)
                self._guess["mask"] = framework.like(counts, first["mask"])
        return self._guess

    def loss(self, joined: Tensors) -> Any:
        outputs = dict(self._whole or self._guessed())
        for name, own in joined.items():
            before = [outputs[name][: self._start]] if self._start else []
            after = [outputs[name][self._stop :]] if self._stop < self._frames else []
            outputs[name] = self._framework.concat([*before, own, *after])
        loss, self.errors = self._question.loss(outputs)
        if (share := (self._stop - self._start) / self._frames) == 1:
            return loss
        # It enters with that share of the batch's weight, but its gradient must count in full.
        return loss.detach() + (loss - loss.detach()) / share

    def evaluate(self) -> Tensors:
        """The errors, with no gradient."""
        for piece in self._pieces:
            self.forward(piece)
        self.loss({})
        return self.errors
