"""The framework adapters. A framework is imported only if the user's model shows that it already is."""

from __future__ import annotations

import sys
from typing import Any

from ..errors import ConfigError
from .base import Backend, Device
from .framework import Framework, framework_named


def detect(model: Any, optimizers: list[Any], group: Any, distributed: bool) -> Backend:
    """The adapter for `model`. `distributed` joins the default group even if the model is bare."""
    torch, paddle = sys.modules.get("torch"), sys.modules.get("paddle")
    if torch is not None and isinstance(model, torch.nn.Module):
        from .torch import build

        return build(model, optimizers, group, distributed)
    if paddle is not None and isinstance(model, paddle.nn.Layer):
        from .paddle import build

        return build(model, optimizers, group, distributed)
    advice = ""
    if torch is None and paddle is None:
        advice = " Neither framework is imported; install one with `pip install torch` or "
        advice += "`pip install paddlepaddle`."
    raise ConfigError(
        f"The model is a {type(model).__name__}; pass a torch.nn.Module or a paddle.nn.Layer.{advice}"
    )


def device_of(model: Any) -> Device:
    """For a trainer that runs passes outside an accumulator."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module):
        from .torch.device import TorchDevice

        return TorchDevice(model)
    from .paddle.device import PaddleDevice

    return PaddleDevice(model)


def framework_of(model: Any) -> Framework:
    torch = sys.modules.get("torch")
    return framework_named("torch" if torch is not None and isinstance(model, torch.nn.Module) else "paddle")
