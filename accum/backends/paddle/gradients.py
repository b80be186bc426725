"""The `grad` of Paddle's parameters."""

from __future__ import annotations

from collections.abc import Sequence

import paddle

from ...buckets import Spec
from ..base import Arithmetic, Grads, Scalar, Tensor, Watch
from .arithmetic import PaddleArithmetic
from .scalars import ops, to_scalar

_WITNESS = 4096
_LOOSE = (0, 0)  # the stamp of a gradient that the next backward pass may replace


def _stamp(grad: paddle.Tensor | None) -> tuple[int, int] | None:
    """What a backward pass leaves alone: an edit bumps the version, and after a clear it takes new memory."""
    if grad is None:
        return None
    dense = not grad.is_selected_rows() and grad.is_contiguous()
    return (grad.inplace_version, grad.data_ptr()) if dense else _LOOSE


class PaddleWatch:
    """Clearing to zeros shows in nothing but the values, so this also watches those of one small gradient.

    They are added to a balance after each backward pass and taken off before the next, which leaves exactly
    0 unless someone has changed them in between.
    """

    def __init__(self, params: list[paddle.Tensor], by_size: list[int]) -> None:
        self._params, self._by_size = params, by_size
        self._stamps: list[tuple[int, int] | None] = [None] * len(params)
        self._waiting = list(range(len(params)))
        self._witness: paddle.Tensor = None
        self._balance: paddle.Tensor = None
        self._balanced = True
        self.mark()

    def _sample(self) -> paddle.Tensor:
        grad = self._witness.grad.detach()
        return grad if self._small else grad.reshape([-1])[:_WITNESS]

    def mark(self) -> None:
        for i in self._waiting:
            self._stamps[i] = _stamp(self._params[i].grad)
        self._waiting = [i for i in self._waiting if self._stamps[i] in (None, _LOOSE)]
        if self._witness is not None:
            ops.add_(self._balance, self._sample())
            self._balanced = False
            return
        for param in (self._params[i] for i in self._by_size if self._stamps[i] is not None):
            if not param.grad.is_selected_rows():
                self._witness, self._small = param, param.size <= _WITNESS
                self._balance, self._balanced = self._sample().clone(), False
                return

    def intact(self) -> bool:
        if self._witness is not None and self._witness.grad is None:
            return False
        if not self._balanced:
            ops.subtract_(self._balance, self._sample())
            self._balanced = True
        return not [1 for i in self._waiting if _stamp(self._params[i].grad) != self._stamps[i]]

    def drift(self, grads: Grads) -> Scalar:
        if not self.intact() or list(map(_stamp, grads[: len(self._stamps)])) != self._stamps:
            return 1.0
        return 0.0 if self._witness is None else to_scalar(ops.squared_l2_norm(self._balance))


class PaddleGradients:
    arithmetic: Arithmetic

    def __init__(self) -> None:
        self.params: list[paddle.Tensor] = []
        self.specs: list[Spec] = []

    def spec(self, param: paddle.Tensor) -> Spec:
        return Spec(tuple(param.shape), str(param.dtype).removeprefix("paddle."), str(param.place))

    def trainable(self, tensor: paddle.Tensor) -> bool:
        return not tensor.stop_gradient

    def adopt(self, params: list[Tensor]) -> None:
        self.params = self.params + params
        self.specs = specs = [self.spec(p) for p in self.params]
        self.arithmetic = PaddleArithmetic(self.params, specs)
        self._by_size = sorted((i for i, s in enumerate(specs) if s.numel), key=lambda i: specs[i].numel)

    def backward(self, roots: list[paddle.Tensor], seeds: list[Tensor], keep_graph: bool = False) -> None:
        if len(roots) == 1:
            roots[0].backward(seeds[0], keep_graph)
        else:
            paddle.autograd.backward(roots, seeds, keep_graph)

    def get(self) -> Grads:
        return [p.grad for p in self.params]

    def exist(self, params: Sequence[paddle.Tensor]) -> bool:
        return bool([1 for p in params if p.grad is not None])

    def set(self, grads: list[paddle.Tensor]) -> None:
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

    def take(self) -> Grads:
        held = [p.grad for p in self.params]
        with paddle.no_grad():
            # Clearing empties every handle on a gradient. A reshaped one is a tensor of its own.
            grads = [g if g is None or g.is_selected_rows() else ops.reshape(g, g.shape) for g in held]
        self.clear(self.params)
        return grads

    def clear(self, params: Sequence[paddle.Tensor]) -> None:
        for param in params:
            param.clear_gradient(False)

    def watch(self) -> Watch:
        return PaddleWatch(self.params, self._by_size)
