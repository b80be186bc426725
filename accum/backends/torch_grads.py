"""Arithmetic on PyTorch's gradients."""

from __future__ import annotations

from collections.abc import Iterable
from operator import is_
from typing import Any

import torch

from ..buckets import NORM_PIECE, Spec, plan_norm
from .base import Blocks, Grads, Scalar, Tensor, Watch

# On the CPU a norm adds its squares one after another, and is up to 1% off on 16M float32 values.
# Over rows this short it is as fast, and right to 4e-7.
_ROW = 256


def _is_borrowed(grad: Tensor) -> bool:
    """Whether something else holds this gradient's memory, as a CUDA graph holds its outputs."""
    use_count = getattr(torch._C, "_storage_Use_Count", None)
    # One use is the gradient's and one the storage object's. With no way to ask, a copy is always safe.
    return use_count is None or use_count(grad.untyped_storage()._cdata) > 2


def _squares_on_cpu(grads: list[Tensor]) -> Tensor:
    if len(grads) > 1:
        return torch.cat(grads).square_().sum()
    if grads[0].numel() <= NORM_PIECE:
        return grads[0].square().sum()
    flat = grads[0].reshape(-1)
    whole = flat.numel() // _ROW * _ROW
    squares = torch.linalg.vector_norm(flat[:whole].view(-1, _ROW), dim=1).square_().sum()
    return squares if whole == flat.numel() else squares + flat[whole:].square().sum()


def _grouped(grads: Grads, groups: Iterable[Iterable[int]]) -> list[list[Tensor]]:
    present = ([g for g in map(grads.__getitem__, indices) if g is not None] for indices in groups)
    return [group for group in present if group]


class TorchWatch:
    """Every in-place change bumps a tensor's version, so one gradient stands for all inside the window."""

    def __init__(self, params: list[Tensor], grads: Grads) -> None:
        self._first = grads
        self._param: Tensor = None
        self._grad: Tensor = None
        for param, grad in zip(params, grads, strict=True):
            if grad is not None:
                self._param, self._grad = param, grad
                break
        self.empty = self._grad is None
        self._version = 0 if self._grad is None else self._grad._version

    def mark(self) -> bool:
        if self._param is not None:
            self._grad = self._param.grad
            self._version = self._grad._version
        return True

    def intact(self) -> bool:
        grad = self._grad
        return self._param is None or (self._param.grad is grad and grad._version == self._version)

    def intact_at_boundary(self, grads: Grads) -> bool:
        return self.intact() and (
            all(map(is_, self._first, grads))
            or all(old is None or old is new for old, new in zip(self._first, grads, strict=False))
        )


