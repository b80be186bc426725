"""The global norm, which is also the finiteness check; the clip; and the pass that scales the gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..backends.base import Backend, Blocks, Grads, Scalar
from .gain import power_of_two

# Below this, squares that underflowed in float32 may be missing from the sum.
_LEAST_TRUSTED = 1e-24
# A factor outside these bounds may not be a normal float32, although the product is.
_SMALL, _LARGE = 2.0**-100, 2.0**100


def clip_factor(norm: float, max_norm: float | None) -> float:
    """`min(1, max_norm / norm)`, without an epsilon. A `max_norm` of None or 0 turns it off."""
    return max_norm / norm if max_norm and norm > max_norm else 1.0


def scale(backend: Backend, grads: Grads | Blocks, factor: float) -> None:
    while factor and math.isfinite(factor) and not _SMALL <= factor <= _LARGE:
        part = _SMALL if factor < 1 else _LARGE
        backend.gradients.arithmetic.scale(grads, part)
        factor /= part
    if factor != 1:
        backend.gradients.arithmetic.scale(grads, factor)


def measure(
    backend: Backend,
    grads: Grads | Blocks,
    shards: Callable[[Scalar], list[float]],
    known: Sequence[Scalar] | None,
) -> tuple[float, float]:
    """The norm of `grads` as they now are, and what they were divided by in order to measure it.

    `shards` turns this rank's figure into that of each shard, and `known` is the squared norm in parts, if
    it has been measured. The norm is NaN or infinite only if some value is.
    """
    arithmetic = backend.gradients.arithmetic
    squares = sum(shards(arithmetic.sum_squares(grads)) if known is None else backend.read(known))
    if _LEAST_TRUSTED < squares < math.inf or math.isnan(squares):
        return math.sqrt(squares), 1.0
    peaks = backend.read([arithmetic.peak(g) for g in grads if g is not None and 0 not in g.shape])
    peak = max(shards(max(peaks, default=0.0) if all(map(math.isfinite, peaks)) else math.inf))
    if peak in (0.0, math.inf):
        return peak, 1.0
    divisor = power_of_two(min(max(peak, 2.0**-1000), 2.0**1000))
    scale(backend, grads, 1 / divisor)
    return math.sqrt(sum(shards(arithmetic.sum_squares(grads)))), divisor
