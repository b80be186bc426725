"""FSDP2 averages each micro-step's gradient during its backward pass, so all ranks need one gain."""

from __future__ import annotations

from ..backends.base import Scalar, Tensor
from ..sums.losses import PLAIN, Weights
from ..sums.report import Fault, Report, Tally
from .layout import Group, Pooled
from .wire import gather


class Sharded(Group):
    no_terms = "FSDP2 takes one backward pass for each forward pass, so a loss cannot have terms. Use DDP."

    def backward(self, losses: dict[str, Tensor], weights: Weights, closing: bool) -> None:
        weight = weights.first._replace(size=self._link.largest(weights.first.size))
        self._sums.backward(losses, weights._replace(active={PLAIN: weight}))

    def pool(self, running: bool, closed: int) -> Pooled:
        share = self._share(running, closed)
        share.figures["squares"] = self._backend.gradients.arithmetic.sum_squares(share.grads)
        tally, _ = self._exchange(share, [])
        first, *others = tally.reports
        if len({(r.micro_steps, r.usage, r.unit) for r in tally.reports}) > 1:
            tally = Tally([first._replace(fault=Fault.UNEVEN), *others])
        factor = self.size * first.unit / tally.denominator
        return Pooled(tally, share.grads, factor, [report.squares for report in tally.reports])

    def shards(self, value: Scalar) -> list[float]:
        return [row[0] for row in gather(self._link, [value])]

    def small_batches(self, reports: list[Report]) -> list[tuple[float, float]]:
        # The first micro-step was already averaged over the ranks, and each holds a shard of it.
        if not all(r.first_weight for r in reports):
            return []
        weight = sum(r.first_weight for r in reports)
        return [(weight, sum(r.first_squares for r in reports) * (self.size / weight) ** 2)]
