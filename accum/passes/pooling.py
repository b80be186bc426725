"""A loss over frames that lie on several ranks.

Either the ranks divide one batch and add up its outputs, or each has frames of its own and the loss pools its
sums and counts. Both ways a loss is called any number of times, while the ranks meet a fixed number of times.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic

import numpy as np

from .potential import B, Loss, Outputs, Potential, alone


class Exchanges:
    """The `count` times that all ranks meet inside one window. `gather` gives every rank's value.

    What each meeting has brought is kept, so that a rank can redo its passes without the others.
    """

    def __init__(self, gather: Callable[[Any], list[Any]], rank: int, ranks: int, count: int) -> None:
        self._gather, self.rank, self.ranks, self._count = gather, rank, ranks, count
        self._received: list[list[Any]] = []

    def meet(self, number: int, message: Callable[[], Any]) -> list[Any]:
        """Every rank's message in that meeting, which is the next or an earlier one."""
        if number == len(self._received):
            self._received.append(self._gather(message()))
        return self._received[number]

    def attend_the_rest(self) -> None:
        """For a rank that has nothing more to say. Its message is None."""
        for number in range(len(self._received), self._count):
            self.meet(number, lambda: None)


class BatchLoss(Generic[B]):
    """The loss of a batch that lies on this rank alone."""

    def __init__(self, potential: Potential[B], batch: B) -> None:
        self.potential, self._batch = potential, batch

    def settle(self, own: Outputs) -> Outputs:
        """Called with this rank's true outputs once they are known. Returns the batch's, without a graph."""
        return self.with_others(own)

    def with_others(self, own: Outputs) -> Outputs:
        """The batch's outputs, from what this rank adds to them."""
        return own

    def __call__(self, outputs: Outputs) -> Loss:
        return self.potential.loss(outputs, self._batch, alone)


class PartLoss(BatchLoss[B]):
    """The loss of a batch of which other passes have computed a part: they add `others` to its outputs."""

    def __init__(self, potential: Potential[B], batch: B, others: Outputs) -> None:
        super().__init__(potential, batch)
        self._others = others

    def with_others(self, own: Outputs) -> Outputs:
        others = self._others
        return {name: value + others[name] if others else value for name, value in own.items()}


class SharedLoss(PartLoss[B]):
    """The loss of batch `number` of a window, which some ranks divide. They send their outputs in `meeting`.

    Until then zeros stand in for the other ranks' outputs, as they do for this rank's other pieces.
    """

    def __init__(
        self, potential: Potential[B], batch: B, exchanges: Exchanges, meeting: int, number: int
    ) -> None:
        super().__init__(potential, batch, {})
        self._exchanges, self._meeting, self._number = exchanges, meeting, number

    def settle(self, own: Outputs) -> Outputs:
        framework, exchanges = self.potential.framework, self._exchanges
        messages = exchanges.meet(
            self._meeting, lambda: (self._number, {name: framework.numpy(v) for name, v in own.items()})
        )
        theirs = [
            message[1]
            for rank, message in enumerate(messages)
            if rank != exchanges.rank and message and message[0] == self._number and message[1]
        ]
        sums = {name: np.sum([each[name] for each in theirs], axis=0) for name in (theirs or [{}])[0]}
        if not own:  # this rank was left no frame
            weight = next(iter(self.potential.model.parameters()))
            return {name: framework.beside(total, weight) for name, total in sums.items()}
        self._others = {name: framework.like(total, own[name]) for name, total in sums.items()}
        return self.with_others(own)


class PooledLoss(BatchLoss[B]):
    """The loss over the frames of all ranks, as a function of this rank's outputs.

    What the other ranks give to `pool` is fetched in one meeting, and then stands in for each collective. The
    first meeting may see stand-ins for the outputs. It has the true counts, which is all that the gradient of
    a mean needs, so each piece can run once. If the loss pools values too, a second meeting has true ones,
    and `backward_pieces` checks the gradient against those.
    """

    MEETINGS = {"": 0, "counts": 1, "values": 2}  # noqa: RUF012

    def __init__(self, potential: Potential[B], batch: B, exchanges: Exchanges) -> None:
        super().__init__(potential, batch)
        self._exchanges, self._messages = exchanges, list[Any]()

    def settle(self, own: Outputs) -> Outputs:
        for number in range(self.MEETINGS[self.potential.pooled]):
            self._meet(number, own)
        return own

    def _meet(self, number: int, outputs: Outputs) -> None:
        framework, given = self.potential.framework, list[Any]()

        def note(value: Any) -> list[Any]:
            is_number = isinstance(value, int | float)
            given.append(value if is_number else framework.numpy(value))
            # A second rank of ones, since a loss may fail where every count is 0.
            return [value, 1 if is_number else framework.like(np.ones_like(given[-1]), value)]

        def message() -> list[Any]:
            with framework.lib.no_grad():
                self.potential.loss(outputs, self._batch, note)
            return given

        self._messages = self._exchanges.meet(number, message)

    def __call__(self, outputs: Outputs) -> Loss:
        if not self._messages:
            self._meet(0, outputs)
        framework, rank = self.potential.framework, self._exchanges.rank
        remaining = {r: iter(message) for r, message in enumerate(self._messages) if message is not None}

        def pool(own: Any) -> list[Any]:
            values = {r: next(each) for r, each in remaining.items()}
            return [
                own if r == rank else framework.beside(v, own) if isinstance(v, np.ndarray) else v
                for r, v in values.items()
            ]

        return self.potential.loss(outputs, self._batch, pool)
