"""Notices what others do to Paddle's gradients. Many edits leave no trace but in the values."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import paddle

from ..base import Grads
from .scalars import FEW, Parts, ops

_ROW, _SHORT = 256, 1024
_JOINED, _CHUNK = 1 << 14, 1 << 18  # gradients up to the first size are read in chunks of the second
_KEPT = 1 << 16  # elements of digests, before they are compared and let go
_NO_CASTS = paddle.base.core.AmpLevel.O0
_HOLDS_MEMORY = paddle.Tensor._is_initialized
Arrival = set[bool]
"""Filled whenever a backward pass adds to its parameter, which bumps no version."""


def arrival_of(param: paddle.Tensor) -> Arrival:
    """The hook cannot be removed, so a parameter gets one for life. A copy has the note, but no hook."""
    owner, arrival = vars(param).get("_accum_arrival", (None, None))
    if owner != id(param):
        vars(param)["_accum_arrival"] = id(param), (arrival := set())
        param._register_backward_hook(functools.partial(arrival.add, True))
    return arrival


def _stamps(grads: Sequence[paddle.Tensor]) -> list[tuple[int, int] | None]:
    """What a backward pass leaves alone: most edits bump the version, and a clear brings new memory."""
    return [None if grad is None else (grad.inplace_version, grad.data_ptr()) for grad in grads]


def _uncast(call: Callable[[], Any]) -> Any:
    """Outside any `auto_cast`, whose own context costs as much as a small model's backward pass."""
    tracer = paddle.base.framework._dygraph_tracer()
    if (level := tracer._amp_level) == _NO_CASTS:
        return call()
    tracer._amp_level = _NO_CASTS
    try:
        return call()
    finally:
        tracer._amp_level = level


class Kind:
    """The constants for gradients of one dtype and place."""

    def __init__(self, like: paddle.Tensor) -> None:
        self.vector = paddle.to_tensor(np.random.default_rng(0).uniform(0.5, 1, _ROW), like.dtype, like.place)
        self.one = paddle.to_tensor([1.0], like.dtype, like.place)


def kinds_of(params: Sequence[paddle.Tensor]) -> list[tuple[Kind, int]]:
    """Each parameter's kind, and its size."""
    keys = [(param.dtype, str(param.place)) for param in params]
    kinds: dict[Hashable, Kind] = {key: Kind(p) for key, p in dict(zip(keys, params, strict=True)).items()}
    return [(kinds[key], math.prod(param.shape)) for key, param in zip(keys, params, strict=True)]


class Digests:
    """Follows the values of some gradients of one kind, at the price of reading them.

    A digest holds a short gradient as it is. A long one is cut into rows, and each gives its product with
    one random vector, which any edit changes that is not lost in the rounding of that row.
    """

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._short: list[paddle.Tensor] = []  # views of the gradients' memory, as are the chunks' rows
        self._chunks: list[list[paddle.Tensor]] = []
        self._room = 0  # in the last chunk
        self._marked: paddle.Tensor = None
        self._before: list[paddle.Tensor] = []
        self._after: list[paddle.Tensor] = []
        self._kept = 0
        self._same: paddle.Tensor = None

    def add(self, grad: paddle.Tensor, size: int) -> None:
        grad = grad.detach()
        if size <= _SHORT:
            self._short.append(ops.reshape(grad, [size]))
            return
        if rest := size % _ROW:
            flat = ops.reshape(grad, [size])
            self._short.append(flat._slice(size - rest, size))
            grad = flat._slice(0, size - rest)
        rows = ops.reshape(grad, [-1, _ROW])
        if size > _JOINED:
            self._chunks.insert(0, [rows])
        elif size <= self._room:
            self._chunks[-1].append(rows)
            self._room -= size
        else:
            self._chunks.append([rows])
            self._room = _CHUNK - size

    def _parts(self) -> list[paddle.Tensor]:
        joined = (rows[0] if len(rows) == 1 else ops.concat(rows, 0) for rows in self._chunks)
        return self._short + [ops.mv(rows, self._kind.vector) for rows in joined]

    def mark(self) -> None:
        self._marked = ops.concat(self._parts(), 0)

    def check(self) -> None:
        """Compare with the mark, but several times at once: a small model pays for each operation."""
        if self._kept > _KEPT or len(self._before) > FEW:
            self._compare()
            return
        self._before.append(self._marked)
        self._after.append(ops.concat(self._parts(), 0))
        self._kept += self._marked.shape[0]

    def _compare(self) -> None:
        before = ops.concat([*self._before, self._marked], 0)
        after = ops.concat([*self._after, *self._parts()], 0)
        same = ops.allclose(before, after, 0.0, 0.0, True)  # in which an overflow equals itself
        self._same = same if self._same is None else ops.logical_and(same, self._same)
        self._before, self._after, self._kept = [], [], 0

    def drift(self) -> list[tuple[paddle.Tensor, float]]:
        """Parts that add up to 1 if they differed from the mark at any check, or do now, and else to 0."""
        self._compare()
        return [(self._kind.one, 1.0), (ops.cast(ops.stack([self._same], 0), self._kind.one.dtype), -1.0)]


class PaddleWatch:
    """Assigning to `grad`, `set_value`, `copy_`, unscaling and clearing to zeros show only in the values.

    So all gradients are digested after each backward pass, and again before the next. They are compared
    on the device, and the result is read at the boundary.
    """

    def __init__(
        self, params: list[paddle.Tensor], kinds: list[tuple[Kind, int]], arrivals: list[Arrival]
    ) -> None:
        self._params, self._kinds, self._arrivals = params, kinds, arrivals
        self._stamps: list[tuple[int, int] | None] = [None] * len(params)
        self._waiting: Sequence[int] = range(len(params))
        self._handles: list[paddle.Tensor] = []  # a clear empties these for good
        self._digests: dict[Kind, Digests] = {}
        self.mark()

    def lend(self) -> None:
        for digests in self._digests.values():
            _uncast(digests.check)

    def mark(self) -> None:
        deque(map(set.clear, self._arrivals), 0)
        _uncast(self._mark)

    def _mark(self) -> None:
        waiting, self._waiting = self._waiting, []
        for i in waiting:
            if (grad := (param := self._params[i]).grad) is None:
                self._waiting.append(i)
                continue
            if not grad.is_selected_rows():
                if not grad.is_contiguous():  # it has no flat view, and the next pass would replace it
                    grad = _made_contiguous(param)
                kind, size = self._kinds[i]
                if size:
                    (self._digests.get(kind) or self._digests.setdefault(kind, Digests(kind))).add(grad, size)
            self._stamps[i] = grad.inplace_version, grad.data_ptr()
            self._handles.append(grad)
        for digests in self._digests.values():
            digests.mark()

    def intact(self) -> bool:
        if any(self._arrivals) or (self._handles and not _HOLDS_MEMORY(self._handles[0])):
            return False
        return not [1 for i in self._waiting if self._params[i].grad is not None]

    def drift(self, grads: Grads) -> Any:
        same = _stamps(grads[: len(self._stamps)]) == self._stamps and all(map(_HOLDS_MEMORY, self._handles))
        if not (same and self.intact()):
            return 1.0
        return Parts(part for digests in self._digests.values() for part in _uncast(digests.drift)) or 0.0


def _made_contiguous(param: paddle.Tensor) -> paddle.Tensor:
    values = ops.assign(param.grad.detach())
    param.clear_gradient(False)
    param.grad = values
    param._unset_fake_empty()
    return param.grad
