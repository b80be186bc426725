"""One of DeePMD-kit's trainers as accum sees it: its attributes, and an object for each of its jobs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...runs.ranks import Ranks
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
    """One of DeePMD-kit's backends, with the class that does each job for it."""

    setup_type: type[Setup]
    data: type[Data]
    compute: type[Compute]
    monitor: type[Monitor]
    saving: type[Saving]

    @property
    def setup(self) -> Setup:
        return self.setup_type(self)


class Trainer(View):
    """A trainer of DeePMD-kit's, divided into the jobs for which accum's own loop calls it."""

    def __init__(self, stock: Any, variant: Variant) -> None:
        patches.TABLE.warn_if_untested("Check your input with `accum verify`.", log.warning)
        super().__init__(stock, variant)
        self.variant, self.team = variant, Ranks(self.framework, self.rank, self.ranks)
        self.data, self.compute = variant.data(self, variant.setup), variant.compute(self)
        self.monitor, self.saving = variant.monitor(self), variant.saving(self)
