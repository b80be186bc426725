"""One class for each of DeePMD-kit's trainers, which holds all that accum knows of it."""

from __future__ import annotations

from typing import Any

from ... import ConfigError
from ..internals import installed_release
from .base import Trainer
from .older import OlderPd, OlderPt, OlderPtExpt
from .pd import Pd
from .pt import Pt
from .pt_expt import PtExpt

__all__ = ["BACKENDS", "Trainer", "backend_of"]

BACKENDS: dict[str, type[Trainer]] = {"pytorch": Pt, "paddle": Pd, "pytorch-exportable": PtExpt}
if installed_release()[:2] == (3, 1):
    BACKENDS = {"pytorch": OlderPt, "paddle": OlderPd, "pytorch-exportable": OlderPtExpt}


def backend_of(stock: Any) -> type[Trainer]:
    for cls in type(stock).__mro__:
        for backend in BACKENDS.values():
            if cls.__module__.startswith(f"deepmd.{backend.name}."):
                return backend
    raise ConfigError(f"trainer is a {type(stock).__name__}; pass the Trainer of deepmd.pt, .pd or .pt_expt.")
