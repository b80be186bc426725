"""Arithmetic on Paddle's gradients.

A gradient is never multiplied in place by a tensor, which can change its dtype, and a number is never
added to a float64 tensor, which Paddle 2.6 does in float32.
"""

from __future__ import annotations

from typing import Any

import paddle

from ..buckets import Spec, plan_norm
from .base import Grads, Scalar, Tensor, Watch

# Paddle's float32 sums drift by 2e-6 or more over long runs of like values, and `norm` by over 1%.
# Two levels of rows this short stay within 5e-7.
_ROW = 64
_WITNESS = 4096


def _rows(flat: Tensor) -> list[Tensor]:
    """`flat` as a matrix of whole rows, and a shorter row for what is left."""
    size = flat.shape[0]
    whole = size // _ROW * _ROW
    if whole in (0, size):
        return [flat.reshape([-1, min(size, _ROW)])]
    return [flat[:whole].reshape([-1, _ROW]), flat[whole:].reshape([1, -1])]


def _join(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else paddle.concat(tensors)


class PaddleWatch:
    """Paddle's clearing bumps no version, so this watches one small gradient's values and address."""

    def __init__(self, params: list[Tensor], grads: Grads, order: list[int]) -> None:
        self._used = [i for i, g in enumerate(grads) if g is not None]
        dense = (i for i in order if grads[i] is not None and not grads[i].is_selected_rows())
        index = next(dense, None)
        self.empty = index is None
        self._param = None if index is None else params[index]
        self._drift: Tensor = None
        self._address = 0
        if self._param is not None:
            grad = self._param.grad
            self._address = grad.data_ptr() if grad.is_contiguous() else 0
            self._values = self._sample().clone()

    def _sample(self) -> Tensor:
        grad = self._param.grad.detach()  # type: ignore[union-attr]
        return grad if grad.size <= _WITNESS else grad.reshape([-1])[:_WITNESS]

    def mark(self) -> bool:
        if self._param is None:
            return True
        self._values = self._sample().clone()
        # A gradient that was cleared to zeros is replaced by the next backward, not added to.
        return not self._address or self._address == self._param.grad.data_ptr()

    def intact(self) -> bool:
        if self._param is None:
            return True
        if self._param.grad is None:
            return False
        drift = (self._sample() - self._values).abs()
        self._drift = drift if self._drift is None else self._drift + drift
        return True

    def intact_at_boundary(self, grads: Grads) -> bool:
        if not self.intact() or [1 for i in self._used if grads[i] is None]:
            return False
        return self._drift is None or not (self._drift.numpy() > 0).any()


class PaddleGradients:
    def __init__(self) -> None:
        self.params: list[Tensor] = []
        self.specs: list[Spec] = []
        self._seed_key: object = None
        self._seed: Tensor = None

    def spec(self, param: Tensor) -> Spec:
        return Spec(tuple(param.shape), str(param.dtype).removeprefix("paddle."), str(param.place))

    def trainable(self, param: Tensor) -> bool:
        return not param.stop_gradient

    def set_params(self, params: list[Tensor]) -> None:
        self.params = params
        self.specs = [self.spec(p) for p in params]
        self._norm_groups = [g for g in plan_norm(self.specs) if any(self.specs[i].numel for i in g)]
        self._by_size = sorted((i for i, s in enumerate(self.specs) if s.numel), key=lambda i: params[i].size)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, paddle.Tensor)

    def to_scalar(self, tensor: Tensor) -> Scalar:
        value = tensor.detach()
        value = value.clone() if value.dtype == paddle.float64 else value.cast("float64")
        return value.reshape([]) if value.ndim else value

    def read(self, scalar: Scalar) -> float:
        return scalar.item() if isinstance(scalar, paddle.Tensor) else scalar

    def _as_scalar(self, value: Scalar) -> Tensor:
        return value if isinstance(value, paddle.Tensor) else paddle.full([], value, "float64")

    def maximum(self, a: Scalar, b: Scalar) -> Scalar:
        return paddle.maximum(a, self._as_scalar(b))

    def or_one(self, scalar: Scalar) -> Scalar:
        return paddle.where(scalar > paddle.zeros_like(scalar), scalar, paddle.ones_like(scalar))

    def add_loss(self, total: Scalar | None, loss: Tensor, factor: Scalar) -> Scalar:
        term = self.to_scalar(loss)
        if type(factor) is not float or factor != 1:
            term = term * factor
        return term if total is None else term + self._as_scalar(total)

    def backward(self, loss: Tensor, seed: Scalar) -> None:
        if type(seed) is not float:
            loss.backward(seed.cast(loss.dtype).reshape(loss.shape))
            return
        key = (seed, loss.dtype, loss.ndim)
        if key != self._seed_key:
            self._seed_key, self._seed = key, paddle.full(loss.shape, seed, "float64").cast(loss.dtype)
        loss.backward(self._seed)

    def gradients(self) -> Grads:
        return [p.grad for p in self.params]

    def has_gradients(self) -> bool:
        return bool([1 for p in self.params if p.grad is not None])

    def has_sparse(self, grads: Grads) -> bool:
        return bool([1 for g in grads if g is not None and g.is_selected_rows()])

    def set_gradients(self, grads: Grads) -> None:
        for param, grad, spec in zip(self.params, grads, self.specs, strict=False):
            held = param.grad
            if held is not None and grad is not None and held.data_ptr() == grad.data_ptr():
                continue
            if held is not None:
                param.clear_gradient(False)
            if grad is not None:
                param.grad = grad.cast(spec.dtype) if spec.half else grad
                # After a clear_grad() to zeros, the next backward would overwrite this instead of adding.
                param._unset_fake_empty()

    def take_gradients(self) -> Grads:
        grads: Grads = []
        for param in self.params:
            grad = param.grad
            # Clearing frees the memory under every handle on it.
            grads.append(None if grad is None else grad.detach().clone())
            param.clear_gradient(False)
        return grads

    def clear(self) -> None:
        for param in self.params:
            param.clear_gradient(False)

    def copy(self, grad: Any, index: int) -> Tensor:
        place = self.params[index].place
        tensor = grad.detach() if isinstance(grad, paddle.Tensor) else paddle.to_tensor(grad)
        dtype = self.specs[index].sum_dtype
        tensor = tensor.clone() if str(tensor.dtype).endswith("." + dtype) else tensor.cast(dtype)
        return tensor if str(tensor.place) == str(place) else paddle.to_tensor(tensor, place=place)

    def add_to(self, sums: Grads, grads: Grads, factor: Scalar) -> None:
        for i, grad in enumerate(grads):
            if grad is not None:
                term = self._times(self.copy(grad, i), factor)
                sums[i] = term if sums[i] is None else sums[i].add_(term)

    @staticmethod
    def _times(tensor: Tensor, factor: Scalar) -> Tensor:
        if type(factor) is float:
            return tensor.scale_(factor)
        paddle.assign(tensor * factor.cast(tensor.dtype), tensor)
        return tensor

    def scale(self, grads: Grads, factor: Scalar) -> None:
        with paddle.no_grad():
            for grad in grads:
                if grad is not None:
                    self._times(grad, factor)

    def sum_squares(self, grads: Grads) -> Scalar:
        parts: dict[Any, list[Tensor]] = {}
        with paddle.no_grad():
            for indices in self._norm_groups:
                present = [g for g in map(grads.__getitem__, indices) if g is not None]
                if present:
                    dots = [paddle.dot(rows, rows) for rows in _rows(_join(present).reshape([-1]))]
                    parts.setdefault(present[0].dtype, []).extend(d.reshape([-1]) for d in dots)
            total = None
            for dots in parts.values():
                sums = _join([rows.sum(axis=1) for rows in _rows(_join(dots))]).cast("float64").sum()
                total = sums if total is None else total + sums
        return 0.0 if total is None else total

    def max_abs(self, grads: Grads) -> list[float]:
        # Paddle's max can pass over a NaN.
        with paddle.no_grad():
            return [
                g.abs().max().item() if paddle.isfinite(g).all().item() else float("nan")
                for g in grads
                if g is not None and g.size
            ]

    def watch(self) -> Watch:
        return PaddleWatch(self.params, self.gradients(), self._by_size)
