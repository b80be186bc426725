"""The `grad` of Paddle's parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence

import paddle

from ...buckets import Spec
from ..base import Arithmetic, Grads, Scalar, Tensor, Watch
from .arithmetic import PaddleArithmetic
from .scalars import ops, to_scalar

_WITNESS = 4096
_HOLDS_MEMORY = paddle.Tensor._is_initialized


def _stamps(grads: Sequence[paddle.Tensor]) -> list[tuple[int, int] | None]:
    """What a backward pass leaves alone: an edit bumps the version, and after a clear it takes new memory."""
    return [None if grad is None else (grad.inplace_version, grad.data_ptr()) for grad in grads]


class _Bell:
    """A hook that runs whenever a backward pass adds to its parameter, which bumps no version.

    It cannot be removed, so a parameter gets one for life, and it rings for the latest watch.
    """

    def __init__(self, param: paddle.Tensor) -> None:
        self.owner = id(param)
        self.rung: set[int] = set()
        param._register_backward_hook(self.ring)

    def ring(self) -> None:
        self.rung.add(self.owner)


class PaddleWatch:
    """Clearing to zeros shows only in the values until the next backward pass, so one gradient is copied."""

    def __init__(self, params: list[paddle.Tensor], by_size: list[int], rung: set[int]) -> None:
        self._params, self._by_size, self._rung = params, by_size, rung
        self._stamps: list[tuple[int, int] | None] = [None] * len(params)
        self._waiting = list(range(len(params)))
        self._handles: list[paddle.Tensor] = []  # a clear empties these for good
        self._witness: paddle.Tensor = None
        self.mark()

    def _sample(self) -> paddle.Tensor:
        grad = self._witness.grad.detach()
        return grad if self._small else grad.reshape([-1])[:_WITNESS]

    def mark(self) -> None:
        params, stamps = self._params, self._stamps
        if self._waiting:
            grads = [params[i].grad for i in self._waiting]
            for i, stamp in zip(self._waiting, _stamps(grads), strict=True):
                stamps[i] = stamp
            # The next pass replaces a gradient that is not contiguous.
            pairs = zip(self._waiting, grads, strict=True)
            self._waiting = [i for i, grad in pairs if grad is None or not grad.is_contiguous()]
            self._handles += [g for g in grads if g is not None and g.is_contiguous()]
        if self._witness is None:
            for param in (
                params[i] for i in self._by_size if stamps[i] and not params[i].grad.is_selected_rows()
            ):
                self._witness, self._small = param, math.prod(param.shape) <= _WITNESS
                self._rung.add(id(param))
                break
        if id(self._witness) in self._rung:
            self._copy = ops.assign(self._sample())
        self._rung.clear()

    def intact(self) -> bool:
        if self._rung or (self._witness is not None and self._witness.grad is None):
            return False
        waiting = self._waiting
        return not waiting or _stamps([self._params[i].grad for i in waiting]) == [
            self._stamps[i] for i in waiting
        ]

    def drift(self, grads: Grads) -> Scalar:
        if not self.intact() or _stamps(grads[: len(self._stamps)]) != self._stamps:
            return 1.0
        if not all(map(_HOLDS_MEMORY, self._handles)):
            return 1.0
        if self._witness is None:
            return 0.0
        return to_scalar(ops.squared_l2_norm(ops.subtract(self._copy, self._sample())))


class PaddleGradients:
    arithmetic: Arithmetic

    def __init__(self) -> None:
        self.params: list[paddle.Tensor] = []
        self.specs: list[Spec] = []
        self._bells: list[_Bell] = []

    def spec(self, param: paddle.Tensor) -> Spec:
        return Spec(tuple(param.shape), str(param.dtype).removeprefix("paddle."), str(param.place))

    def trainable(self, tensor: paddle.Tensor) -> bool:
        return not tensor.stop_gradient

    def adopt(self, params: list[Tensor]) -> None:
        for param in params:
            if getattr(vars(param).get("_accum_bell"), "owner", None) != id(param):  # a copy has no hook
                vars(param)["_accum_bell"] = _Bell(param)
            self._bells.append(vars(param)["_accum_bell"])
        self.params = self.params + params
        self.specs = specs = [self.spec(p) for p in self.params]
        self.arithmetic = PaddleArithmetic(self.params, specs)
        self._by_size = sorted((i for i, s in enumerate(specs) if s.numel), key=lambda i: specs[i].numel)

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
        rung: set[int] = set()  # the parameters that a backward pass has reached
        for bell in self._bells:
            bell.rung = rung
        return PaddleWatch(self.params, self._by_size, rung)
