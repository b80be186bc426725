"""Cuts a batch into pieces of whole frames, and makes them smaller when memory runs out."""

from __future__ import annotations

import gc
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from mace.tools.torch_geometric import Batch, Data

from ..errors import AccumError, says_out_of_memory

log = logging.getLogger("accum")

T = TypeVar("T")

# What MACE's losses and metrics read from the model. Each has a row for every frame or for every atom.
PREDICTIONS = ("energy", "forces", "virials", "stress", "dipole", "polarizability", "magforces")


class Piece(NamedTuple):
    """Consecutive frames of a batch. The counts also tell `backward_pieces` how many rows to expect."""

    where: slice
    frames: int
    atoms: int


class Cutter:
    def __init__(self, max_atoms: int | str | None) -> None:
        self._adapts = max_atoms == "auto"
        self._max_atoms = max_atoms if isinstance(max_atoms, int) else math.inf
        self._running: Piece | None = None

    def run(self, batch: Batch, max_frames: float, work: Callable[[list[Piece]], T]) -> T:
        """`work(pieces)`, begun again on smaller pieces each time that one of them does not fit."""
        sizes = batch.ptr.diff().tolist()
        while True:
            self._running = None
            try:
                return work(self._cut(sizes, max_frames))
            except (MemoryError, RuntimeError) as error:
                if self._running is None or not says_out_of_memory(error):
                    raise
                self._shrink(self._running, error)
            # Outside the handler, so that the traceback no longer holds the failed pass's tensors.
            gc.collect()
            torch.cuda.empty_cache()

    def inputs(self, batch: Batch, piece: Piece) -> dict[str, Any]:
        """The model's input for `piece`, which is blamed for any lack of memory until `passes_done()`."""
        self._running = piece
        # MACE's own class of frames cannot be built empty, which taking a batch apart needs.
        batch.__data_class__ = Data
        return Batch.from_data_list(batch.index_select(piece.where)).to_dict()

    def passes_done(self) -> None:
        self._running = None

    def _cut(self, sizes: list[int], max_frames: float) -> list[Piece]:
        pieces, start, atoms = [], 0, 0
        for end, size in enumerate(sizes, 1):
            atoms += size
            if end == len(sizes) or end - start >= max_frames or atoms + sizes[end] > self._max_atoms:
                pieces.append(Piece(slice(start, end), end - start, atoms))
                start, atoms = end, 0
        return pieces

    def _shrink(self, piece: Piece, error: Exception) -> None:
        if piece.frames == 1:
            raise AccumError(
                f"One frame of {piece.atoms} atoms does not fit in memory, and a frame cannot be split. "
                "Use a smaller model or --r_max, or a device with more memory."
            ) from error
        if not self._adapts:
            raise AccumError(
                f"A piece of {piece.frames} frames and {piece.atoms} atoms does not fit in memory. "
                f"Pass a --max_atoms below {piece.atoms}, or --max_atoms auto."
            ) from error
        self._max_atoms = (piece.atoms + 1) // 2
        log.warning(
            "accum: out of memory on %d frames; going on with --max_atoms %d.", piece.frames, self._max_atoms
        )


@contextmanager
def electrostatics_of(batch: Batch, model: Any) -> Iterator[None]:
    """Make PolarMACE treat each piece as it would the whole batch.

    It sums a molecule's electrostatics in real space, unless any frame beside it is periodic.
    """
    if getattr(model, "pbc_handling", None) != "auto" or not batch.pbc.any():
        yield
        return
    model.set_electrostatic_pbcs("mixed_periodic")
    try:
        yield
    finally:
        model.set_electrostatic_pbcs("auto")


def bare(model: Any) -> Any:
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
