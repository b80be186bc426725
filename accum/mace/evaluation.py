"""Whatever runs a model and does not train it: validation, tables, plots, pseudolabels and estimated E0s.

MACE's own functions see whole batches, and only the model sees pieces.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..passes.pooling import Exchanges
from ..passes.runner import Runner
from ..runs.ranks import Ranks
from . import patches
from .potential import PREDICTIONS, MaceBatch, MacePotential

_REPORTED = (*PREDICTIONS, "interaction_energy", "charges")


class Inputs(dict[str, Any]):
    """A batch as the dict that the model is given, which still knows the batch."""

    def __init__(self, batch: Any) -> None:
        super().__init__(iter(batch))
        self.batch = batch


def remembering_batches() -> AbstractContextManager[None]:
    """In this context a model that MACE calls is given `Inputs`."""
    return patches.TO_DICT.replace(lambda batch: Inputs(batch))


def bare(model: Any) -> Any:
    """DDP's forward pass holds a collective, and ranks have different numbers of pieces."""
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


class _InPieces:
    """Stands in for the model."""

    def __init__(self, model: Any, predict: Callable[..., dict[str, Any]]) -> None:
        self._model, self._predict = model, predict

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def to(self, device: Any) -> _InPieces:
        self._model.to(device)
        return self

    def __call__(self, inputs: Inputs, **keywords: bool) -> dict[str, Any]:
        return self._predict(MaceBatch.of(inputs.batch), keywords)


class Evaluator:
    """With `ranks`, every rank is given the same batches, runs a part of each, and gets all the outputs.

    `wanted` names the model's outputs that are kept.
    """

    def __init__(
        self,
        max_atoms: int | str | None,
        readers: int,
        ranks: Ranks | None = None,
        wanted: Sequence[str] = _REPORTED,
        say: Callable[[str], object] = logging.info,
    ) -> None:
        self._max_atoms, self._readers, self._ranks = max_atoms, readers, ranks
        self._wanted, self._say = wanted, say
        self._potential: MacePotential | None = None

    def run(self, stock: Callable[..., Any], *args: Any, **named: Any) -> Any:
        """Call `stock`, one of whose arguments is a model, with that model in pieces."""
        given = inspect.signature(stock).bind(*args, **named).arguments
        name = "model" if "model" in given else "foundation_model"
        model = bare(given[name])
        if self._potential is None or self._potential.model is not model:
            self._potential = MacePotential(model, {}, self._wanted)
            self._runner = Runner(
                self._potential,
                self._max_atoms,
                setting="--max_atoms",
                readers=self._readers,
                say=self._say,
                announces=True,
            )
        with remembering_batches():
            return stock(**{**given, name: _InPieces(model, self._predict)})

    def _predict(self, batch: MaceBatch, keywords: dict[str, bool]) -> dict[str, Any]:
        assert self._potential is not None
        self._potential.keywords, ranks = keywords, self._ranks
        return self._runner.predict(batch, ranks and Exchanges(ranks.gather, ranks.rank, ranks.size, 1))
