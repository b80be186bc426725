"""One rank's window as it is handed over at a boundary, and how its terms become one gradient."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..backends.base import Gradients, Grads, Scalar, Unread


class Term(NamedTuple):
    grads: Grads
    unit: Scalar
    """Turns `grads` into `sum(weight * grad(loss))`."""
    weight: Scalar
    loss: Scalar
    doubt: Unread | None
    """`weight`, if only the device knows whether it is 0."""


class Share(NamedTuple):
    figures: dict[str, Scalar]
    """Fields of `Report`."""
    grads: Grads
    """Of the plain loss, as are `in_place` and `doubt`."""
    terms: dict[str, Term]
    in_place: bool = False
    """Whether the parameters hold `grads`."""
    doubt: Unread | None = None

    def term_figures(self, names: list[str]) -> list[Scalar]:
        """The weight and the loss of each of `names`."""
        pairs = ((t.weight, t.loss) if (t := self.terms.get(name)) else (0.0, 0.0) for name in names)
        return [figure for pair in pairs for figure in pair]


def combine(gradients: Gradients, terms: Mapping[str, Term], weights: Mapping[str, Scalar]) -> Grads:
    """The sum of the terms that are named in `weights`, each over that weight. It uses their tensors up."""
    total: Grads = [None] * len(gradients.params)
    for name in sorted(weights):
        gradients.arithmetic.add_to(total, terms[name].grads, terms[name].unit / weights[name])
    return total
