"""What ranks settle at start-up: that they agree, and what their collective does."""

from __future__ import annotations

import hashlib
import json
import os
from typing import Any

import numpy as np

from . import normalize, wire
from .backends.base import Collective, Link, Reducer
from .errors import ConfigError


def gather(link: Link, values: list[float]) -> list[list[float]]:
    """Every rank's `values`, exactly."""
    message = link.sum(wire.encode(values, link.rank, link.size))
    return wire.decode(message, link.size, len(values))[0]


def _gather_text(link: Link, text: bytes, width: int) -> list[bytes]:
    message = np.zeros((link.size, width), np.float32)
    message[link.rank] = np.frombuffer(text.ljust(width), np.uint8)
    return [bytes(row) for row in link.sum(message.ravel()).reshape(link.size, width).astype(np.uint8)]


def require_agreement(link: Link, settings: dict[str, Any], refusal: str | None) -> None:
    """Raise on every rank if the ranks' `settings` differ, or if any of them has a `refusal`."""
    text = json.dumps([settings, refusal]).encode()
    rows = gather(link, [len(text), int.from_bytes(hashlib.sha256(text).digest()[:6], "big")])
    if all(row == rows[0] for row in rows):
        return
    said = [json.loads(t) for t in _gather_text(link, text, int(max(row[0] for row in rows)))]
    for name in settings:
        for rank, (theirs, _) in enumerate(said):
            ours, other = said[0][0][name], theirs[name]
            if ours == other:
                continue
            if isinstance(ours, list) and len(ours) != len(other):
                name, ours, other = f"the number of {name}", len(ours), len(other)
            elif isinstance(ours, list):
                i = next(i for i, pair in enumerate(zip(ours, other, strict=True)) if pair[0] != pair[1])
                name, ours, other = f"{name}, at number {i}", ours[i], other[i]
            raise ConfigError(
                f"The ranks disagree on {name}: {ours} on rank 0, but {other} on rank {rank}. "
                "Build the model and the Accumulator the same way on every rank."
            )
    rank, reason = next((rank, reason) for rank, (_, reason) in enumerate(said) if reason)
    raise ConfigError(f"On rank {rank}: {reason}")


def _verdict(link: Link, what: str, sent: list[list[float]], received: list[float]) -> int:
    divisor = normalize.collective_divisor(sent, received) or 0
    if any(row != [divisor] for row in gather(link, [divisor])) or not divisor:
        total = sum(row[0] for row in sent)
        raise ConfigError(
            f"{what} neither sums nor averages in place over the {link.size} rank(s) of the group: values "
            f"that sum to {total:g} came back as {received[0]:g} on rank {link.rank}. Make it do one or the "
            "other, over the same ranks as `group`."
        )
    return divisor


def probe_collective(link: Link, collective: Collective, what: str) -> int:
    """Send known values through `collective`, and return what it divides their sum by."""
    # Random, so that one which also reaches processes outside the group cannot pass for an average.
    sent = gather(link, [float(1 + byte % 64) for byte in os.urandom(8)])
    tensor = link.tensor(np.array(sent[link.rank], np.float32))
    collective([tensor])
    return _verdict(link, what, sent, link.message(tensor).tolist())


def probe_reducer(link: Link, reducer: Reducer) -> int:
    sent = [[float(1 + rank % 8) ** 2] for rank in range(link.size)]
    return _verdict(link, "DDP's communication hook", sent, [reducer.probe(sent[link.rank][0])])
