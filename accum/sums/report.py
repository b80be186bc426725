"""What a rank says of its window at a boundary, and what all ranks' reports come to. No tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple


class Fault(IntEnum):
    """Why a window cannot be applied. It is found on one rank, and raised on all."""

    NONE = 0
    WEIGHT = 1
    DISTURBED = 2
    SPARSE = 3
    UNEVEN = 4
    MIXED = 5


FAULTS = {
    Fault.WEIGHT: "A tensor weight was negative or not finite. Pass a count, such as mask.sum().",
    Fault.DISTURBED: (
        "The open window's gradients were cleared or changed outside accum, as by model.zero_grad() or "
        "another backward(). Remove that call, or put it under `with acc.paused():`; a second loss "
        "belongs among the terms of step.backward()."
    ),
    Fault.SPARSE: "Sparse gradients are not supported; compute the embedding with sparse=False.",
    Fault.MIXED: (
        "A window cannot hold both plain losses and terms. Pass mappings in every micro-step and on every "
        "rank, even where there is one term."
    ),
    Fault.UNEVEN: (
        "FSDP2 needs every rank to run the same micro-steps through the same parameters, with one loss "
        "scale. Even the ranks out, or use DDP."
    ),
}


class Report(NamedTuple):
    running: float = 0.0  # 0 once the rank is in flush()
    closed: float = 0.0  # windows closed so far, which every rank must agree on
    micro_steps: float = 0.0
    weight: float = 0.0
    loss: float = 0.0  # sum of weight * loss
    fault: float = 0.0  # a Fault that was known without reading the device
    deficit: float = 0.0  # the most negative tensor weight, negated
    drift: float = 0.0  # above 0 if the gradients were disturbed
    unit: float = 0.0  # turns the gradients into sum(weight * gradient); 0 if there are none
    first_weight: float = 0.0  # of the first micro-step that contributed
    first_squares: float = 0.0  # squared norm of sum(weight * gradient) after it
    squares: float = 0.0  # squared norm of the gradients, where no reduction is to follow
    named: float = 0.0  # 1 if the window has terms, and 2 if one of them is new to the other ranks
    usage: float = 0.0  # checksum of which parameters each micro-step used; sharded models only
    vote: float = 0.0  # whatever a trainer has its ranks tell each other

    def settled(self, term_weights: float = 0.0) -> Report:
        """With the faults that the device's values show."""
        if self.deficit > 0 or not math.isfinite(self.weight + term_weights):
            return self._replace(weight=0.0, fault=self.fault or Fault.WEIGHT)
        return self._replace(fault=self.fault or Fault.DISTURBED) if self.drift > 0 else self


_WIDTH = len(Report._fields)


class Tally:
    """A window over all ranks. Each row is a `Report`, then the weight and the loss of each of `names`."""

    def __init__(self, rows: Sequence[Sequence[float]], names: Sequence[str] = ()) -> None:
        self.reports: list[Report] = []
        self.micro_steps = 0
        self.weight = loss = 0.0
        self.running = plain = self.named = False
        self.fault: tuple[int, Fault] | None = None
        """The first rank that has one, and which."""
        self._rows, self._names = rows, names
        for rank, row in enumerate(rows):
            report = Report._make(row[:_WIDTH]).settled(sum(row[_WIDTH::2]))
            self.reports.append(report)
            self.micro_steps += int(report.micro_steps)
            self.weight += report.weight
            loss += report.loss if report.weight else 0.0
            self.running |= bool(report.running)
            plain |= bool(report.unit)
            self.named |= bool(report.named)
            if self.fault is None and (report.fault or (plain and self.named)):
                self.fault = rank, Fault(int(report.fault) or Fault.MIXED)
        self.term_weights: dict[str, float] = {}
        """Of the terms that have any."""
        self.terms: dict[str, float] = {}
        for at, name in enumerate(() if self.fault else names):
            if parts := [row[_WIDTH + 2 * at :][:2] for row in rows if row[_WIDTH + 2 * at]]:
                self.term_weights[name] = sum(weight for weight, _ in parts)
                self.terms[name] = sum(summed for _, summed in parts) / self.term_weights[name]
        self.usable = self.fault is None and bool(self.terms if self.named else self.weight)
        self.denominator = 1.0 if self.named else self.weight or 1.0
        """What the gradient has still to be divided by: terms are normalised as they are combined."""
        self.loss = (sum(self.terms.values()) + loss) / self.denominator if self.usable else math.nan

    def terms_of(self, rank: int) -> dict[str, float]:
        """The total weight of each term to which `rank` contributes."""
        own = dict(zip(self._names, self._rows[rank][_WIDTH::2], strict=True))
        return {name: weight for name, weight in self.term_weights.items() if own[name]}
