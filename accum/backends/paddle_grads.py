"""Arithmetic on Paddle's gradients.

A gradient is never multiplied in place by a tensor, which can change its dtype, and a number is never
added to a float64 tensor, which Paddle 2.6 does in float32.
"""

from __future__ import annotations

import math
from typing import Any

import paddle

from ..buckets import Spec, plan_norm
from .base import Blocks, Grads, Scalar, Tensor, Total, Watch
from .paddle_ops import Ops, choose

# Paddle's float32 sums drift by 2e-6 or more over long runs of like values, and `norm` by over 1%.
# Two levels of rows this short stay within 5e-7.
_ROW = 64
_SHORT = 1024  # and so does a plain sum of this many
_WITNESS = 4096
_TERMS = 16  # the most that a long window's loss keeps apart
_FLOAT64 = paddle.float64


def _rows(ops: Ops, flat: Tensor) -> list[Tensor]:
    """`flat` as a matrix of whole rows, and a shorter row for what is left."""
    size = flat.shape[0]
    whole = size // _ROW * _ROW
    if whole in (0, size):
        return [ops.reshape(flat, [-1, min(size, _ROW)])]
    return [ops.reshape(flat[:whole], [-1, _ROW]), ops.reshape(flat[whole:], [1, -1])]


def _join(ops: Ops, tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else ops.concat(tensors, 0)


class _Terms(list[tuple[Scalar, Scalar]]):
    """A sum that is kept as (value, factor) pairs until it is read, since each Paddle call is slow."""


class PaddleWatch:
    """Paddle's clearing bumps no version, so this watches one small gradient's values and address.

    The values are added to a balance after each backward pass and taken off before the next, which leaves
    exactly 0 unless someone has changed them in between.
    """

    def __init__(self, ops: Ops, params: list[Tensor], grads: Grads, order: list[int]) -> None:
        self._ops = ops
        self._used = [i for i, g in enumerate(grads) if g is not None]
        self._param: Tensor = None
        for i in order:
            if grads[i] is not None and not grads[i].is_selected_rows():
                self._param = params[i]
                self._address = grads[i].data_ptr() if grads[i].is_contiguous() else 0
                self._view = self._sample()
                self._balance, self._marked = self._view.clone(), True
                break
        self.empty = self._param is None

    def _sample(self) -> Tensor:
        grad = self._param.grad.detach()
        return grad if math.prod(grad.shape) <= _WITNESS else grad.reshape([-1])[:_WITNESS]

    def mark(self) -> bool:
        self._ops.add_(self._balance, self._view if self._address else self._sample())
        self._marked = True
        # A gradient that was cleared to zeros is replaced by the next backward, not added to.
        return not self._address or self._address == self._param.grad.data_ptr()

    def intact(self) -> bool:
        if self._param.grad is None:
            return False
        if self._marked:
            self._ops.subtract_(self._balance, self._view if self._address else self._sample())
            self._marked = False
        return True

    def intact_at_boundary(self, grads: Grads) -> bool:
        if not self.intact() or [1 for i in self._used if grads[i] is None]:
            return False
        return not self._ops.squared_l2_norm(self._balance).item() > 0


class PaddleGradients:
    def __init__(self) -> None:
        self.params: list[Tensor] = []
        self.specs: list[Spec] = []
        self.ops = choose()
        self._seed_key: object = None
        self._seed: Tensor = None

    def spec(self, param: Tensor) -> Spec:
        return Spec(tuple(param.shape), str(param.dtype).removeprefix("paddle."), str(param.place))

    def trainable(self, param: Tensor) -> bool:
        return not param.stop_gradient

    def set_params(self, params: list[Tensor]) -> None:
        self.params = params
        self.specs = [self.spec(p) for p in params]
        sizes = {group: sum(self.specs[i].numel for i in group) for group in plan_norm(self.specs)}
        self._norm_groups = [(group, size <= _SHORT) for group, size in sizes.items() if size]
        self._by_size = sorted((i for i, s in enumerate(self.specs) if s.numel), key=lambda i: params[i].size)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, paddle.Tensor)

    def to_scalar(self, tensor: Tensor) -> Scalar:
        value = tensor.detach()
        value = value.clone() if value.dtype == _FLOAT64 else self.ops.cast(value, _FLOAT64)
        return value.reshape([]) if value.shape else value

    def read(self, scalar: Total) -> float:
        if type(scalar) is not _Terms:
            return scalar.item() if isinstance(scalar, paddle.Tensor) else scalar
        total = 0.0
        for value, factor in scalar:
            total += self.read(value) * (factor if type(factor) is float else self.read(factor))
        return total

    def _as_scalar(self, value: Scalar) -> Tensor:
        return value if isinstance(value, paddle.Tensor) else paddle.full([], value, "float64")

    def maximum(self, a: Scalar, b: Scalar) -> Scalar:
        return paddle.maximum(a, self._as_scalar(b))

    def or_one(self, scalar: Scalar) -> Scalar:
        return paddle.where(scalar > paddle.zeros_like(scalar), scalar, paddle.ones_like(scalar))

    def add_loss(self, total: Total | None, loss: Tensor, factor: Scalar) -> Total:
        if not isinstance(total, _Terms):
            total = _Terms([] if total is None else [(total, 1.0)])
        elif len(total) >= _TERMS:
            total = _Terms([(self._fold(total), 1.0)])
        total.append((loss.detach().clone(), factor))
        return total

    def _fold(self, terms: _Terms) -> Tensor:
        """What `read` would give, left on the device."""
        total = self._as_scalar(0.0)
        for value, factor in terms:
            total = total + self.to_scalar(self._as_scalar(value)) * self._as_scalar(factor)
        return total

    def backward(self, loss: Tensor, seed: Scalar) -> None:
        if type(seed) is not float:
            loss.backward(seed.cast(loss.dtype).reshape(loss.shape))
            return
        key = (seed, loss.dtype, loss.shape)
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
                sums[i] = term if sums[i] is None else self.ops.add_(sums[i], term)

    def _times(self, tensor: Tensor, factor: Scalar) -> Tensor:
        if type(factor) is float:
            return self.ops.scale_(tensor, factor, 0.0, True)
        paddle.assign(tensor * factor.cast(tensor.dtype), tensor)
        return tensor

    def scale(self, grads: Grads, factor: Scalar) -> None:
        with paddle.no_grad():
            for grad in grads:
                if grad is not None:
                    self._times(grad, factor)

    def sum_squares(self, grads: Grads, factor: Scalar = 1.0) -> Total:
        ops = self.ops
        parts: list[Tensor] = []
        long: dict[Any, list[Tensor]] = {}
        groups = self._norm_groups
        if isinstance(grads, Blocks):
            groups = [((i,), math.prod(block.shape) <= _SHORT) for i, block in enumerate(grads)]
        with paddle.no_grad():
            for indices, short in groups:
                present = [g for g in map(grads.__getitem__, indices) if g is not None]
                if present and short:
                    parts.append(ops.squared_l2_norm(_join(ops, present)))
                elif present:
                    dots = (
                        ops.dot(rows, rows) for rows in _rows(ops, ops.reshape(_join(ops, present), [-1]))
                    )
                    long.setdefault(present[0].dtype, []).extend(ops.reshape(d, [-1]) for d in dots)
            for partial in long.values():
                sums = _join(ops, [rows.sum(axis=1) for rows in _rows(ops, _join(ops, partial))])
                parts.append(ops.cast(sums, _FLOAT64).sum(keepdim=True))
        return _Terms([(part, factor) for part in parts])

    def max_abs(self, grads: Grads) -> list[float]:
        # Paddle's max can pass over a NaN.
        with paddle.no_grad():
            return [
                g.abs().max().item() if paddle.isfinite(g).all().item() else float("nan")
                for g in grads
                if g is not None and g.size
            ]

    def watch(self) -> Watch:
        return PaddleWatch(self.ops, self.params, self.gradients(), self._by_size)
