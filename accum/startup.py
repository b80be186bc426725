"""Checks an accumulator's objects against each other and against the other ranks, and picks the layout."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from . import handshake
from .backends.base import Backend, Collective, Tensor
from .errors import ConfigError
from .ranks import Alone, Overlapped, Replicas, Sharded
from .sums import Sums

log = logging.getLogger("accum")


def as_list(value: Any) -> list[Any]:
    """One object or several as a list, without repeats."""
    items = [] if value is None else value if isinstance(value, list | tuple) else [value]
    return list({id(item): item for item in items}.values())


def enabled_scaler(backend: Backend, scaler: Any) -> Any:
    """`scaler` if it scales, else None."""
    if scaler is not None and not backend.is_scaler(scaler):
        raise ConfigError(f"scaler is a {type(scaler).__name__}; pass the GradScaler of {backend.name}.")
    return scaler if scaler is not None and backend.scaler_enabled(scaler) else None


def _conflict(backend: Backend, settings: dict[str, Any], allreduce: Collective | None) -> str | None:
    if allreduce is not None and backend.link is None:
        return (
            "allreduce needs a process group, over which accum pools weights and counts. "
            "Initialise the framework's distributed package first, or leave allreduce out."
        )
    if allreduce is not None and (settings["overlap"] or backend.sharded):
        return "allreduce would never run, because overlap=True and FSDP2 reduce by themselves. Leave it out."
    if backend.sharded and (settings["budget"] or settings["nonfinite"] == "drop"):
        return 'FSDP2 needs the same micro-steps on every rank, so leave out budget and nonfinite="drop".'
    if settings["overlap"] and backend.link is not None and any(spec.half for spec in backend.specs):
        return "overlap=True would reduce float16 or bfloat16 gradients in half precision. Leave it out."
    return None


def agree(
    backend: Backend,
    settings: dict[str, Any],
    schedulers: Sequence[Any],
    scaler: Any,
    allreduce: Collective | None,
) -> None:
    """Raise, on every rank together, if these objects and settings cannot give the large batch's update."""
    clip = settings["max_grad_norm"]
    refusal = backend.refusal(settings["overlap"], bool(clip), schedulers)
    refusal = refusal or _conflict(backend, settings, allreduce)
    if backend.link is not None:
        shared = {
            "parameter shapes": [f"{list(spec.shape)} {spec.dtype}" for spec in backend.specs],
            "buffer shapes": [str(list(buffer.shape)) for buffer in backend.buffers()],
            "max_grad_norm": float(clip) if clip else None,
            "lr_scale": float(settings["lr_scale"]),
            **{name: settings[name] for name in ("nonfinite", "overlap", "noise_scale")},
            "having a scaler": scaler is not None,
            "having an allreduce": allreduce is not None,
            "the number of schedulers": len(schedulers),
        }
        handshake.require_agreement(backend.link, shared, refusal)
    if refusal:
        raise ConfigError(refusal)


def connect(
    backend: Backend,
    sums: Sums,
    params: list[Tensor],
    overlap: bool,
    scaled: bool,
    allreduce: Collective | None,
) -> Alone:
    """The layout that pools this accumulator's windows, with the replicas made equal."""
    link = backend.link
    if link is None and backend.world_size() > 1:
        log.warning(
            "The model is not wrapped and no `group` was given, so each of the %d processes trains alone.",
            backend.world_size(),
        )
    if link is not None and backend.sharded:
        return Sharded(backend, sums, link, scaled)
    if link is None or (link.size == 1 and allreduce is None):
        return Alone(backend, sums)
    ranks = Overlapped(backend, sums, link) if overlap else Replicas(backend, sums, link, allreduce)
    link.broadcast(params + backend.buffers(), 0)
    return ranks
