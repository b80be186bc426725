"""A batch's passes: pieces of whole frames, and a frame that does not fit with its layers in pieces."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from nequip.data import AtomicDataDict as Keys

from ..backends import device_of
from ..passes.cut_layers import cutting
from ..passes.executor import Executor
from ..passes.frames import FramePasses, Frames, Graphs
from .batches import Batch, Data, kind_of
from .layers import layers_of, name_of

log = logging.getLogger("accum")

T = TypeVar("T")
Model = Callable[[Data], Data]

_INNER = {Keys.NODE_FEATURES_KEY, Keys.NODE_ATTRS_KEY, Keys.FEATURE_NORM_FACTOR_KEY}
_NAME_THEIR_FIELD = {"BaseModifier", "PerAtomModifier", "MappedFieldModifier"}


class Passes:
    """Those of one module in one use. `managers` are the `MetricsManager`s that read the outputs."""

    def __init__(self, module: Any, managers: Iterable[Any], use: str, max_atoms: int | str | None) -> None:
        self._module = module
        self._inputs = {field for model in module.model.values() for field in model.model_input_fields}
        fields = [entry.field for each in managers if each is not None for entry in each.entries.values()]
        self._named = {field.field for field in fields if name_of(field) in _NAME_THEIR_FIELD}
        self._keeps_all = any(name_of(field) not in _NAME_THEIR_FIELD for field in fields)
        self._layers = layers_of(module.model, self._keeps_all or any(map(_is_inner, self._named)))
        executor = Executor(device_of(module), max_atoms, "max_atoms")
        say = log.debug if module.global_rank else log.info
        self._passes = FramePasses(executor, bool(self._layers), use, say)

    def run(
        self, model: Model, batch: Batch, work: Callable[[Callable[[Frames], Data], list[Frames]], T]
    ) -> T:
        """`work(forward, pieces)`, begun again if a piece does not fit."""

        def forward(where: slice, inner: int | None) -> Data:
            with cutting(self._layers, inner) if inner else nullcontext():
                output = model((data := batch.frames(where)).copy())
            # A compiled model also hands the labels back, but not for a single frame.
            return {k: value for k, value in output.items() if k in self._inputs or value is not data.get(k)}

        def trial(where: slice, count: int | None) -> tuple[int, int]:
            sample = batch.sample(where.start, count) if count else batch.frames(where)
            with ExitStack() as undo:  # a trial must not be what NequIP traces and compiles
                for each in self._module.model.values():
                    if each.is_compile_graph_model:
                        eager: Any = super(type(each), each)
                        undo.enter_context(patch.object(each, "forward", eager.forward))
                outputs = self.predictions(model(sample)).values()
            if self._module.training and (roots := [value.sum() for value in outputs if value.requires_grad]):
                trained = [param for param in self._module.parameters() if param.requires_grad]
                torch.autograd.grad(roots, trained, allow_unused=True)
            return Keys.num_nodes(sample), Keys.num_edges(sample)

        return self._passes.run(Graphs(batch.atoms, batch.edges, forward, trial), work)

    def predictions(self, output: Data) -> Data:
        """What is joined over the pieces. The model's inner features are left out, unless they are read."""
        return {
            field: value
            for field, value in output.items()
            if kind_of(field) and field not in self._inputs and value.is_floating_point()
            if (self._keeps_all or field in self._named or not _is_inner(field))
            and (value.numel() or kind_of(field) == "edge")  # without a cell, the stress is empty
        }

    def output(self, batch: Batch, predictions: Data) -> Data:
        """As the model would return it for the whole batch."""
        return {**{field: v for field, v in batch.data.items() if field in self._inputs}, **predictions}


def _is_inner(field: str) -> bool:
    return field in _INNER or kind_of(field) == "edge"
