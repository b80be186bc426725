"""Whatever runs a model and does not train it: validation, tables, plots, pseudolabels and estimated E0s.

MACE's own functions see whole batches, and only the model sees pieces.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from mace.tools.torch_geometric import Batch

from .pieces import PREDICTIONS, Passes, bare

_REPORTED = (*PREDICTIONS, "interaction_energy", "charges")


class _Inputs(dict[str, Any]):
    """The model is given a batch as a dict, which no longer says where its frames begin."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(iter(batch))
        self.batch = batch


class _InPieces:
    """Stands in for the model."""

    def __init__(self, model: Any, passes: Passes) -> None:
        self._model, self._passes = model, passes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def to(self, device: Any) -> _InPieces:
        self._model.to(device)
        return self

    def __call__(self, inputs: _Inputs, **wanted: bool) -> dict[str, Any]:
        def call(model: Any, own: dict[str, Any]) -> dict[str, Any]:
            outputs = model(dict(own), **wanted)
            return {name: outputs[name].detach() for name in _REPORTED if outputs.get(name) is not None}

        parts = self._passes.run(self._model, inputs.batch, call, lambda run, pieces: list(map(run, pieces)))
        if len(parts) == 1:
            return parts[0]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def in_pieces(passes_of: Callable[[Any], Passes], stock: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """Stands in for `stock`, one of whose arguments is a model, and runs it."""
    given = inspect.signature(stock).bind(*args, **named).arguments
    name = "model" if "model" in given else "foundation_model"
    model = bare(given[name])  # DDP's forward holds a collective, and ranks have different numbers of pieces
    with patch.object(Batch, "to_dict", lambda batch: _Inputs(batch)):
        return stock(**{**given, name: _InPieces(model, passes_of(model))})
