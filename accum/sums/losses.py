"""What is passed to `backward`, checked before anything changes."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, NamedTuple

from ..backends.base import Backend, Scalar, Tensor, Unread
from ..errors import UsageError
from .gain import power_of_two


class Weight(NamedTuple):
    """A number or a tensor, in the forms that are needed later, so that nothing else asks which."""

    value: Scalar
    size: Scalar
    """`value`, or 1 in place of 0."""
    unit: Scalar
    """Near `size`, and a power of two if it is known."""
    known: float
    """`value` if it is a number, else 0."""
    unread: Unread | None
    """`value` if it is a tensor, which is checked at the boundary."""

    @property
    def is_zero(self) -> bool:
        return self.unread is None and not self.known


class Loss(NamedTuple):
    tensor: Tensor
    weight: Weight
    summed: bool
    """Whether it is already summed over its weight."""


def is_summed(reduction: object) -> bool:
    if reduction not in ("mean", "sum"):
        raise UsageError(f'reduction is {reduction!r}; it must be "mean" or "sum".')
    return reduction == "sum"


def weight_of(backend: Backend, given: Any, budgeted: bool) -> Weight:
    if type(given) is int or (isinstance(given, Real) and not isinstance(given, bool)):
        number = float(given)
        if not 0 <= number < math.inf:
            raise UsageError(f"weight is {given!r}; it must be a finite number >= 0, such as len(batch).")
        return Weight(number, number or 1.0, power_of_two(number or 1.0), number, None)
    if not backend.scalars.is_tensor(given):
        raise UsageError(f"weight is {given!r}; it must be a number >= 0 or a 0-d {backend.name} tensor.")
    if math.prod(given.shape) != 1:
        raise UsageError(
            f"weight has the shape {list(given.shape)}; pass one number for the batch, such as mask.sum()."
        )
    if budgeted:
        raise UsageError("With `budget`, weight must be a plain number, not a tensor. Pass int(weight).")
    value = backend.scalars.of(given)
    size = backend.scalars.or_one(value)
    return Weight(value, size, size, 0.0, value)


def check_loss(backend: Backend, loss: Any, needs_graph: bool) -> None:
    if not backend.scalars.is_tensor(loss):
        raise UsageError(f"loss is a {type(loss).__name__}; pass the {backend.name} tensor, not its value.")
    if math.prod(loss.shape) != 1:
        raise UsageError(
            f"loss has the shape {list(loss.shape)}, but must be a scalar. Pass loss.mean(), "
            'or loss.sum() with reduction="sum".'
        )
    if needs_graph and not backend.gradients.trainable(loss):
        raise UsageError("loss has no gradient. Compute it with gradients on, and do not detach it.")
