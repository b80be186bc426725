"""The global norm, which is also the finiteness check, and the one pass that scales the gradients."""

from __future__ import annotations

import math
from collections.abc import Callable

from . import normalize
from .backends.base import Backend, Grads, Total

# Below this, squares that underflowed in float32 may be missing from the sum.
_LEAST_TRUSTED = 1e-24
# A factor outside these bounds may not be a normal float32, although the product is.
_SMALL, _LARGE = 2.0**-100, 2.0**100


def can_wait(backend: Backend, factor: float) -> bool:
    """Whether to leave `factor` to the optimizers, which saves the scaling pass."""
    return _SMALL <= factor <= _LARGE and backend.scales_in_step()


def scale(backend: Backend, grads: Grads, factor: float) -> None:
    while factor and math.isfinite(factor) and not _SMALL <= factor <= _LARGE:
        part = _SMALL if factor < 1 else _LARGE
        backend.scale(grads, part)
        factor /= part
    if factor != 1:
        backend.scale(grads, factor)


def measure(
    backend: Backend, grads: Grads, shards: Callable[[float], list[float]], parts: list[Total] | None
) -> tuple[float, float]:
    """The norm of `grads` as they now are, and what they were divided by in order to measure it.

    `shards` turns this rank's figure into that of each shard, and `parts` are any sums of squares that
    are already known. The norm is NaN or infinite only if some value is.
    """
    squares = sum(shards(sum(map(backend.read, parts or [backend.sum_squares(grads)]))))
    if _LEAST_TRUSTED < squares < math.inf or math.isnan(squares):
        return math.sqrt(squares), 1.0
    peaks = backend.max_abs(grads)
    peak = max(shards(max(peaks, default=0.0) if all(map(math.isfinite, peaks)) else math.inf))
    if peak in (0.0, math.inf):
        return peak, 1.0
    unit = normalize.power_of_two(min(max(peak, 2.0**-1000), 2.0**1000))
    scale(backend, grads, 1 / unit)
    return math.sqrt(sum(shards(backend.read(backend.sum_squares(grads))))), unit
