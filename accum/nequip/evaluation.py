"""Validation and testing of a NequIP module, in passes that fit."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

from ..passes.frames import Frames
from .batches import Batch, Data, detached, joined
from .passes import Model, Passes


class Evaluation:
    def __init__(self, module: Any, max_atoms: int | str | None) -> None:
        self._module = module
        self._passes = Passes(module, [*module.val_metrics, *module.test_metrics], "evaluating", max_atoms)

    def cutting(self) -> AbstractContextManager[Any]:
        """The context for one batch. The module's own step and metrics see it whole."""
        return patch.object(self._module, "forward", partial(self._forward, self._module.forward))

    def _forward(self, stock: Model, data: Data) -> Data:
        passes, batch = self._passes, Batch([data])

        def work(forward: Callable[[Frames], Data], pieces: list[Frames]) -> Data:
            if len(pieces) == 1:
                return forward(pieces[0])
            return passes.output(batch, joined([detached(passes.predictions(forward(p))) for p in pieces]))

        return passes.run(stock, batch, work)
