"""Single numbers on PyTorch's device."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..base import Scalar, Unread


class TorchScalars:
    def place(self, device: Any) -> None:
        self.device = device
        self.dtype = torch.float32 if device.type == "mps" else torch.float64

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def of(self, tensor: torch.Tensor) -> Unread:
        # A copy to the host must be waited for; one from it need not.
        value = tensor.detach().to(self.device, self.dtype, copy=True, non_blocking=tensor.is_cpu)
        return value.reshape(()) if value.ndim else value

    def like(self, tensor: torch.Tensor, value: Any) -> torch.Tensor:
        if isinstance(value, float):
            return torch.full_like(tensor, value)
        return value.to(tensor.device, tensor.dtype).reshape(tensor.shape)

    def kind(self, tensor: torch.Tensor) -> Hashable:
        return tensor.dtype, tensor.device, tensor.ndim

    def read(self, values: Sequence[Unread]) -> list[float]:
        return torch.stack(list(values)).tolist()

    def _tensor(self, value: Scalar) -> torch.Tensor:
        if isinstance(value, float):
            return torch.full((), value, dtype=self.dtype, device=self.device)
        return value

    def add(self, a: Scalar, b: Scalar) -> Unread:
        return self._tensor(a) + b

    def maximum(self, a: Scalar, b: Scalar) -> Unread:
        return torch.clamp(self._tensor(a), min=b)

    def or_one(self, value: torch.Tensor) -> Unread:
        return torch.where(value > 0, value, 1.0)

    def add_loss(self, total: Any, loss: torch.Tensor, factor: Scalar) -> Unread:
        total = self._tensor(total)
        if isinstance(factor, float) and not loss.ndim and loss.device == self.device:
            return total.add_(loss.detach(), alpha=factor)
        return total.add_(self.of(loss) * factor)
