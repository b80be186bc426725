"""How a window is pooled: what the layouts share, and the one for a single process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..backends.base import Backend, Blocks, Grads, Link, Scalar, Tensor
from ..sums.losses import Weights
from ..sums.open import Sums
from ..sums.report import Report, Tally
from ..sums.share import Share, combine
from .wire import Message


class Pooled(NamedTuple):
    """A window over all ranks. If it is usable, `factor * grads` is the large batch's gradient."""

    tally: Tally
    grads: Grads
    factor: float = 1.0
    squares: Sequence[Scalar] | None = None
    """The squared norm of `grads` in parts, if it was measured on the way."""
    blocks: Blocks | None = None
    in_place: bool = False
    """Whether the parameters hold `grads`."""

    @property
    def memory(self) -> Grads | Blocks:
        return self.grads if self.blocks is None else self.blocks


def in_order(figures: dict[str, Scalar]) -> list[Scalar]:
    return list({**Report._field_defaults, **figures}.values())


def only(grads: Grads, used: Sequence[bool]) -> Grads:
    return grads if all(used) else [g if is_used else None for g, is_used in zip(grads, used, strict=True)]


class Alone:
    """One process. The other layouts override what differs."""

    rank = 0
    size = 1
    vote = 0.0
    """Goes into the next report."""
    no_terms: str | None = None
    """Why a loss cannot have terms here."""

    def __init__(self, backend: Backend, sums: Sums) -> None:
        self._backend = backend
        self._sums = sums

    def adapt(self, params: list[Tensor]) -> None:
        """Follow the trained parameters, which have grown. `params` are all the optimizers'."""

    def forget(self) -> None:
        """The window is over."""

    def check(self, losses: dict[str, Tensor], closing: bool) -> None:
        """Refuse a graph that this layout cannot pool."""

    def backward(self, losses: dict[str, Tensor], weights: Weights, closing: bool) -> None:
        self._sums.backward(losses, weights)

    def _share(self, running: bool, closed: int) -> Share:
        share = self._sums.share()
        share.figures["running"], share.figures["closed"], share.figures["vote"] = running, closed, self.vote
        return share

    def pool(self, running: bool, closed: int) -> Pooled:
        share = self._share(running, closed)
        if share.terms:
            return self._pool_terms(share)
        share.figures["squares"] = self._backend.gradients.arithmetic.sum_squares(share.grads)
        tally = Tally([self._backend.read(in_order(share.figures))])
        (report,) = tally.reports
        return Pooled(
            tally, share.grads, report.unit / tally.denominator, [report.squares], None, share.in_place
        )

    def _pool_terms(self, share: Share) -> Pooled:
        """They are combined before their weights are read, so that one read brings the norm too."""
        backend, names = self._backend, sorted(share.terms)
        weights = {name: term.weight for name, term in share.terms.items()}
        for name, term in share.terms.items():
            if term.doubt is not None:
                weights[name] = backend.scalars.or_one(term.doubt)
                for grad in (g for g in term.grads if g is not None):
                    backend.gradients.arithmetic.keep_if(grad, term.doubt)
        grads = combine(backend.gradients, share.terms, weights)
        share.figures["squares"] = backend.gradients.arithmetic.sum_squares(grads)
        tally = Tally([backend.read(in_order(share.figures) + share.term_figures(names))], names)
        used = [
            any(share.terms[name].grads[i] is not None for name in tally.terms) for i in range(len(grads))
        ]
        return Pooled(tally, only(grads, used), 1.0, [tally.reports[0].squares])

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
        self._names: list[str] = []  # of all terms so far, the same on every rank

    def _message(self, share: Share, used: Sequence[bool]) -> Message:
        return Message(self._link, in_order(share.figures) + share.term_figures(self._names), used)

    def _withhold(self, share: Share, message: Message, tensor: Tensor) -> None:
        """A rank whose weight turns out to be 0 sends its report, but no flags and no gradients."""
        if share.doubt is not None and (stop := tensor.shape[0] - message.after_flags):
            self._backend.gradients.arithmetic.keep_if(tensor, share.doubt, stop)

    def _hear(self, message: Message, reduced: Tensor, divisor: int = 1) -> tuple[Tally, list[bool]]:
        rows, used = message.decode(reduced, divisor)
        return Tally(rows, self._names), used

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
