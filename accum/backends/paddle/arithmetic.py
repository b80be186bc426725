"""Passes over Paddle's gradients."""

from __future__ import annotations

import math
from typing import Any

import paddle

from ...buckets import Spec, plan_norm
from ..base import Blocks, Grads, Scalar, Unread
from .scalars import FEW, Parts, ops, to_scalar

# Paddle's float32 sums drift by 2e-6 or more over long runs of like values, and `norm` by over 1%.
# Rows this short, summed in float64, stay within 5e-7.
_ROW = 64
_SHORT = 1024  # and so does a plain sum of this many


def _rows(flat: paddle.Tensor) -> list[paddle.Tensor]:
    """`flat` as a matrix of whole rows, and a shorter row for what is left."""
    size = flat.shape[0]
    whole = size // _ROW * _ROW
    if whole in (0, size):
        return [ops.reshape(flat, [-1, min(size, _ROW)])]
    return [flat[:whole].reshape([-1, _ROW]), flat[whole:].reshape([1, -1])]


def _partial_sums(grad: paddle.Tensor) -> list[paddle.Tensor]:
    return [ops.reshape(ops.dot(rows, rows), [-1]) for rows in _rows(ops.reshape(grad, [-1]))]


def _join(tensors: list[paddle.Tensor]) -> paddle.Tensor:
    return tensors[0] if len(tensors) == 1 else ops.concat(tensors, 0)


def multiply(tensor: paddle.Tensor, factor: Any) -> paddle.Tensor:
    """In place, under `no_grad`."""
    if not isinstance(factor, float):
        paddle.assign(tensor * factor.cast(tensor.dtype), tensor)
    elif factor != 1:
        ops.scale_(tensor, factor, 0.0, True)
    return tensor


class PaddleArithmetic:
    def __init__(self, params: list[paddle.Tensor], specs: list[Spec]) -> None:
        self._params, self._specs = params, specs
        self._groups = plan_norm(specs, stacked=True)

    def copy(self, grad: Any, index: int) -> paddle.Tensor:
        place, dtype = self._params[index].place, self._specs[index].sum_dtype
        tensor = grad.detach() if isinstance(grad, paddle.Tensor) else paddle.to_tensor(grad)
        tensor = tensor.clone() if str(tensor.dtype).endswith("." + dtype) else tensor.cast(dtype)
        return tensor if str(tensor.place) == str(place) else paddle.to_tensor(tensor, place=place)

    def add_to(self, sums: Grads, grads: Grads, factor: Scalar) -> None:
        with paddle.no_grad():
            for i, grad in enumerate(grads):
                if grad is not None:
                    term = multiply(self.copy(grad, i) if self._specs[i].half else grad, factor)
                    sums[i] = term if sums[i] is None else ops.add_(sums[i], term)

    def scale(self, grads: Grads | Blocks, factor: Scalar) -> None:
        with paddle.no_grad():
            for grad in grads:
                if grad is not None:
                    multiply(grad, factor)

    def keep_if(self, tensor: paddle.Tensor, weight: paddle.Tensor, stop: int | None = None) -> None:
        with paddle.no_grad():
            part = tensor if stop is None else tensor._slice(0, stop)
            keep = (weight > paddle.zeros_like(weight)).expand(part.shape)
            paddle.assign(paddle.where(keep, part, paddle.zeros_like(part)), part)

    def sum_squares(self, grads: list[paddle.Tensor] | Blocks) -> Any:
        short, long = [], []
        with paddle.no_grad():
            for indices in zip(range(len(grads))) if isinstance(grads, Blocks) else self._groups:
                present = [g for i in indices if (g := grads[i]) is not None]
                if present and (size := math.prod((joined := _join(present)).shape)) > _SHORT:
                    long += _partial_sums(joined)
                elif present and size:
                    short.append(ops.squared_l2_norm(joined))
            if not long and 0 < len(short) <= FEW:
                return Parts([(part, 1.0) for part in short])
            parts: dict[Any, list[paddle.Tensor]] = {}
            for part in short + long:
                parts.setdefault(part.dtype, []).append(part)
            totals = [to_scalar(_join(each)) for each in parts.values()]
            return sum(totals[1:], totals[0]) if totals else 0.0

    def peak(self, grad: paddle.Tensor) -> Unread:
        values = grad.detach()
        return to_scalar(values.abs().max() + (values - values).sum())  # Paddle's max can pass over a NaN

    def has_sparse(self, grads: list[paddle.Tensor]) -> bool:
        return bool([1 for g in grads if g is not None and g.is_selected_rows()])
