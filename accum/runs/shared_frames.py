"""Computes the gradient of a batch whose frames all the ranks share, each rank on a region of the atoms.

Derivatives pass between the ranks, so all must seed their backward pass alike. An accumulator's seed depends
on each rank's window. So the gradient is computed beside the accumulator, and is then handed to it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..passes.halo import Halo
from ..passes.potential import B, BatchGraph, Tensor, alone
from ..passes.recompute import adapter_for
from ..passes.runner import Paused, Runner
from ..plan.regions import region_of
from .lockstep import Lockstep
from .stopping import Stopper


class RegionGradient(NamedTuple):
    """A loss, and this rank's estimate of its gradient. The mean over the ranks is the true one."""

    model: Any
    loss: Tensor
    gradients: Mapping[int, Tensor]
    """By the place among the model's parameters, for those that have one."""

    def as_loss(self) -> Tensor:
        """A tensor with the value `loss` whose backward pass gives those gradients."""
        parameters = list(self.model.parameters())

        def backward(inputs: list[Tensor], seeds: list[Any], asked: list[bool]) -> list[Any]:
            ops, (seed,) = adapter_for(self.model), seeds
            return [gradient * ops.cast(seed, gradient.dtype) for gradient in self.gradients.values()]

        inputs = [parameters[place] for place in self.gradients]
        return adapter_for(self.model).attach(inputs, [self.loss.clone()], backward)[0]

    def mixed(self, other: RegionGradient, share: float) -> RegionGradient:
        """The weighted mean of the two, in which `other` has that `share`."""
        gradients = {place: value * (1 - share) for place, value in self.gradients.items()}
        for place, value in other.gradients.items():
            gradients[place] = value * share + gradients.get(place, 0)
        return self._replace(loss=self.loss * (1 - share) + other.loss * share, gradients=gradients)


def gradient_in_regions(
    runner: Runner[B], stopper: Stopper, paused: Paused, batch: B, graph: BatchGraph, factor: float
) -> tuple[RegionGradient, Tensor, Mapping[str, Any]]:
    """The gradient of `factor` times the batch's loss, that loss, and its details. Every rank calls it."""
    potential, ranks, lockstep = runner.potential, stopper.ranks, Lockstep(stopper, runner.executor)
    model, ops = potential.model, adapter_for(potential.model)

    def work() -> tuple[RegionGradient, Tensor, Mapping[str, Any]]:
        atoms = potential.counts(batch).atoms
        region = region_of(graph.positions, atoms, graph.edge_index, ranks.rank, ranks.size)
        with paused():
            with runner.running_region(batch, region, Halo(model, region, lockstep.meet)):
                own = graph.predict(region)
            totals = {name: value.detach().reshape([-1]).clone() for name, value in own.items()}
            lockstep.meet("the outputs")
            for total in totals.values():
                ranks.framework.sum_over_ranks(total)
            outputs = {name: totals[name].reshape(v.shape) + (v - v.detach()) for name, v in own.items()}
            value, details = potential.loss(outputs, batch, alone)
            (value * (factor * ranks.size)).backward()
            found = {at: ops.copy(p.grad) for at, p in enumerate(model.parameters()) if p.grad is not None}
        return RegionGradient(model, value.detach() * factor, found), value.detach(), details

    result = lockstep.run(work)
    runner.executor.trained()
    runner.executor.finished()
    return result
