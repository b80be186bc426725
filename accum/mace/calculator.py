"""Has each model of one of MACE's ASE calculators run its layers in pieces, if a system needs that."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from .. import ConfigError
from ..passes.potential import Outputs, counts_of_graph
from ..passes.runner import Runner
from . import patches
from .potential import MaceBatch, MacePotential

log = logging.getLogger("accum")

# These vectorise a backward pass over every coordinate, which a layer in pieces does not allow.
_RUN_WHOLE = ("compute_hessian", "compute_dielectric_derivatives")


class _Member(MacePotential):
    """One model of the calculator. All that it is called with counts as one frame, padding included."""

    def __init__(self, model: Any, max_atoms: int | str | None) -> None:
        patches.MACE.check(model=model)
        super().__init__(model, {}, forward=model.forward)
        self._runner = Runner(self, max_atoms, say=log.info, announces=True)
        self._not_tensors: dict[str, Any] = {}

    def predict(self, batch: MaceBatch) -> Outputs:
        outputs = self._forward(batch.inputs(), **self.keywords)
        self._not_tensors = {name: value for name, value in outputs.items() if not torch.is_tensor(value)}
        return {name: value for name, value in outputs.items() if torch.is_tensor(value)}

    def forward(self, data: dict[str, Any], **keywords: Any) -> dict[str, Any]:
        """Stands in for the model's. The neighbours in `data` are those that the calculator has found."""
        if any(map(keywords.get, _RUN_WHOLE)):
            return self._forward(data, **keywords)
        self.keywords = keywords
        counts = counts_of_graph(np.array([len(data["positions"])]), data["edge_index"][1].cpu().numpy())
        outputs = self._runner.predict(MaceBatch(None, slice(0, 1), counts, periodic=False, sample=data))
        return {**self._not_tensors, **outputs}


class Cutter:
    def __init__(self, calculator: Any, max_atoms: int | str | None) -> None:
        patches.MACE.warn_if_untested("Compare one result with the calculator's own before you rely on it.")
        models = calculator.models
        if calculator.use_compile or any(isinstance(model, torch.jit.ScriptModule) for model in models):
            raise ConfigError(
                "The calculator's model is compiled, so accum cannot cut its layers. Build the calculator "
                "without compile_mode, from the .model file whose name does not end in _compiled.model."
            )
        if any(hasattr(model, "magmom_mace") for model in models):
            raise ConfigError(
                "A self-consistent magnetic model keeps its moments from one call to the next, so accum cannot "
                "measure it. Use this calculator by itself."
            )
        self._members = [_Member(model, max_atoms) for model in {id(m): m for m in models}.values()]

    @contextmanager
    def cutting(self) -> Iterator[None]:
        with ExitStack() as undo:
            for member in self._members:
                undo.enter_context(patches.MODEL_FORWARD.replace(member.forward, on=member.model))
            yield
