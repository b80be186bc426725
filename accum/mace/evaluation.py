"""MACE's validation, error tables and plots. They see whole batches, and only the model sees pieces."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .pieces import PREDICTIONS, Cutter, Piece, bare, electrostatics_of

_REPORTED = (*PREDICTIONS, "interaction_energy")


class _InPieces:
    """Stands in for the model, and answers for the batch that `watch` gave out last."""

    def __init__(self, model: Any, cutter: Cutter, max_frames: float) -> None:
        # DDP's forward holds a collective, and the ranks have different numbers of pieces.
        self._model = bare(model)
        self._cutter, self._max_frames = cutter, max_frames
        self._batch: Any = None
        self.parameters = self._model.parameters

    def watch(self, loader: Iterable[Any]) -> Iterator[Any]:
        """The model is given a batch as a dict, which no longer says where its frames begin."""
        for batch in loader:
            self._batch = batch
            yield batch

    def __call__(self, _: dict[str, Any], **wanted: bool) -> dict[str, Any]:
        def forward(piece: Piece) -> dict[str, Any]:
            outputs = self._model(self._cutter.inputs(self._batch, piece), **wanted)
            return {name: outputs[name].detach() for name in _REPORTED if outputs.get(name) is not None}

        with electrostatics_of(self._batch, self._model):
            parts = self._cutter.run(self._batch, self._max_frames, lambda pieces: list(map(forward, pieces)))
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def evaluate(
    stock: Callable[..., Any], cutter: Cutter, max_frames: float, model: Any, data_loader: Any, **rest: Any
) -> Any:
    """Stands in for `mace.tools.evaluate`, and runs it."""
    cut = _InPieces(model, cutter, max_frames)
    return stock(model=cut, data_loader=cut.watch(data_loader), **rest)


def model_inference(
    stock: Callable[..., Any],
    cutter: Cutter,
    max_frames: float,
    all_data_loaders: dict[str, Any],
    model: Any,
    *rest: Any,
    **keywords: Any,
) -> Any:
    """Stands in for the function behind MACE's plots, and runs it."""
    cut = _InPieces(model, cutter, max_frames)
    return stock(
        {name: cut.watch(loader) for name, loader in all_data_loaders.items()}, cut, *rest, **keywords
    )
