"""Gradient accumulation whose update is the large batch's update, on PyTorch and PaddlePaddle."""

from importlib import import_module as _import_module

from .accumulator import Accumulator
from .config import arguments
from .errors import AccumError, ConfigError, NonFiniteError, UsageError
from .passes.layers import in_pieces
from .window import Counters, Update

__version__ = "0.1.0"

__all__ = [
    "AccumError",
    "Accumulator",
    "ConfigError",
    "Counters",
    "NonFiniteError",
    "Update",
    "UsageError",
    "arguments",
    "in_pieces",
]


def __getattr__(name: str) -> object:
    if name in ("deepmd", "lightning"):
        return _import_module(f"accum.{name}")
    raise AttributeError(f"module 'accum' has no attribute {name!r}")
