"""Validation, testing and prediction of a NequIP module, in passes that fit."""

from __future__ import annotations

import logging
from contextlib import AbstractContextManager
from typing import Any

from ..passes.potential import Outputs
from ..passes.runner import Runner
from . import patches
from .batches import Data, NequipBatch
from .potential import NequipPotential, fields_read_by

log = logging.getLogger("accum")


class EvaluatedPotential(NequipPotential):
    def predict(self, batch: NequipBatch) -> Outputs:
        """A batch that runs whole keeps all that the model returns."""
        return self._forward(batch.data.copy()) if batch.is_whole else super().predict(batch)


class Evaluation:
    def __init__(self, trainer: Any, module: Any, max_atoms: int | str | None) -> None:
        read = fields_read_by([*module.val_metrics, *module.test_metrics])
        if read is not None:  # NequIP's writers of XYZ files name further fields
            read |= {field for each in trainer.callbacks for field in getattr(each, "extra_fields", ())}
        self._module, self._potential = module, EvaluatedPotential(module, module.forward, read)
        say = log.debug if module.global_rank else log.info
        self._runner = Runner(self._potential, max_atoms, say=say, announces=True)

    def cutting(self) -> AbstractContextManager[Any]:
        """The context for one batch. The module's own step and metrics see it whole."""
        return patches.FORWARD.replace(self._forward, on=self._module)

    def _forward(self, data: Data) -> Data:
        batch = NequipBatch.of([data])
        return self._potential.with_inputs(self._runner.predict(batch), batch)
