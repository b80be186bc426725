"""Passes over Paddle's gradients."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import paddle

from ...buckets import Spec, plan_norm
from ..base import Blocks, Grads, Scalar, Unread
from .scalars import ops, to_scalar

# Paddle's float32 sums drift by 2e-6 or more over long runs of like values, and `norm` by over 1%.
# Rows this short, summed in float64, stay within 5e-7.
_ROW = 64
_SHORT = 1024  # and so does a plain sum of this many


def _rows(flat: paddle.Tensor) -> list[paddle.Tensor]:
    """`flat` as a matrix of whole rows, and a shorter row for what is left."""
    size = flat.shape[0]
    whole = size // _ROW * _ROW
    if whole in (0, size):
        return [flat.reshape([-1, min(size, _ROW)])]
    return [flat[:whole].reshape([-1, _ROW]), flat[whole:].reshape([1, -1])]


def _partial_sums(grad: paddle.Tensor) -> list[paddle.Tensor]:
    return [ops.dot(rows, rows).reshape([-1]) for rows in _rows(grad.reshape([-1]))]


def _join(tensors: list[paddle.Tensor]) -> paddle.Tensor:
    return tensors[0] if len(tensors) == 1 else ops.concat(tensors, 0)


def multiply(tensor: paddle.Tensor, factor: Any) -> paddle.Tensor:
    """In place, under `no_grad`."""
    if not isinstance(factor, float):
        paddle.assign(tensor * factor.cast(tensor.dtype), tensor)
    elif factor != 1:
        ops.scale_(tensor, factor, 0.0, True)
    return tensor


def coalesce(tensors: list[paddle.Tensor], move: bool = True) -> paddle.Tensor:
    """A flat copy of contiguous `tensors`, none of them empty. With `move` it becomes their memory."""
    views, flat = ops.coalesce_tensor(
        tensors, tensors[0].dtype, True, False, False, 0.0, False, -1, -1, [], []
    )
    for view, tensor in zip(views, tensors, strict=True) if move else ():
        view._share_buffer_to(tensor)
    return flat


class PaddleArithmetic:
    def __init__(self, params: list[paddle.Tensor], specs: list[Spec]) -> None:
        self._params, self._specs = params, specs
        self._groups = plan_norm(specs)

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

    def _joined(self, grads: list[paddle.Tensor], move: bool) -> Iterator[paddle.Tensor]:
        for indices in self._groups:
            present = [g for g in map(grads.__getitem__, indices) if g is not None]
            if len(small := [g for g in present if g.is_contiguous()]) > 1:
                present = [*(g for g in present if not g.is_contiguous()), coalesce(small, move)]
            yield from present

    def compact(self, grads: Grads) -> Blocks:
        with paddle.no_grad():
            return Blocks(self._joined(grads, move=True))

    def sum_squares(self, grads: Grads | Blocks) -> Scalar:
        parts: dict[Any, list[paddle.Tensor]] = {}
        with paddle.no_grad():
            tensors: Iterable[paddle.Tensor] = (
                grads if isinstance(grads, Blocks) else self._joined(grads, move=False)
            )
            for grad in tensors:
                if size := math.prod(grad.shape):
                    found = [ops.squared_l2_norm(grad)] if size <= _SHORT else _partial_sums(grad)
                    parts.setdefault(grad.dtype, []).extend(found)
            totals = [to_scalar(_join(each)) for each in parts.values()]
            return sum(totals[1:], totals[0]) if totals else 0.0

    def peak(self, grad: paddle.Tensor) -> Unread:
        values = grad.detach()
        return to_scalar(values.abs().max() + (values - values).sum())  # Paddle's max can pass over a NaN

    def has_sparse(self, grads: list[paddle.Tensor]) -> bool:
        return bool([1 for g in grads if g is not None and g.is_selected_rows()])
