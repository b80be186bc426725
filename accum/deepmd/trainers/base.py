"""A stock trainer as accum sees it: its facts, and a part for each job."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..internals import TESTED_VERSIONS, log
from .compute import Compute
from .data import Data
from .monitor import Monitor
from .saving import Saving
from .setup import Setup
from .view import Package, View

NEEDS = (
    "wrapper optimizer lr_schedule num_steps start_step restart_training rank world_size "
    "gradient_max_norm multi_task model_keys model_prob model loss get_data training_data "
    "validation_data disp_file disp_freq save_ckpt save_freq display_in_training timing_in_training "
    "change_bias_after_training"
)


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
        from deepmd import __version__

        if __version__ not in TESTED_VERSIONS:
            log.warning(
                "accum is tested with DeePMD-kit %s, not %s. Check your input with `accum verify`.",
                " and ".join(TESTED_VERSIONS),
                __version__,
            )
        super().__init__(stock, variant)
        self.data, self.compute = variant.data(self, variant.setup), variant.compute(self)
        self.monitor, self.saving = variant.monitor(self), variant.saving(self)
