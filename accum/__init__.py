"""Gradient accumulation whose update is the large batch's update, on PyTorch and PaddlePaddle."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from .errors import AccumError, ConfigError, NonFiniteError, UsageError

if TYPE_CHECKING:
    from .accumulator import Accumulator
    from .config import arguments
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

# Imported on first use, since DeePMD-kit loads this package for users who never ask for it.
_HOMES = {
    "Accumulator": "accumulator",
    "Counters": "window",
    "Update": "window",
    "arguments": "config",
    "in_pieces": "passes.layers",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return globals().setdefault(name, getattr(_import_module(f"accum.{_HOMES[name]}"), name))
    if name in ("ase", "deepmd", "lightning"):
        return _import_module(f"accum.{name}")
    raise AttributeError(f"module 'accum' has no attribute {name!r}")
