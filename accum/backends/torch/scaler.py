"""PyTorch's GradScaler."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from ..base import Unread
from .scalars import TorchScalars


class TorchScaler:
    def __init__(self, scalars: TorchScalars, scaler: Any) -> None:
        self._scalars, self._scaler = scalars, scaler
        self.enabled: bool = scaler.is_enabled()

    @classmethod
    def of(cls, scalars: TorchScalars, scaler: Any) -> TorchScaler | None:
        return cls(scalars, scaler) if isinstance(scaler, torch.amp.GradScaler) else None

    def _full(self, value: float) -> torch.Tensor:
        return torch.full((), value, dtype=torch.float32, device=self._scalars.device)

    def scale(self) -> Unread:
        return self._scalars.of(self._scaler.scale(self._full(1.0)))

    def update(self, overflow: bool) -> None:
        # The real gradients were unscaled in the clip's pass. The scaler learns the verdict from a stand-in.
        param = self._full(0.0)
        param.grad = self._scaler.scale(self._full(torch.inf if overflow else 0.0))
        self._scaler.unscale_(SimpleNamespace(param_groups=[{"params": [param]}]))
        self._scaler.update()
