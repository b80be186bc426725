"""The loss factor, SUM against AVG, and the clip factor. Pure Python, no tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence


def power_of_two(value: float) -> float:
    """The least power of two that is >= `value`. Scaling by one rounds nothing."""
    mantissa, exponent = math.frexp(value)
    return value if mantissa == 0.5 else math.ldexp(1.0, exponent)


def span(weight: float, length: int | None, budget: float | None) -> float:
    """A guess at the window's total weight, from one micro-step's.

    Each backward pass is scaled by `weight / span`, which keeps it near the size that it has in the
    large batch. The boundary divides the guess out again, so a poor one costs no accuracy.
    """
    return power_of_two(weight * length if length else max(weight, budget or 0.0))


def collective_divisor(sent: Sequence[Sequence[float]], received: Sequence[float]) -> int | None:
    """What a collective divides its sum by: 1 for SUM, the number of ranks for AVG, None for neither.

    `sent` has a row of known values for each rank. The tolerance admits a collective that compresses.
    """
    sums = [sum(column) for column in zip(*sent, strict=True)]
    for divisor in (1, len(sent)):
        if all(math.isclose(got * divisor, s, rel_tol=0.02) for got, s in zip(received, sums, strict=True)):
            return divisor
    return None


def clip_factor(norm: float, max_norm: float | None) -> float:
    """`min(1, max_norm / norm)`, without an epsilon. A `max_norm` of None or 0 turns it off."""
    return max_norm / norm if max_norm and norm > max_norm else 1.0
