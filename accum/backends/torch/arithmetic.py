"""Passes over PyTorch's gradients."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ...buckets import NORM_PIECE, Spec, plan_norm
from ..base import Blocks, Grads, Scalar, Unread
from .scalars import TorchScalars

# On the CPU a norm adds its squares one after another, and is up to 1% off on 16M float32 values.
# Over rows this short it is as fast, and right to 4e-7.
_ROW = 256


def _squares_on_cpu(grads: list[torch.Tensor]) -> torch.Tensor:
    if len(grads) > 1:
        return torch._utils._flatten_dense_tensors(grads).square_().sum()
    if grads[0].numel() <= NORM_PIECE:
        return grads[0].square().sum()
    flat = grads[0].reshape(-1)
    whole = flat.numel() // _ROW * _ROW
    squares = torch.linalg.vector_norm(flat[:whole].view(-1, _ROW), dim=1).square_().sum()
    return squares if whole == flat.numel() else squares + flat[whole:].square().sum()


def _grouped(grads: Grads, groups: Iterable[Iterable[int]]) -> list[list[torch.Tensor]]:
    present = ([g for g in map(grads.__getitem__, indices) if g is not None] for indices in groups)
    return [group for group in present if group]


def multiply(tensors: list[torch.Tensor], factor: Any) -> None:
    """In place, for tensors of one dtype and device."""
    dtype, device = tensors[0].dtype, tensors[0].device
    if not isinstance(factor, float):
        torch._foreach_mul_(tensors, factor.to(device, dtype))
    elif factor != 1:  # a number would be turned into a tensor once for each of them
        torch._foreach_mul_(tensors, torch.full((), factor, dtype=dtype, device=device))


class TorchArithmetic:
    def __init__(self, scalars: TorchScalars, specs: list[Spec]) -> None:
        self._scalars = scalars
        self._homes = [(torch.device(spec.device), getattr(torch, spec.sum_dtype)) for spec in specs]
        self._on_cpu = all(spec.device == "cpu" for spec in specs)
        self._norm_groups = plan_norm(specs)
        self._kinds: dict[Any, list[int]] = {}
        for i, home in enumerate(self._homes):
            self._kinds.setdefault(home, []).append(i)

    def copy(self, grad: torch.Tensor, index: int) -> torch.Tensor:
        return grad.detach().to(*self._homes[index], copy=True)

    def add_to(self, sums: Grads, grads: list[torch.Tensor], factor: Any) -> None:
        for home, indices in self._kinds.items():
            used = [i for i in indices if grads[i] is not None]
            old = [i for i in used if sums[i] is not None]
            if old and isinstance(factor, float):
                torch._foreach_add_([sums[i] for i in old], [grads[i] for i in old], alpha=factor)
            elif old:
                factors = [factor.to(*home)] * len(old)
                torch._foreach_addcmul_([sums[i] for i in old], [grads[i] for i in old], factors)
            if new := [i for i in used if sums[i] is None]:
                for i in new:
                    sums[i] = grads[i].to(home[1])
                multiply([sums[i] for i in new], factor)

    def _by_kind(self, grads: Grads | Blocks) -> list[list[torch.Tensor]]:
        """Groups of one dtype and device."""
        if not isinstance(grads, Blocks):
            return _grouped(grads, self._kinds.values())
        blocks: list[torch.Tensor] = grads
        kinds: dict[Any, list[torch.Tensor]] = {}
        for block in blocks:
            kinds.setdefault((block.dtype, block.device), []).append(block)
        return list(kinds.values())

    def scale(self, grads: Grads | Blocks, factor: Scalar) -> None:
        for group in self._by_kind(grads):
            multiply(group, factor)

    def keep_if(self, tensor: torch.Tensor, weight: torch.Tensor, stop: int | None = None) -> None:
        (tensor if stop is None else tensor[:stop]).masked_fill_(~(weight > 0).to(tensor.device), 0)

    def sum_squares(self, grads: Grads | Blocks) -> Scalar:
        if not self._on_cpu:
            norms = (torch.stack(torch._foreach_norm(group)) for group in self._by_kind(grads))
            parts = [each.square_().sum().to(self._scalars.device) for each in norms]
        elif isinstance(grads, Blocks):
            parts = [_squares_on_cpu([block]) for block in grads]
        else:
            parts = [_squares_on_cpu(group) for group in _grouped(grads, self._norm_groups)]
        if not parts:
            return 0.0
        dtype = self._scalars.dtype
        return parts[0].to(dtype) if len(parts) == 1 else torch.stack(parts).sum(dtype=dtype)

    def peak(self, grad: torch.Tensor) -> Unread:
        return self._scalars.of(torch.linalg.vector_norm(grad, torch.inf))

    def has_sparse(self, grads: list[torch.Tensor]) -> bool:
        return bool([1 for g in grads if g is not None and g.is_sparse])
