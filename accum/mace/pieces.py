"""A batch's passes: pieces of whole frames, and a frame that does not fit with its layers in pieces."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from mace.tools.torch_geometric import Batch, Data

from ..backends import device_of
from ..passes.cut_layers import cutting
from ..passes.executor import Executor
from ..passes.frames import FramePasses, Frames, Graphs
from . import layers

log = logging.getLogger("accum")

T = TypeVar("T")
Call = Callable[[Any, dict[str, Any]], dict[str, Any]]
"""From a model and its input to the outputs that are used."""

# What MACE's losses and metrics read from the model. Each has a row for every frame or for every atom.
PREDICTIONS = ("energy", "forces", "virials", "stress", "dipole", "polarizability", "magforces")
_OF_EDGES = ("shifts", "unit_shifts")


class Passes:
    """Those of one model in one use. `max_frames` bounds a piece beside `max_atoms`."""

    def __init__(
        self, model: Any, use: str, max_atoms: int | str | None, max_frames: float, readers: int
    ) -> None:
        self._model, self._max_frames = bare(model), max_frames
        self.executor = Executor(device_of(self._model), max_atoms, "--max_atoms", readers)
        self._layers = layers.layers_of(self._model)
        self._passes = FramePasses(self.executor, bool(self._layers), use, log.info)
        self.finished = self._passes.finished

    def run(
        self,
        model: Any,
        batch: Batch,
        call: Call,
        work: Callable[[Callable[[Frames], dict[str, Any]], list[Frames]], T],
        undo: Callable[[], object] = lambda: None,
    ) -> T:
        """`work(forward, pieces)`, begun again after `undo()` if a piece does not fit.

        `model` may be a wrapper of the one that this was made for.
        """

        def forward(where: slice, inner: int | None) -> dict[str, Any]:
            with cutting(self._layers, inner) if inner else nullcontext():
                return call(model, frames_of(batch, where).to_dict())

        def trial(where: slice, count: int | None) -> tuple[int, int]:
            sample = _part_of_a_frame(frames_of(batch, where), count) if count else frames_of(batch, where)
            outputs = call(self._model, sample.to_dict()).values()
            if roots := [output.sum() for output in outputs if output is not None and output.requires_grad]:
                trained = [param for param in self._model.parameters() if param.requires_grad]
                torch.autograd.grad(roots, trained, allow_unused=True)
            return sample.num_nodes, sample.num_edges

        graphs = Graphs(
            batch.ptr.diff().cpu().numpy(), np.diff(batch.__slices__["edge_index"]), forward, trial
        )
        with electrostatics(self._model, is_periodic(batch)):
            return self._passes.run(graphs, work, undo, self._max_frames)


def frames_of(batch: Batch, where: slice | list[int]) -> Batch:
    if where == slice(0, batch.num_graphs):
        return batch
    batch.__data_class__ = Data  # MACE's own class cannot be built empty, which taking a batch apart needs
    return Batch.from_data_list(batch.index_select(where)).to(batch.ptr.device)


def _part_of_a_frame(frame: Batch, count: int) -> Batch:
    """The first `count` atoms with as many edges as they have. It costs what they do, and means nothing."""
    frame.__data_class__ = Data
    part, heard = frame.get_example(0), frame.edge_index[1] < count
    for key, value in part:
        if key == "edge_index":
            senders, receivers = value[:, heard]
            part[key] = torch.stack([(receivers + 1 + senders % (count - 1)) % count, receivers])
        elif key in _OF_EDGES:
            part[key] = value[heard]
        elif isinstance(value, torch.Tensor) and value.shape[:1] == (frame.num_nodes,):
            part[key] = value[:count]
    part.num_nodes = count
    return Batch.from_data_list([part]).to(frame.ptr.device)


def is_periodic(batch: Batch) -> bool:
    return batch["pbc"] is not None and bool(batch.pbc.any())


@contextmanager
def electrostatics(model: Any, periodic: bool) -> Iterator[None]:
    """Make PolarMACE treat each piece as it would the whole batch.

    It sums a molecule's electrostatics in real space, unless any frame beside it is periodic.
    """
    if getattr(model, "pbc_handling", None) != "auto" or not periodic:
        yield
        return
    model.set_electrostatic_pbcs("mixed_periodic")
    try:
        yield
    finally:
        model.set_electrostatic_pbcs("auto")


def bare(model: Any) -> Any:
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
