"""Notices what others do to Paddle's gradients. Each way of changing one leaves a different trace."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import paddle

from ..base import Grads
from .scalars import Parts, ops

_WITNESS = 4096
_HOLDS_MEMORY = paddle.Tensor._is_initialized
Bell = set[bool]
"""Filled whenever a backward pass adds to its parameter, which bumps no version."""


def bell_of(param: paddle.Tensor) -> Bell:
    """The hook cannot be removed, so a parameter gets one for life. A copy has the note, but no hook."""
    owner, bell = vars(param).get("_accum_bell", (None, None))
    if owner != id(param):
        vars(param)["_accum_bell"] = id(param), (bell := set())
        param._register_backward_hook(functools.partial(bell.add, True))
    return bell


def _stamps(grads: Sequence[paddle.Tensor]) -> list[tuple[int, int] | None]:
    """What a backward pass leaves alone: most edits bump the version, and a clear brings new memory."""
    return [None if grad is None else (grad.inplace_version, grad.data_ptr()) for grad in grads]


class PaddleWatch:
    """Assigning to `grad`, `set_value`, unscaling and clearing to zeros show only in the values.

    So the smallest gradient is a witness. Its values are added to a balance after each backward pass and
    taken off before the next, which leaves exactly 0 unless they were changed in between.
    """

    def __init__(self, params: list[paddle.Tensor], by_size: list[paddle.Tensor], bells: list[Bell]) -> None:
        self._params, self._by_size, self._bells = params, by_size, bells
        self._stamps: list[tuple[int, int] | None] = [None] * len(params)
        self._waiting: Sequence[int] = range(len(params))
        self._handles: list[paddle.Tensor] = []  # a clear empties these for good
        self._witness: paddle.Tensor = None
        self._balance: paddle.Tensor = None
        self.mark()

    def _sample(self) -> paddle.Tensor:
        grad = self._witness.grad.detach()
        return grad if self._small else grad.reshape([-1])[:_WITNESS]

    def lend(self) -> None:
        if self._witness is not None:
            ops.subtract_(self._balance, self._sample())

    def mark(self) -> None:
        deque(map(set.clear, self._bells), 0)
        if self._waiting:
            waiting, self._waiting = self._waiting, []
            for i in waiting:
                if (grad := self._params[i].grad) is not None:
                    self._stamps[i] = grad.inplace_version, grad.data_ptr()
                if grad is not None and grad.is_contiguous():
                    self._handles.append(grad)
                else:  # the next pass replaces a gradient that is not contiguous
                    self._waiting.append(i)
        if self._witness is not None:
            ops.add_(self._balance, self._sample())
            return
        for param in self._by_size:
            if param.grad is not None and not param.grad.is_selected_rows():
                self._witness, self._small = param, math.prod(param.shape) <= _WITNESS
                self._balance = ops.assign(self._sample())
                return

    def intact(self) -> bool:
        if any(self._bells) or (self._witness is not None and self._witness.grad is None):
            return False
        return not self._waiting or _stamps([self._params[i].grad for i in self._waiting]) == [
            self._stamps[i] for i in self._waiting
        ]

    def drift(self, grads: Grads) -> Any:
        same = _stamps(grads[: len(self._stamps)]) == self._stamps and all(map(_HOLDS_MEMORY, self._handles))
        if not (same and self.intact()):
            return 1.0
        if self._witness is None:
            return 0.0
        return Parts([(ops.squared_l2_norm(ops.subtract(self._balance, self._sample())), 1.0)])
