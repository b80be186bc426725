"""Single numbers on Paddle's device."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import paddle

from ..base import Scalar, Unread

ops: Any = paddle._C_ops
_FLOAT64 = paddle.float64


def to_scalar(tensor: paddle.Tensor) -> paddle.Tensor:
    """The sum of its elements, as a float64 outside the graph."""
    value = tensor.detach()
    return ops.sum(value, [], _FLOAT64, False) if value.shape else ops.cast(value, _FLOAT64)


def _tensor(value: Scalar) -> paddle.Tensor:
    return paddle.full([], value, "float64") if isinstance(value, float) else value


class PaddleScalars:
    of = staticmethod(to_scalar)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, paddle.Tensor)

    def like(self, tensor: paddle.Tensor, value: Scalar) -> paddle.Tensor:
        return _tensor(value).cast(tensor.dtype).reshape(tensor.shape)

    def kind(self, tensor: paddle.Tensor) -> Hashable:
        return tensor.dtype, tensor.ndim

    def read(self, values: Sequence[Unread]) -> list[float]:
        return ops.stack(list(values), 0).numpy().tolist()

    def add(self, a: Scalar, b: Scalar) -> Unread:
        return _tensor(a) + _tensor(b)

    def maximum(self, a: Scalar, b: Scalar) -> Unread:
        return paddle.maximum(_tensor(a), _tensor(b))

    def or_one(self, value: paddle.Tensor) -> Unread:
        return paddle.where(value > paddle.zeros_like(value), value, paddle.ones_like(value))

    def add_loss(self, total: Scalar, loss: paddle.Tensor, factor: Any) -> Unread:
        term = to_scalar(loss)
        if not isinstance(factor, float) or factor != 1:
            term = term * factor
        return term if isinstance(total, float) and not total else ops.add_(term, _tensor(total))
