"""Passes over Paddle's gradients."""

from __future__ import annotations

import math
from typing import Any

import paddle

from ...buckets import Spec, plan_norm
from ..base import Blocks, Grads, Scalar, Unread
from .scalars import ops, to_scalar

# Paddle's float32 sums drift by 2e-6 or more over long runs of like values, and `norm` by over 1%.
# Two levels of rows this short stay within 5e-7.
_ROW = 64
_SHORT = 1024  # and so does a plain sum of this many


def _rows(flat: paddle.Tensor) -> list[paddle.Tensor]:
    """`flat` as a matrix of whole rows, and a shorter row for what is left."""
    size = flat.shape[0]
    whole = size // _ROW * _ROW
    if whole in (0, size):
        return [flat.reshape([-1, min(size, _ROW)])]
    return [flat[:whole].reshape([-1, _ROW]), flat[whole:].reshape([1, -1])]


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
        sizes = {group: sum(specs[i].numel for i in group) for group in plan_norm(specs)}
        self._norm_groups = [(group, size <= _SHORT) for group, size in sizes.items() if size]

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

    def sum_squares(self, grads: Grads | Blocks) -> Scalar:
        short: dict[Any, list[paddle.Tensor]] = {}
        long: dict[Any, list[paddle.Tensor]] = {}
        tensors: list[Any] = grads
        groups = self._norm_groups
        if isinstance(grads, Blocks):
            groups = [((i,), math.prod(block.shape) <= _SHORT) for i, block in enumerate(grads)]
        with paddle.no_grad():
            for indices, is_short in groups:
                present = [g for g in map(tensors.__getitem__, indices) if g is not None]
                if present and is_short:
                    short.setdefault(present[0].dtype, []).append(ops.squared_l2_norm(_join(present)))
                elif present:
                    dots = (ops.dot(rows, rows) for rows in _rows(_join(present).reshape([-1])))
                    long.setdefault(present[0].dtype, []).extend(d.reshape([-1]) for d in dots)
            for dtype, partial in long.items():
                short.setdefault(dtype, []).extend(rows.sum(axis=1) for rows in _rows(_join(partial)))
            parts = [ops.cast(_join(each), paddle.float64) for each in short.values()]
            return ops.sum(_join(parts), [], paddle.float64, False) if parts else 0.0

    def peak(self, grad: paddle.Tensor) -> Unread:
        values = grad.detach()
        return to_scalar(values.abs().max() + (values - values).sum())  # Paddle's max can pass over a NaN

    def has_sparse(self, grads: list[paddle.Tensor]) -> bool:
        return bool([1 for g in grads if g is not None and g.is_selected_rows()])
