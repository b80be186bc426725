"""Several batches in one pass, and the checks that say when that is exact."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ... import Accumulator
from ..data.batch import Batch, Tensors, stack
from ..internals import log
from ..trainers import Trainer
from . import planner
from .model import Question, predict

Strides = dict[str, list[int]]
"""For each output, and each of its axes after the first, the entries that an atom adds."""
_TOLERANCE = {"float64": 1e-11, "float32": 2e-5}
# What it costs to start an operation, and to go through a weight, in elements of an atom's tensors on one
# thread. That fits four models on both frameworks. A GPU counts as so many threads, which is a guess.
_OPERATION, _WEIGHT, _GPU = 5000, 0.25, 100


class Packer:
    def __init__(self, trainer: Trainer, acc: Accumulator) -> None:
        self._trainer, self._framework, self._acc = trainer, trainer.framework, acc
        self._strides: dict[Hashable, Strides | None] = {}
        self._overheads: dict[Hashable, float] = {}
        self._means: dict[Hashable, bool] = {}
        dtypes = {str(param.dtype).split(".")[-1] for param in trainer.inner.parameters()}
        self._tolerance = max(_TOLERANCE.get(dtype, 2e-2) for dtype in dtypes)
        self._rate = 0.37 * float(trainer.stock.lr_schedule.start_lr)  # at which no prefactor is 0 by chance

    def losses(
        self, questions: Sequence[Question], strides: Strides | None = None
    ) -> list[tuple[Any, Tensors]]:
        """Each batch's loss and errors, from one pass."""
        first, widest = questions[0], max(question.batch.width for question in questions)
        outputs = predict(
            self._trainer, first.batch.task, stack(self._framework, [q.inputs for q in questions])
        )
        strides, results, start = strides or self._strides.get(first.kind) or {}, [], 0
        for question in questions:
            stop, padding = start + question.batch.frames, widest - question.batch.width
            own = {
                name: self._framework.crop(
                    value, start, stop, [padding * s for s in strides[name]] if padding else []
                )
                for name, value in outputs.items()
            }
            results.append(question.loss(own))
            start = stop
        return results

    def is_a_mean(self, batch: Batch) -> bool:
        """Whether the loss of `batch` is the mean of those of the like batches that it joins."""
        key = batch.task, batch.found
        if key not in self._means:
            whole, *each = (
                Question(self._trainer, batch.some(*r), self._rate) for r in ((0, 2), (0, 1), (1, 2))
            )
            if whole.changes_inputs:
                self._means[key] = False
                return False
            outputs = predict(self._trainer, batch.task, whole.inputs)
            size, crop = each[0].batch.frames, self._framework.crop
            parts = [{k: crop(v, i * size, (i + 1) * size, []) for k, v in outputs.items()} for i in (0, 1)]
            losses = [q.loss(own)[0] for q, own in zip((whole, *each), (outputs, *parts), strict=True)]
            joined, first, second = (float(loss.item()) for loss in losses)
            if not 0 < joined < math.inf:
                return False  # and these batches tell nothing
            exact = 1e-13 if str(losses[0].dtype).endswith("64") else 1e-6
            self._means[key] = math.isclose(joined, (first + second) / 2, rel_tol=exact)
        return self._means[key]

    def pads(self, questions: Sequence[Question]) -> bool:
        """Whether batches of this kind may be padded to one width. A frame of two widths shows it, once."""
        kind = questions[0].kind
        if kind not in self._strides:
            pair = min(questions, key=lambda q: q.batch.width), max(questions, key=lambda q: q.batch.width)
            if pair[0].batch.width == pair[1].batch.width:
                return False
            with self._acc.paused():
                self._try_padding(
                    kind, [Question(self._trainer, q.batch.cut(0, 1), self._rate) for q in pair]
                )
        return self._strides.get(kind) is not None

    def overhead(self, kind: Hashable) -> float:
        """What a pass costs beyond its atoms, in atoms: some 250 for a tiny model, and 15 for a large one."""
        return self._overheads.get(kind, planner.PASS)

    def _size_up(self, kind: Hashable, pair: list[Question]) -> None:
        """From the tensors that a pass keeps for its backward. A clock would plan each run differently."""
        narrow: list[int] = []
        wide: list[int] = []
        try:
            for question, sizes in zip(pair, (narrow, wide), strict=True):
                with self._framework.noting_saved(sizes):
                    predict(self._trainer, question.batch.task, question.inputs)
        except Exception as error:  # the hooks are the cause: the same passes have just run without them
            if self._framework.is_out_of_memory(error):
                raise
            log.info("accum: packing for a model of middling size, as this one cannot be sized up: %s", error)
            return
        least, most = (question.batch.width for question in pair)
        if (per_atom := (sum(wide) - sum(narrow)) / (most - least)) > 0:
            threads = _GPU if self._framework.on_gpu() else self._framework.threads()
            weights = max(0.0, sum(narrow) - least * per_atom)
            self._overheads[kind] = (_OPERATION * threads * len(narrow) + _WEIGHT * weights) / per_atom

    def _outcome(self, losses: list[Any]) -> Any:
        """The losses, and the gradient of their sum."""
        params, numpy = list(self._trainer.inner.parameters()), self._framework.numpy
        (losses[0] + losses[1]).backward()
        found = [[numpy(loss) for loss in losses], [numpy(p.grad) for p in params if p.grad is not None]]
        outcome = [np.concatenate([np.zeros(0), *map(np.ravel, parts)]) for parts in found]
        self._framework.clear_gradients(params)
        return outcome

    def _try_padding(self, kind: Hashable, pair: list[Question]) -> None:
        task, padding = pair[0].batch.task, pair[1].batch.width - pair[0].batch.width
        alone = [predict(self._trainer, task, question.inputs) for question in pair]
        strides = {
            name: [
                (wide - narrow) // padding
                for narrow, wide in zip(value.shape, alone[1][name].shape, strict=True)
            ][1:]
            for name, value in alone[0].items()
        }
        expected = self._outcome([question.loss(own)[0] for question, own in zip(pair, alone, strict=True)])
        if not all(np.isfinite(part).all() and part.any() for part in expected):
            return  # these frames tell nothing
        try:
            got = self._outcome([loss for loss, _ in self.losses(pair, strides)])
            error = max(
                float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(got, expected, strict=True)
            )
            fault = (
                ""
                if error <= self._tolerance and np.isfinite(got[1]).all()
                else f"it changes the result by {error:.0e}"
            )
        except Exception as refusal:  # that the model cannot take padding is one answer to the question
            if self._framework.is_out_of_memory(refusal):
                raise
            fault = f"{type(refusal).__name__}: {' '.join(str(refusal).split())[:100]}"
        self._strides[kind] = None if fault else strides
        if fault:
            log.warning(
                "accum: this model cannot be padded (%s), so only frames of one size share a pass.", fault
            )
        else:
            self._size_up(kind, pair)
