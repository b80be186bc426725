"""NequIP's own loss over all ranks' frames, as a function of this rank's predictions."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch.distributed
from nequip.data.stats import _MeanX
from torchmetrics import Metric

from .batches import Data


class Loss:
    """Of one window. It may be called any number of times, and the ranks meet only twice.

    A metric pools its states over the ranks, such as a sum and a count, and then computes its value. So the
    other ranks' states are fetched once, and stand in for that collective. Those of the first meeting come
    from stand-in predictions. They hold the true counts, which is all that the gradient of a mean needs, so
    each piece can run once. `backward_pieces` checks that against the states of the second.
    """

    def __init__(self, manager: Any, target: Data, rank: int, ranks: int) -> None:
        self._manager = copy.deepcopy(manager)  # the module's own also sums over the epoch
        self._target, self._rank, self._ranks = target, rank, ranks
        self._states: list[list[Any]] = []
        self._settled = ranks == 1

    def __call__(self, output: Data) -> Any:
        if self._ranks > 1 and not self._states:
            self._meet(output)
        with self.pooled(self._manager):
            loss = self._manager(output, self._target)["weighted_sum"]
        if not loss.requires_grad:  # none of this rank's frames has a label
            loss = loss + sum(value[:0].sum() for value in output.values() if value.requires_grad)
        # The ranks' gradients add up to the whole, and the accumulator takes their mean.
        return loss if self._ranks == 1 else loss.detach() + (loss - loss.detach()) * self._ranks

    @property
    def waits(self) -> bool:
        """Whether `settle` has yet to be called."""
        return not self._settled

    def settle(self, output: Data) -> None:
        """With this rank's true predictions."""
        if not self._states:
            self._meet(output)
        self._meet(output)
        self._settled = True

    def _meet(self, output: Data) -> None:
        own: list[Any] = []

        def note(state: Any, group: Any) -> list[Any]:
            own.append(state.detach().cpu())
            return [state, torch.ones_like(state)]  # the manager fails if every count of a term is 0

        with torch.no_grad(), _syncing(self._manager, note):
            self._manager(output, self._target)
        states = [own] * self._ranks
        torch.distributed.all_gather_object(states, own)
        self._states = states

    @contextmanager
    def pooled(self, manager: Any) -> Iterator[None]:
        """The context for one call of the module's manager, or of its copy."""
        turns = zip(*self._states, strict=True)

        def recall(state: Any, group: Any) -> list[Any]:
            return [state if r == self._rank else s.to(state.device) for r, s in enumerate(next(turns))]

        with ExitStack() as undo:
            if self._ranks > 1:
                undo.enter_context(_syncing(manager, recall))
            yield


def make_sums_floats(module: Any) -> None:
    """NequIP's sums begin as the integer 0. A rank that keeps it reads the others' floats as integers."""
    for metric in module.modules():
        if isinstance(metric, _MeanX):
            metric.sum, metric._defaults["sum"] = metric.sum.double(), metric._defaults["sum"].double()


@contextmanager
def _syncing(manager: Any, gather: Callable[[Any, Any], list[Any]]) -> Iterator[None]:
    """Every metric pools through `gather`, even a `per_type` term's, which NequIP leaves to each rank."""
    with ExitStack() as undo:
        for metric in manager.modules():
            if isinstance(metric, Metric):
                undo.enter_context(patch.multiple(metric, dist_sync_on_step=True, dist_sync_fn=gather))
        yield
