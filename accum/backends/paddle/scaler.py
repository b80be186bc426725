"""Paddle's GradScaler."""

from __future__ import annotations

from typing import Any

import paddle

from ..base import Unread
from .scalars import to_scalar


class _StandIn:
    """An optimizer of one parameter that does nothing, through which a scaler learns of an overflow."""

    def __init__(self, grad: paddle.Tensor) -> None:
        self._param_groups = [{"params": [self]}]
        self._grad = grad

    def _grad_ivar(self) -> paddle.Tensor:
        return self._grad

    def step(self) -> None:
        """There is nothing to update."""


class PaddleScaler:
    def __init__(self, scaler: Any) -> None:
        self._scaler = scaler
        self.enabled: bool = scaler.is_enable()

    @classmethod
    def of(cls, scaler: Any) -> PaddleScaler | None:
        return cls(scaler) if isinstance(scaler, paddle.amp.GradScaler) else None

    def scale(self) -> Unread:
        return to_scalar(self._scaler.scale(paddle.ones([1], "float32")))

    def update(self, overflow: bool) -> None:
        # The real gradients were unscaled in the clip's pass.
        scaler = self._scaler
        scaler.step(_StandIn(paddle.full([1], float("inf") if overflow else 0.0, "float32")))
        if not scaler.is_enable():  # it turns itself off under bfloat16
            return
        # Backing off prints float(scale), which NumPy 2.4 allows only for a 0-d value.
        scaler._scale = scaler._scale.reshape([])
        scaler.update()
        scaler._scale = scaler._scale.reshape([1])
