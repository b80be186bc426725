"""The PaddlePaddle adapter.

Its hot paths call `_C_ops`, since the public functions spend several times as long in Python as a small
tensor's kernel takes. A gradient is never multiplied in place by a tensor, which can change its dtype, and a
number is never added to a float64 tensor, which Paddle 2.6 does in float32.
"""

from __future__ import annotations

from typing import Any

from ..base import Backend
from .device import PaddleDevice
from .gradients import PaddleGradients
from .model import PaddleModel
from .optimizers import PaddleOptimizers
from .replay import PaddleReplay
from .scalars import PaddleScalars
from .scaler import PaddleScaler


def build(model: Any, optimizers: list[Any], group: Any, distributed: bool) -> Backend:
    gradients, stepped = PaddleGradients(), PaddleOptimizers(optimizers)
    wrapped = PaddleModel(model, stepped, gradients, group, distributed)
    stepped.check_kinds()  # after the model, which names the layouts that bring other kinds
    return Backend(
        "paddle",
        wrapped,
        stepped,
        gradients,
        PaddleScalars(),
        PaddleReplay(model, wrapped.statistics),
        PaddleDevice(model),
        PaddleScaler.of,
    )
