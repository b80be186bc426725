"""The `grad` of Paddle's parameters."""

from __future__ import annotations

from collections.abc import Sequence

import paddle

from ...buckets import Spec
from ..base import Arithmetic, Grads, Tensor, Watch
from .arithmetic import PaddleArithmetic
from .scalars import ops
from .watch import Arrival, PaddleWatch, arrival_of, kinds_of


class PaddleGradients:
    arithmetic: Arithmetic

    def __init__(self) -> None:
        self.params: list[paddle.Tensor] = []
        self.specs: list[Spec] = []
        self._arrivals: list[Arrival] = []

    def spec(self, param: paddle.Tensor) -> Spec:
        return Spec(tuple(param.shape), str(param.dtype).removeprefix("paddle."), str(param.place))

    def trainable(self, tensor: paddle.Tensor) -> bool:
        return not tensor.stop_gradient

    def adopt(self, params: list[Tensor]) -> None:
        self._arrivals = self._arrivals + [arrival_of(param) for param in params]
        self.params = self.params + params
        self.specs = [self.spec(p) for p in self.params]
        self.arithmetic = PaddleArithmetic(self.params, self.specs)
        self._kinds = kinds_of(self.params)

    def backward(
        self, roots: list[paddle.Tensor], seeds: list[paddle.Tensor], keep_graph: bool = False
    ) -> None:
        if len(roots) == 1:
            roots[0].backward(seeds[0], keep_graph)
        else:  # Paddle's own call takes no root twice
            first, *rest = (
                (root * seed).sum().cast("float64") for root, seed in zip(roots, seeds, strict=True)
            )
            sum(rest, first).backward(None, keep_graph)

    def get(self) -> Grads:
        return [p.grad for p in self.params]

    def exist(self, params: Sequence[paddle.Tensor]) -> bool:
        return bool([1 for p in params if p.grad is not None])

    def set(self, grads: list[paddle.Tensor]) -> None:
        amp = paddle.amp.grad_scaler.amp_global_state()
        masters = set(map(id, amp.model_parameters if amp.use_master_grad else ()))  # these get float32
        for param, grad, spec in zip(self.params, grads, self.specs, strict=False):
            held = param.grad
            if held is not None and grad is not None and held.data_ptr() == grad.data_ptr():
                continue
            if held is not None:
                param.clear_gradient(False)
            if grad is not None:
                param.grad = grad.cast(spec.dtype) if spec.half and id(param) not in masters else grad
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
        return PaddleWatch(self.params, self._kinds, self._arrivals)
