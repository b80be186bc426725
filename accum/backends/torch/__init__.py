"""The PyTorch adapter."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..base import Backend
from .device import TorchDevice
from .gradients import TorchGradients
from .model import TorchModel
from .optimizers import TorchOptimizers
from .replay import TorchReplay
from .scalars import TorchScalars
from .scaler import TorchScaler
from .sharded import ShardedGradients, ShardedModel, sharded_modules


def build(model: Any, optimizers: list[Any], group: Any, distributed: bool) -> Backend:
    sharded, scalars = bool(sharded_modules(model)), TorchScalars()
    gradients = (ShardedGradients if sharded else TorchGradients)(scalars)
    stepped = TorchOptimizers(optimizers, gradients)
    wrapped = (ShardedModel if sharded else TorchModel)(model, stepped, gradients, group, distributed)
    return Backend(
        "torch",
        wrapped,
        stepped,
        gradients,
        scalars,
        TorchReplay(model, gradients),
        TorchDevice(model),
        partial(TorchScaler.of, scalars),
    )
