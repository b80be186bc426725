"""Has the model of NequIP's ASE calculator run its layers in pieces, if a system needs that."""

from __future__ import annotations

import logging
from contextlib import AbstractContextManager
from typing import Any

import torch
from nequip.integrations.ase import NequIPCalculator

from .. import ConfigError
from ..passes.runner import Runner
from . import patches
from .batches import Data, NequipBatch
from .evaluation import EvaluatedPotential

log = logging.getLogger("accum")


class Cutter:
    def __init__(self, calculator: Any, max_atoms: int | str | None) -> None:
        patches.NEQUIP.check(calculator=calculator)
        patches.NEQUIP.warn_if_untested("Compare one result with the calculator's own before you rely on it.")
        model = calculator.model
        is_eager = any(hasattr(module, "is_compile_graph_model") for module in model.modules())
        if isinstance(model, torch.jit.ScriptModule) or not is_eager:
            raise ConfigError(
                "The calculator's model is compiled, so accum cannot cut its layers. Load the checkpoint or the "
                'package that it was compiled from: NequIPCalculator._from_saved_model("model.nequip.zip").'
            )
        extra = patches.EXTRA_OUTPUTS
        reads_more = extra.original(type(calculator)) is not extra.original(NequIPCalculator)
        potential = EvaluatedPotential(model, calculator.call_model, None if reads_more else ())
        self._calculator = calculator
        self._runner = Runner(potential, max_atoms, say=log.info, announces=True)

    def cutting(self) -> AbstractContextManager[None]:
        return patches.CALL_MODEL.replace(self._call_model, on=self._calculator)

    def _call_model(self, data: Data) -> Data:
        """The neighbours in `data` are those that the calculator has found."""
        return self._runner.predict(NequipBatch.of([data]))
