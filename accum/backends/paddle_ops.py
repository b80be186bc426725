"""The tensor operations of the Paddle adapter's hot paths.

Paddle's public functions spend several times as long in Python as a small tensor's kernel takes. The
private ones beneath them are used if they pass a check at start-up, and the public ones otherwise.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle

from .base import Tensor


class Ops(NamedTuple):
    cast: Callable[[Tensor, Any], Tensor]
    reshape: Callable[[Tensor, Any], Tensor]
    concat: Callable[[list[Tensor], int], Tensor]
    split: Callable[[Tensor, list[int], int], list[Tensor]]
    dot: Callable[[Tensor, Tensor], Tensor]
    add_: Callable[[Tensor, Tensor], Tensor]
    subtract_: Callable[[Tensor, Tensor], Tensor]
    scale_: Callable[[Tensor, float, float, bool], Tensor]
    squared_l2_norm: Callable[[Tensor], Tensor]
    assign_out_: Callable[[Tensor, Tensor], Tensor]


PUBLIC = Ops(
    paddle.cast,
    paddle.reshape,
    paddle.concat,
    paddle.split,
    paddle.dot,
    paddle.Tensor.add_,
    paddle.Tensor.subtract_,
    paddle.Tensor.scale_,
    lambda x: (x * x).sum().reshape([1]),
    paddle.assign,
)


def _exercise(ops: Ops) -> list[Any]:
    x = ops.cast(paddle.to_tensor([[1.0, 2.0], [3.0, 4.0]], "float32"), paddle.float64)
    flat = ops.reshape(ops.concat([x, x], 0), [-1])
    ops.scale_(x, 1 / 3, 0.0, True)
    ops.add_(x, x.clone())
    ops.subtract_(x, paddle.ones_like(x))
    copy = paddle.zeros_like(x)
    ops.assign_out_(x, copy)
    ops.add_(x, x.clone())  # which must not reach the copy
    return [
        t.numpy().tolist()
        for t in (x, copy, *ops.split(flat, [3, 5], 0), ops.dot(flat, flat), ops.squared_l2_norm(flat))
    ]


@functools.cache
def choose() -> Ops:
    try:
        private = Ops(*(getattr(paddle._C_ops, name) for name in Ops._fields))
        return private if _exercise(private) == _exercise(PUBLIC) else PUBLIC
    except Exception:  # whatever has changed, the public functions still work
        return PUBLIC


def coalesce(tensors: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Copies of `tensors`, none of them empty, that are views of one flat tensor; and that tensor."""
    return paddle._C_ops.coalesce_tensor(
        tensors, tensors[0].dtype, True, False, False, 0.0, False, -1, -1, [], []
    )


@functools.cache
def can_coalesce() -> bool:
    """Whether `coalesce` works, and another tensor can be moved onto one of its views."""
    try:
        tensors = [paddle.to_tensor(values, "float64") for values in (1.0, [[2.0], [3.0]])]
        views, flat = coalesce(tensors)
        views[1]._share_buffer_to(tensors[1])
        flat.scale_(2.0)
        return [t.numpy().tolist() for t in (flat, views[0], tensors[1])] == [[2, 4, 6], 2, [[4], [6]]]
    except Exception:
        return False
