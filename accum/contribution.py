"""Checks what is passed to `backward`, before anything changes."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

from .backends.base import Backend, Scalar
from .errors import UsageError


def check_reduction(reduction: object) -> bool:
    """Whether the loss is already summed over its weight."""
    if reduction not in ("mean", "sum"):
        raise UsageError(f'reduction is {reduction!r}; it must be "mean" or "sum".')
    return reduction == "sum"


def check_weight(backend: Backend, weight: Any, budgeted: bool) -> Scalar:
    """`weight` as a float, or as a 0-d float64 tensor whose value is checked at the boundary."""
    if type(weight) is int or (isinstance(weight, Real) and not isinstance(weight, bool)):
        if not 0 <= float(weight) < math.inf:
            raise UsageError(f"weight is {weight!r}; it must be a finite number >= 0, such as len(batch).")
        return float(weight)
    if not backend.is_tensor(weight):
        raise UsageError(f"weight is {weight!r}; it must be a number >= 0 or a 0-d {backend.name} tensor.")
    if math.prod(weight.shape) != 1:
        raise UsageError(
            f"weight has the shape {list(weight.shape)}; pass one number for the batch, such as mask.sum()."
        )
    if budgeted:
        raise UsageError("With `budget`, weight must be a plain number, not a tensor. Pass int(weight).")
    return backend.to_scalar(weight)


def check_loss(backend: Backend, loss: Any, needs_graph: bool) -> None:
    if not backend.is_tensor(loss):
        raise UsageError(f"loss is a {type(loss).__name__}; pass the {backend.name} tensor, not its value.")
    if math.prod(loss.shape) != 1:
        raise UsageError(
            f"loss has the shape {list(loss.shape)}, but must be a scalar. Pass loss.mean(), "
            'or loss.sum() with reduction="sum".'
        )
    if needs_graph and not backend.trainable(loss):
        raise UsageError("loss has no gradient. Compute it with gradients on, and do not detach it.")
