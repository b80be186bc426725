"""How a window is pooled: what the layouts share, and the one for a single process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..backends.base import Backend, Blocks, Grads, Link, Scalar, Tensor
from ..sums.losses import Loss
from ..sums.open import Share, Sums
from ..sums.report import Report, Tally
from .wire import Message


class Pooled(NamedTuple):
    """A window over all ranks. If it is usable, `factor * grads` is the large batch's gradient."""

    tally: Tally
    grads: Grads
    factor: float = 1.0
    squares: float | None = None
    """The squared norm of `grads`, if it was measured on the way."""
    blocks: Blocks | None = None
    in_place: bool = False
    """Whether the parameters hold `grads`."""


def in_order(figures: dict[str, Scalar]) -> list[Scalar]:
    return [figures.get(name, 0.0) for name in Report._fields]


def only(grads: Grads, used: Sequence[bool]) -> Grads:
    return grads if all(used) else [g if is_used else None for g, is_used in zip(grads, used, strict=True)]


class Alone:
    """One process. The other layouts override what differs."""

    rank = 0
    size = 1
    lockstep = False
    """Whether every micro-step needs a backward pass on every rank."""

    def __init__(self, backend: Backend, sums: Sums) -> None:
        self._backend = backend
        self._sums = sums

    def adapt(self) -> None:
        """Follow the parameters, which have grown."""

    def forget(self) -> None:
        """The window is over."""

    def backward(self, loss: Loss, closing: bool) -> None:
        self._sums.backward(loss)

    def _share(self, running: bool, closed: int, measured: bool = False) -> Share:
        share = self._sums.share()
        share.figures.update(running=running, closed=closed)
        if measured:
            share.figures["squares"] = self._backend.gradients.arithmetic.sum_squares(share.grads)
        return share

    def pool(self, running: bool, closed: int) -> Pooled:
        share = self._share(running, closed, measured=True)
        report = Report(*self._backend.read(in_order(share.figures)))
        factor = report.unit / (report.weight or 1.0)
        return Pooled(Tally([report]), share.grads, factor, report.squares, in_place=share.in_place)

    def shards(self, value: Scalar) -> list[float]:
        """`value`, as computed on each distinct part of the pooled gradient."""
        return self._backend.read([value])

    def small_batches(self, reports: list[Report]) -> list[tuple[float, float]]:
        """(weight, squared norm of the mean gradient) of each small batch that was sampled."""
        return [(r.first_weight, r.first_squares / r.first_weight**2) for r in reports if r.first_weight]


class Group(Alone):
    def __init__(self, backend: Backend, sums: Sums, link: Link) -> None:
        super().__init__(backend, sums)
        self._link = link
        self.rank, self.size = link.rank, link.size

    def _message(self, share: Share, used: Sequence[bool]) -> Message:
        return Message(self._link, in_order(share.figures), used)

    def _withhold(self, share: Share, message: Message, tensor: Tensor) -> None:
        """A rank whose weight turns out to be 0 sends its report, but no flags and no gradients."""
        if share.doubt is not None and (stop := tensor.shape[0] - message.after_flags):
            self._backend.gradients.arithmetic.keep_if(tensor, share.doubt, stop)

    def _hear(self, message: Message, reduced: Tensor, divisor: int = 1) -> tuple[Tally, list[bool]]:
        rows, used = message.decode(reduced, divisor)
        return Tally([Report(*row) for row in rows]), used

    def _exchange(self, share: Share, used: Sequence[bool]) -> tuple[Tally, list[bool]]:
        """All ranks' reports, and which flags any set, by a collective of their own."""
        message = self._message(share, used)
        self._withhold(share, message, tensor := message.encode())
        self._link.sum(tensor)
        return self._hear(message, tensor)

    def _share_buffers(self, tally: Tally) -> None:
        """DDP copies rank 0's buffers to the rest. Once rank 0 has run out, the next rank's stand in."""
        source = next((rank for rank, report in enumerate(tally.reports) if report.micro_steps), None)
        if source is not None and (buffers := self._backend.model.buffers()):
            self._link.broadcast(buffers, source)
