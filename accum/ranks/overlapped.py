"""DDP's reducer runs during the closing backward pass."""

from __future__ import annotations

from ..backends.base import Backend, Link, Reducer, Tensor
from ..errors import UsageError
from ..sums.losses import PLAIN, Weights
from ..sums.open import Sums
from .agreement import probe_reducer
from .layout import Group, Pooled, only
from .wire import gather


class Overlapped(Group):
    """A rank that closes without a backward pass (a remainder, a weight of 0) joins with an empty one."""

    no_terms = (
        "With overlap=True the gradient is reduced before the terms' weights are known, so a loss cannot "
        "have terms. Leave overlap out."
    )

    def __init__(self, backend: Backend, sums: Sums, link: Link, reducer: Reducer) -> None:
        super().__init__(backend, sums, link)
        self._reducer = reducer
        self._divisor = probe_reducer(link, reducer)
        self._covered = True
        self.forget()

    def adapt(self, params: list[Tensor]) -> None:
        self._covered = self._reducer.covers(self._backend.gradients.params)

    def _require_cover(self) -> None:
        if not self._covered:
            raise UsageError(
                "A parameter became trainable after DDP was built, so with overlap=True nothing reduces it. "
                "Build DDP and the Accumulator again, or leave overlap out."
            )

    def forget(self) -> None:
        self._unused: list[int] | None = None  # set once the reducer has run
        self._unit = 0.0

    def _agree_on_unit(self) -> None:
        """Bring all ranks' sums to one unit, as the reducer just adds them. It is 0 if there are none."""
        total = self._sums.by_name.get(PLAIN)
        units = [row[0] for row in gather(self._link, [total.gain.unit if total else 0.0])]
        self._unit = max((unit for unit in units if unit > 0), default=0.0)
        if units[self.rank] > 0:
            self._sums.rebase(self._unit / units[self.rank])

    def _reduce(self, roots: list[Tensor], seeds: list[Tensor], _keep_graph: bool = False) -> None:
        with self._sums.changing(self._sums.by_name.get(PLAIN)):
            self._unused = self._reducer.backward(roots, seeds)

    def check(self, losses: dict[str, Tensor], closing: bool) -> None:
        self._require_cover()
        if closing:
            self._reducer.check(losses[PLAIN])

    def backward(self, losses: dict[str, Tensor], weights: Weights, closing: bool) -> None:
        if closing:
            self._sums.prepare(PLAIN, weights.first)
            self._agree_on_unit()
        self._sums.backward(losses, weights, self._reduce if closing else None)

    def pool(self, running: bool, closed: int) -> Pooled:
        self._require_cover()
        gradients = self._backend.gradients
        if self._unused is None:
            if not self._sums.by_name:
                gradients.clear(gradients.params)
            self._backend.model.prepare()
            self._agree_on_unit()
            if self._unit:
                self._reduce([], [])
        share, grads = self._share(running, closed), gradients.get()
        share.figures["squares"] = gradients.arithmetic.sum_squares(grads)
        mine = [g is not None for g in grads]
        for index in self._unused or ():
            mine[index] = False
        tally, used = self._exchange(share, mine)
        self._share_buffers(tally)
        factor = self._divisor * self._unit / tally.denominator
        return Pooled(tally, only(grads, used), factor, [tally.reports[0].squares])
