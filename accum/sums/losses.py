"""What is passed to `backward`, checked before anything changes."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from ..backends.base import Backend, Scalar, Tensor, Unread
from ..errors import UsageError
from .gain import power_of_two

PLAIN = ""
"""The name of a loss that has no terms."""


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


class Weights(NamedTuple):
    """Those of one micro-step, by the name of their term."""

    names: list[str]
    active: dict[str, Weight]
    """Those that need a backward pass."""
    first: Weight
    """The one that is counted."""
    summed: bool
    """Whether each loss is already summed over its weight."""


def _number(value: float) -> Weight:
    return Weight(value, value or 1.0, power_of_two(value or 1.0), value, None)


def _weight(backend: Backend, given: Any, what: str, budgeted: bool) -> Weight:
    if type(given) is int or (isinstance(given, Real) and not isinstance(given, bool)):
        number = float(given)
        if not 0 <= number < math.inf:
            raise UsageError(f"{what} is {given!r}; it must be a finite number >= 0, such as len(batch).")
        return _number(number)
    if not backend.scalars.is_tensor(given):
        raise UsageError(f"{what} is {given!r}; it must be a number >= 0 or a 0-d {backend.name} tensor.")
    if math.prod(given.shape) != 1:
        raise UsageError(
            f"{what} has the shape {list(given.shape)}; pass one number for the batch, such as mask.sum()."
        )
    if budgeted:
        raise UsageError("With `budget`, weight must be a plain number, not a tensor. Pass int(weight).")
    value = backend.scalars.of(given)
    size = backend.scalars.or_one(value)
    return Weight(value, size, size, 0.0, value)


@functools.lru_cache(256)
def _count(given: int, reduction: object) -> Weights:
    """The usual case, which is worth remembering."""
    weight = _number(float(given))
    return Weights([PLAIN], {PLAIN: weight}, weight, reduction == "sum")


def weights_of(backend: Backend, given: Any, reduction: object, budgeted: bool) -> Weights:
    if reduction not in ("mean", "sum"):
        raise UsageError(f'reduction is {reduction!r}; it must be "mean" or "sum".')
    if type(given) is int and given > 0:
        return _count(given, reduction)
    if not isinstance(given, Mapping):
        weight = _weight(backend, given, "weight", budgeted)
        # FSDP2 needs a backward pass on every rank, whatever its weight.
        active = {PLAIN: weight} if backend.model.sharded or not weight.is_zero else {}
        return Weights([PLAIN], active, weight, reduction == "sum" and not weight.is_zero)
    for name in given:
        if not isinstance(name, str) or name == PLAIN:
            raise UsageError(f'A term is named {name!r}; name each by a word, such as "energy".')
    each = {
        name: _weight(backend, value, f"weight[{name!r}]", budgeted and not i)
        for i, (name, value) in enumerate(given.items())
    }
    active = {name: weight for name, weight in each.items() if not weight.is_zero}
    return Weights(list(each), active, next(iter(each.values()), _number(0.0)), reduction == "sum")


def losses_of(backend: Backend, given: Any, weights: Weights) -> dict[str, Tensor]:
    """The loss, or its terms, by name."""
    if (
        weights.names == [PLAIN]
        and backend.scalars.is_tensor(given)
        and not given.shape
        and backend.gradients.trainable(given)
    ):
        return {PLAIN: given}
    losses = (
        {PLAIN: given} if backend.scalars.is_tensor(given) or not isinstance(given, Mapping) else dict(given)
    )
    if list(losses) != weights.names and set(losses) != set(weights.names):
        has = [
            "no terms" if names == [PLAIN] else f"the terms {names}"
            for names in (list(losses), weights.names)
        ]
        raise UsageError(
            f"loss has {has[0]}, but weight has {has[1]}. Pass two mappings with the same names."
        )
    for name, loss in losses.items():
        what = "loss" if name == PLAIN else f"loss[{name!r}]"
        if not backend.scalars.is_tensor(loss):
            raise UsageError(
                f"{what} is a {type(loss).__name__}; pass the {backend.name} tensor, not its value."
            )
        if math.prod(loss.shape) != 1:
            raise UsageError(
                f"{what} has the shape {list(loss.shape)}, but must be a scalar. Pass loss.mean(), "
                'or loss.sum() with reduction="sum".'
            )
        if name in weights.active and not backend.gradients.trainable(loss):
            raise UsageError(f"{what} has no gradient. Compute it with gradients on, and do not detach it.")
    return losses
