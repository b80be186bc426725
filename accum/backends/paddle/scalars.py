"""Single numbers on Paddle's device."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

import paddle

from ..base import Scalar, Unread

ops: Any = paddle._C_ops
FEW = 16
_FLOAT64 = paddle.float64
_READABLE = paddle.float32, _FLOAT64
_DTYPE = attrgetter("dtype")


def to_scalar(tensor: paddle.Tensor) -> paddle.Tensor:
    """The sum of its elements, as a float64 outside the graph."""
    value = tensor.detach()
    return ops.sum(value, [], _FLOAT64, False) if value.shape else ops.cast(value, _FLOAT64)


class Parts(list[tuple[paddle.Tensor, float]]):
    """A sum of a few one-element vectors, each times a number. The host adds them up if it can.

    Each of Paddle's operations costs as much as a layer of a small model, so a scalar gets as few as it can.
    """

    def __mul__(self, factor: Any) -> Any:
        return on_device(self) * factor


def on_device(value: Any) -> paddle.Tensor:
    """A `Scalar` as one float64. Parts are added in the host's order, so that both give the same bits."""
    if isinstance(value, Parts):
        return functools.reduce(ops.add_, (_times(part, factor) for part, factor in value))
    return paddle.full([], value, "float64") if isinstance(value, float) else value


def _times(tensor: paddle.Tensor, factor: Any) -> paddle.Tensor:
    return to_scalar(tensor) if isinstance(factor, float) and factor == 1 else to_scalar(tensor) * factor


class PaddleScalars:
    of = staticmethod(to_scalar)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, paddle.Tensor)

    def like(self, tensor: paddle.Tensor, value: Scalar) -> paddle.Tensor:
        return on_device(value).cast(tensor.dtype).reshape(tensor.shape)

    def kind(self, tensor: paddle.Tensor) -> Hashable:
        return tensor.dtype, tensor.shape

    def read(self, values: Sequence[Any]) -> list[float]:
        parts = [part for value in values if type(value) is Parts for part, _ in value]
        if set(map(type, values)) != {Parts} or len(set(map(_DTYPE, parts))) > 1:
            return ops.stack([on_device(value) for value in values], 0).numpy().tolist()
        numbers, sums = iter(ops.concat(parts, 0).numpy().tolist()), [0.0] * len(values)
        for i, value in enumerate(values):
            for _, factor in value:
                sums[i] += next(numbers) * factor
        return sums

    def add(self, a: Scalar, b: Scalar) -> Unread:
        return on_device(a) + on_device(b)

    def maximum(self, a: Scalar, b: Scalar) -> Unread:
        return paddle.maximum(on_device(a), on_device(b))

    def or_one(self, value: paddle.Tensor) -> Unread:
        return paddle.where(value > paddle.zeros_like(value), value, paddle.ones_like(value))

    def add_loss(self, total: Any, loss: paddle.Tensor, factor: Any) -> Any:
        if empty := type(total) is float and not total:
            total = Parts()
        few = type(total) is Parts and len(total) < FEW
        if few and type(factor) is float and not loss.shape and loss.dtype in _READABLE:
            total.append((ops.stack([loss.detach()], 0), factor))
            return total
        return _times(loss, factor) if empty else ops.add_(_times(loss, factor), on_device(total))
