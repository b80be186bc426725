"""What ranks settle at start-up: that they agree, and what their collective does."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.base import Collective, Link, Reducer
from ..errors import ConfigError


def require_agreement(link: Link, settings: dict[str, Any], refusal: str | None) -> None:
    """Raise on every rank if the ranks' `settings` differ, or if any of them has a `refusal`."""
    said = link.gather_objects((settings, refusal))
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
    for rank, (_, reason) in enumerate(said):
        if reason:
            raise ConfigError(reason if all(r == reason for _, r in said) else f"On rank {rank}: {reason}")


def _divisor(link: Link, what: str, sent: Sequence[float], received: Sequence[float]) -> int:
    """What a collective divides its sum by: 1 for SUM, the number of ranks for AVG."""
    said = link.gather_objects((sent, received))
    sums = [sum(column) for column in zip(*(row for row, _ in said), strict=True)]
    for divisor in (1, link.size):
        pairs = (pair for _, got in said for pair in zip(got, sums, strict=True))
        if all(math.isclose(got * divisor, total, rel_tol=0.02) for got, total in pairs):  # it may compress
            return divisor
    raise ConfigError(
        f"{what} neither sums nor averages in place over the {link.size} rank(s) of the group: values "
        f"that sum to {sums[0]:g} came back as {received[0]:g} on rank {link.rank}. Make it do one or the "
        "other, over the same ranks as `group`."
    )


def probe_collective(link: Link, collective: Collective, what: str) -> int:
    # Random, so that one which also reaches processes outside the group cannot pass for an average.
    sent = np.array([1 + byte % 64 for byte in os.urandom(8)], np.int16)
    tensor = link.digits(sent.view(np.float64), {})
    collective([tensor])
    return _divisor(link, what, sent.tolist(), link.to_host(tensor).tolist())


def probe_reducer(link: Link, reducer: Reducer) -> int:
    sent = float(1 + link.rank % 8) ** 2
    return _divisor(link, "DDP's communication hook", [sent], [reducer.probe(sent)])
