"""A stock trainer as accum sees it: its facts, and a part for each job."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .. import patches
from ..internals import log
from .compute import Compute
from .data import Data
from .monitor import Monitor
from .saving import Saving
from .setup import Setup
from .view import Package, View


@dataclass(frozen=True, kw_only=True)
class Variant(Package):
    """A package, and how each job is done in it."""

    setup_type: type[Setup]
    data: type[Data]
    compute: type[Compute]
    monitor: type[Monitor]
    saving: type[Saving]

    @property
    def setup(self) -> Setup:
        return self.setup_type(self)


class Trainer(View):
    """accum runs its own loop, and calls stock for each thing that is done in it."""

    def __init__(self, stock: Any, variant: Variant) -> None:
        patches.TABLE.warn_if_untested("Check your input with `accum verify`.", log.warning)
        super().__init__(stock, variant)
        self.data, self.compute = variant.data(self, variant.setup), variant.compute(self)
        self.monitor, self.saving = variant.monitor(self), variant.saving(self)
