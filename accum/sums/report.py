"""What a rank says of its window at a boundary, and what all ranks' reports come to. No tensors."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import NamedTuple


class Fault(IntEnum):
    """Why a window cannot be applied. It is found on one rank, and raised on all."""

    NONE = 0
    WEIGHT = 1
    DISTURBED = 2
    SPARSE = 3
    UNEVEN = 4


FAULTS = {
    Fault.WEIGHT: "A tensor weight was negative or not finite. Pass a count, such as mask.sum().",
    Fault.DISTURBED: (
        "The open window's gradients were cleared or changed outside accum, as by model.zero_grad() or "
        "another backward(). Remove that call, or put it under `with acc.paused():`."
    ),
    Fault.SPARSE: "Sparse gradients are not supported; compute the embedding with sparse=False.",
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
    usage: float = 0.0  # checksum of which parameters each micro-step used; sharded models only

    def settled(self) -> Report:
        """With the faults that the device's values show."""
        if self.deficit > 0 or not math.isfinite(self.weight):
            return self._replace(weight=0.0, fault=self.fault or Fault.WEIGHT)
        return self._replace(fault=self.fault or Fault.DISTURBED) if self.drift > 0 else self


class Tally:
    """A window over all ranks."""

    def __init__(self, reports: list[Report]) -> None:
        self.reports = reports = [report.settled() for report in reports]
        self.micro_steps = 0
        self.weight = self.loss = 0.0
        self.running = False
        self.fault: tuple[int, Fault] | None = None
        """The first rank that has one, and which."""
        for rank, report in enumerate(reports):
            self.micro_steps += int(report.micro_steps)
            self.weight += report.weight
            self.loss += report.loss
            self.running |= bool(report.running)
            if report.fault and self.fault is None:
                self.fault = rank, Fault(int(report.fault))
        self.usable = bool(self.weight) and self.fault is None
        self.loss = self.loss / self.weight if self.usable else math.nan
