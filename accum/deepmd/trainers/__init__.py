"""All that accum knows of DeePMD-kit's trainers: a file for each job, and one for each variant."""

from __future__ import annotations

from typing import Any

from ... import ConfigError
from ..patches import IS_OLDER
from .base import Trainer, Variant
from .older import OLDER_PD, OLDER_PT, OLDER_PT_EXPT
from .origin import Origin, origin_of
from .pd import PD
from .pt import PT
from .pt_expt import PT_EXPT
from .view import Package

__all__ = ["VARIANTS", "Origin", "Package", "Trainer", "Variant", "origin_of", "variant_of"]

VARIANTS = {"pytorch": PT, "paddle": PD, "pytorch-exportable": PT_EXPT}
if IS_OLDER:
    VARIANTS = {"pytorch": OLDER_PT, "paddle": OLDER_PD, "pytorch-exportable": OLDER_PT_EXPT}


def variant_of(stock: Any) -> Variant:
    for cls in type(stock).__mro__:
        for variant in VARIANTS.values():
            if cls.__module__.startswith(f"deepmd.{variant.name}."):
                return variant
    raise ConfigError(f"trainer is a {type(stock).__name__}; pass the Trainer of deepmd.pt, .pd or .pt_expt.")