class TorchGradients:
    def __init__(self) -> None:
        self.params: list[Tensor] = []
        self.specs: list[Spec] = []
        self._seed_key: object = None
        self._seed: Tensor = None

    def spec(self, param: Tensor) -> Spec:
        return Spec(tuple(param.shape), str(param.dtype).removeprefix("torch."), str(param.device))

    def trainable(self, param: Tensor) -> bool:
        return param.requires_grad

    def set_params(self, params: list[Tensor]) -> None:
        self.params = params
        self.specs = [self.spec(p) for p in params]
        self.device = params[0].device
        self._float64 = torch.float32 if self.device.type == "mps" else torch.float64
        self._half = any(spec.half for spec in self.specs)
        self._float32 = all(spec.dtype == "float32" for spec in self.specs)
        self._on_cpu = all(spec.device == "cpu" for spec in self.specs)
        self._norm_groups = plan_norm(self.specs)
        self._kinds: dict[tuple[Any, Any], list[int]] = {}
        for i, spec in enumerate(self.specs):
            self._kinds.setdefault((getattr(torch, spec.sum_dtype), params[i].device), []).append(i)
        self._may_borrow = [p for p in params if p.is_cuda]
        self._unowned = list(params)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def to_scalar(self, tensor: Tensor) -> Scalar:
        return tensor.detach().to(self.device, self._float64, copy=True).reshape(())

    def read(self, scalar: Scalar) -> float:
        return scalar.item() if isinstance(scalar, torch.Tensor) else scalar

    def maximum(self, a: Scalar, b: Scalar) -> Scalar:
        return torch.clamp(a, min=b)

    def or_one(self, scalar: Scalar) -> Scalar:
        return torch.where(scalar > 0, scalar, 1.0)

    def add_loss(self, total: Scalar | None, loss: Tensor, factor: Scalar) -> Scalar:
        if type(factor) is float and isinstance(total, torch.Tensor) and not loss.ndim:
            return total.add_(loss.detach(), alpha=factor)
        term = loss.detach().to(self._float64, copy=True)
        term = term.reshape(()) if loss.ndim else term
        if type(factor) is not float or factor != 1:
            term = term * factor
        return term if total is None else term + total

    def seed_for(self, loss: Tensor, seed: Scalar) -> Tensor:
        if type(seed) is not float:
            return seed.to(loss.device, loss.dtype).reshape(loss.shape)
        key = (seed, loss.dtype, loss.device, loss.ndim)
        if key != self._seed_key:
            self._seed_key, self._seed = key, torch.full_like(loss, seed)
        return self._seed

    def backward(self, loss: Tensor, seed: Scalar) -> None:
        torch.autograd.backward(loss, self.seed_for(loss, seed))
        if self._unowned:
            self._own_gradients()

    def _own_gradients(self) -> None:
        """Autograd adopts a graph's static output as `grad`, and the next replay would overwrite it."""
        waiting = []
        for param in self._unowned:
            grad = param.grad
            if grad is None:
                waiting.append(param)
            elif not grad.is_sparse and _is_borrowed(grad):
                param.grad = grad.clone()
                if not param.is_cuda and not any(param is p for p in self._may_borrow):
                    self._may_borrow.append(param)
        self._unowned = waiting

    def gradients(self) -> Grads:
        return [p.grad for p in self.params]

    def has_gradients(self) -> bool:
        return bool([1 for p in self.params if p.grad is not None])

    def has_sparse(self, grads: Grads) -> bool:
        return bool([1 for g in grads if g is not None and g.is_sparse])

    def set_gradients(self, grads: Grads) -> None:
        for param, grad in zip(self.params, grads, strict=False):
            param.grad = grad.to(param.dtype) if self._half and grad is not None else grad

    def take_gradients(self) -> Grads:
        grads = self.gradients()
        self.clear()
        return grads

    def clear(self) -> None:
        for param in self.params:
            param.grad = None
        if self._may_borrow:
            self._unowned = list({id(p): p for p in (*self._unowned, *self._may_borrow)}.values())

    def copy(self, grad: Tensor, index: int) -> Tensor:
        param, dtype = self.params[index], getattr(torch, self.specs[index].sum_dtype)
        return torch.as_tensor(grad).detach().to(param.device, dtype, copy=True)

    def add_to(self, sums: Grads, grads: Grads, factor: Scalar) -> None:
        for i, grad in enumerate(grads):
            if grad is None:
                continue
            if sums[i] is None:
                sums[i] = self.copy(grad, i).mul_(self._like(factor, i))
            elif type(factor) is float:
                sums[i].add_(grad, alpha=factor)
            else:
                sums[i].addcmul_(grad, self._like(factor, i))

    def _like(self, factor: Scalar, index: int) -> Any:
        if type(factor) is float:
            return factor
        return factor.to(self.params[index].device, getattr(torch, self.specs[index].sum_dtype))

    def _by_kind(self, grads: Grads) -> list[list[Tensor]]:
        """Groups of one dtype and device."""
        if not isinstance(grads, Blocks):
            return _grouped(grads, self._kinds.values())
        kinds: dict[tuple[Any, Any], list[Tensor]] = {}
        for block in grads:
            kinds.setdefault((block.dtype, block.device), []).append(block)
        return list(kinds.values())

    def scale(self, grads: Grads, factor: Scalar) -> None:
        for group in self._by_kind(grads):
            dtype, device = group[0].dtype, group[0].device
            if type(factor) is float:
                # A number would be turned into a tensor once for each gradient.
                torch._foreach_mul_(group, torch.full((), factor, dtype=dtype, device=device))
            else:
                torch._foreach_mul_(group, factor.to(device, dtype))

    def sum_squares(self, grads: Grads, factor: Scalar = 1.0) -> Scalar:
        if not self._on_cpu:
            norms = (torch.stack(torch._foreach_norm(group)) for group in self._by_kind(grads))
            parts = [each.square_().sum().to(self.device) for each in norms]
        elif isinstance(grads, Blocks):
            parts = [_squares_on_cpu([block]) for block in grads]
        else:
            parts = [_squares_on_cpu(group) for group in _grouped(grads, self._norm_groups)]
        if not parts:
            return 0.0
        total = parts[0].to(self._float64) if len(parts) == 1 else torch.stack(parts).sum(dtype=self._float64)
        return total if type(factor) is float and factor == 1 else total * factor

    def max_abs(self, grads: Grads) -> list[float]:
        present = [g for g in grads if g is not None and g.numel()]
        return [torch.linalg.vector_norm(g, torch.inf).item() for g in present]

    def watch(self) -> Watch:
        return TorchWatch(self.params, self.gradients())
