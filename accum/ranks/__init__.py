"""Checks an accumulator's objects against each other and against the other ranks, and picks the layout."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from ..backends.base import Backend, Collective, Tensor
from ..errors import ConfigError
from ..sums.open import Sums
from .agreement import require_agreement
from .layout import Alone
from .overlapped import Overlapped
from .replicas import Replicas
from .sharded import Sharded

log = logging.getLogger("accum")


def _refusals(
    backend: Backend, settings: dict[str, Any], schedulers: Sequence[Any], allreduce: Collective | None
) -> Iterator[str]:
    model, overlap = backend.model, settings["overlap"]
    yield from model.refusals(overlap)
    yield from backend.optimizers.refusals(bool(settings["max_grad_norm"]), schedulers)
    if model.has_sparse_layer():
        yield "Sparse gradients are not supported; build the embedding with sparse=False."
    if allreduce is not None and model.link is None:
        yield (
            "allreduce needs a process group, over which accum pools weights and counts. "
            "Initialise the framework's distributed package first, or leave allreduce out."
        )
    if allreduce is not None and (overlap or model.sharded):
        yield "allreduce would never run, because overlap=True and FSDP2 reduce by themselves. Leave it out."
    if model.sharded and (settings["budget"] or settings["nonfinite"] == "drop"):
        yield 'FSDP2 needs the same micro-steps on every rank, so leave out budget and nonfinite="drop".'
    if overlap and model.link is not None and any(spec.half for spec in backend.gradients.specs):
        yield "overlap=True would reduce float16 or bfloat16 gradients in half precision. Leave it out."


def agree(
    backend: Backend,
    settings: dict[str, Any],
    schedulers: Sequence[Any],
    scaler: Any,
    allreduce: Collective | None,
) -> None:
    """Raise, on every rank together, if these objects and settings cannot give the large batch's update."""
    clip, refusal = settings["max_grad_norm"], next(_refusals(backend, settings, schedulers, allreduce), None)
    if backend.model.link is not None:
        shared = {
            "parameter shapes": [f"{list(spec.shape)} {spec.dtype}" for spec in backend.gradients.specs],
            "buffer shapes": [str(list(buffer.shape)) for buffer in backend.model.buffers()],
            "max_grad_norm": float(clip) if clip else None,
            "lr_scale": float(settings["lr_scale"]),
            **{name: settings[name] for name in ("nonfinite", "overlap", "noise_scale")},
            "having a scaler": scaler is not None,
            "having an allreduce": allreduce is not None,
            "the number of schedulers": len(schedulers),
        }
        require_agreement(backend.model.link, shared, refusal)
    if refusal:
        raise ConfigError(refusal)


def connect(
    backend: Backend, sums: Sums, params: list[Tensor], overlap: bool, allreduce: Collective | None
) -> Alone:
    """The layout that pools this accumulator's windows, with the replicas made equal."""
    model, link = backend.model, backend.model.link
    if link is None and model.world_size > 1:
        log.warning(
            "The model is not wrapped and no `group` was given, so each of the %d processes trains alone.",
            model.world_size,
        )
    if link is not None and model.sharded:
        return Sharded(backend, sums, link)
    if link is None or (link.size == 1 and allreduce is None):
        return Alone(backend, sums)
    if overlap:
        layout: Alone = Overlapped(backend, sums, link, model.reducer())
    else:
        layout = Replicas(backend, sums, link, allreduce)
    link.broadcast(params + model.buffers(), 0)
    return layout
