"""The size of each backward pass. A sum of gradients holds `scale / span * sum(weight * grad(loss))`.

`scale` is the loss scale. `span` is a guess at the window's total weight, which keeps each pass near its
size in the large batch, even for a weight in the thousands. The boundary divides the guess out again, so
a poor one costs no accuracy.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..backends.base import Scalar, Scalars

# Without a scaler the range is ample, so the sums are rescaled only for a much heavier micro-step.
_HEADROOM = 16.0


def power_of_two(value: float) -> float:
    """The least power of two that is >= `value`. Scaling by one rounds nothing."""
    mantissa, exponent = math.frexp(value)
    return value if mantissa == 0.5 else math.ldexp(1.0, exponent)


@dataclass
class Gain:
    scale: Scalar
    span: Scalar

    @property
    def unit(self) -> Scalar:
        """What turns the sum into `sum(weight * grad(loss))`."""
        return self.span / self.scale

    def seed(self, weight: Scalar, length: float) -> Scalar:
        """The factor of a mean's backward pass. Equal weights get `scale / length` to the last bit."""
        return weight * length / self.span * self.scale / length

    def make_room(self, scalars: Scalars, needed: Scalar, scaled: bool) -> Scalar | None:
        """Widen the span if a pass that `needed` more could overflow. Returns the factor for the sum."""
        before = self.span
        if isinstance(needed, float) and isinstance(before, float):
            if needed <= before * (1.0 if scaled else _HEADROOM):
                return None
            self.span = before * power_of_two(needed / before)
        elif scaled:
            self.span = scalars.maximum(before, needed)
        else:
            return None
        return before / self.span
