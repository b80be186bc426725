"""How a window is pooled over ranks: alone, as replicas, through DDP's reducer, or as shards."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from . import handshake, normalize, wire
from .backends.base import Backend, Blocks, Collective, Grads, Link, Scalar, Tensor, Total
from .buckets import Bucket, plan_buckets, plan_calls
from .errors import UsageError
from .sums import Fault, Sums
from .wire import Message, Report

_WIDTH = len(Report._fields)


class Pooled(NamedTuple):
    """A window over all ranks. `factor * grads` is `sum(weight * grad(loss))`."""

    reports: list[Report]
    grads: Grads
    factor: float
    blocks: Blocks | None = None
    squares: list[Total] | None = None
    """The squared norm of `grads` in parts, if it was measured on the way."""


def worth_reducing(reports: list[Report]) -> bool:
    return any(r.weight for r in reports) and not any(r.fault for r in reports)


class Alone:
    """One process. The other layouts override what differs."""

    rank = 0
    size = 1
    lockstep = False
    """Whether every micro-step needs a backward pass on every rank."""
    moves_gradients = False
    """Whether `pool` returns tensors other than the parameters' own gradients."""

    def __init__(self, backend: Backend, sums: Sums) -> None:
        self._backend = backend
        self._sums = sums

    def adapt(self) -> None:
        """Follow the backend's parameters, which have grown."""

    def backward(self, loss: Tensor, weight: Scalar, summed: bool, closing: bool) -> None:
        seed, factor = self._sums.seed(weight, summed)
        self._backend.backward(loss, seed)
        self._sums.add(loss, weight, summed, factor)

    def pool(self, running: bool, closed: int) -> Pooled:
        grads = self._sums.gradients()
        report = self._sums.report(running, closed, grads)
        return Pooled([report], grads, 1 / (report.gain or 1.0))

    def shards(self, value: float) -> list[float]:
        """`value`, as computed on each distinct part of the pooled gradient."""
        return [value]

    def small_batches(self, reports: list[Report]) -> list[tuple[float, float]]:
        """(weight, squared norm of the mean gradient) of each small batch that was sampled."""
        return [(r.first_weight, r.first_squares / r.first_weight**2) for r in reports if r.first_weight]

    def forget(self) -> None:
        """The window is over."""


class _Group(Alone):
    moves_gradients = True

    def __init__(self, backend: Backend, sums: Sums, link: Link) -> None:
        super().__init__(backend, sums)
        self._link = link
        self.rank, self.size = link.rank, link.size

    def _encode(self, report: Report, used: list[bool]) -> Message:
        return wire.encode(report, self.rank, self.size, used)

    def _decode(self, message: Message, divisor: int = 1) -> tuple[list[Report], list[bool]]:
        rows, used = wire.decode(message, self.size, _WIDTH, divisor)
        return [Report(*row) for row in rows], used

    def _share_buffers(self, reports: list[Report]) -> None:
        """DDP copies rank 0's buffers to the rest. Once rank 0 has run out, the next rank's stand in."""
        source = next((rank for rank, report in enumerate(reports) if report.micro_steps), None)
        if source is not None and (buffers := self._backend.buffers()):
            self._link.broadcast(buffers, source)


class Replicas(_Group):
    """Each rank sums alone, and one reduction at the boundary pools them.

    The reports ride at the end of the first bucket, so a small model needs a single collective. They
    say which of the other buckets any rank used.
    """

    def __init__(self, backend: Backend, sums: Sums, link: Link, allreduce: Collective | None) -> None:
        super().__init__(backend, sums, link)
        self._custom = allreduce
        what = "allreduce" if allreduce else "The framework's collective"
        self._divisor = handshake.probe_collective(link, allreduce or link.allreduce, what)
        self.adapt()

    def adapt(self) -> None:
        self._buckets = plan_buckets(self._backend.specs, self._link.copies)
        self._link.reset()

    def pool(self, running: bool, closed: int) -> Pooled:
        link, blocks = self._link, Blocks()
        grads = self._sums.gradients()
        report = self._sums.report(running, closed, grads)
        if report.fault or not report.weight:
            grads = [None] * len(grads)
        message = self._encode(report, [g is not None for g in grads])
        if self._custom is None:
            head, *rest = self._buckets
            flat = link.pack(head, grads, 1 / (report.gain or 1.0), message)
            link.allreduce([flat])
            tail = link.unpack(head, flat, grads, blocks)
            assert tail is not None
            reports, used = self._decode(tail, self._divisor)
        else:
            # A user's collective may compress, so it carries gradients only.
            rest = self._buckets
            reports, used = self._decode(link.sum(message))
        gain, squares = 1.0, None
        if worth_reducing(reports) and (rest := [b for b in rest if any(used[i] for i in b.indices)]):
            # The ranks now know each other's gains. Where those agree, the large tensors need no pass.
            gain = min(r.gain for r in reports if r.gain)
            self._backend.scale(blocks, gain)
            squares = [self._backend.sum_squares(blocks)]
            self._reduce(rest, gain / (report.gain or gain), grads, blocks, squares)
        self._share_buffers(reports)
        if not all(used):
            grads = [g if is_used else None for g, is_used in zip(grads, used, strict=True)]
        return Pooled(reports, grads, self._divisor / gain, blocks, squares)

    def _reduce(
        self, buckets: list[Bucket], factor: float, grads: Grads, blocks: Blocks, squares: list[Total]
    ) -> None:
        link = self._link

        def land(batch: list[Bucket], flats: list[Tensor], index: int) -> None:
            # Measured at once, while it is in the cache and the later buckets travel.
            landed = Blocks()
            link.unpack(batch[index], flats[index], grads, landed)
            squares.append(self._backend.sum_squares(landed))
            blocks.extend(landed)

        copied = link.copies and not self._custom
        for batch in plan_calls(buckets, self._backend.specs) if copied else [buckets]:
            flats = [link.pack(bucket, grads, factor, None) for bucket in batch]
            if self._custom is None:
                link.allreduce(flats, partial(land, batch, flats))
                continue
            self._custom(flats)
            for index in range(len(batch)):
                land(batch, flats, index)


class Overlapped(_Group):
    """DDP's reducer runs during the closing backward pass.

    A rank that closes without one (a remainder, a weight of 0) joins with an empty pass.
    """

    def __init__(self, backend: Backend, sums: Sums, link: Link) -> None:
        super().__init__(backend, sums, link)
        self._reducer = backend.reducer()
        self._divisor = handshake.probe_reducer(link, self._reducer)
        self.forget()

    def adapt(self) -> None:
        if not self._reducer.covers(self._backend.params):
            raise UsageError(
                "A parameter became trainable after DDP was built, so with overlap=True nothing reduces it. "
                "Build DDP and the Accumulator again, or leave overlap out."
            )

    def forget(self) -> None:
        self._unused: list[int] | None = None  # set once the reducer has run
        self._gain = 1.0

    def _agree_on_gain(self) -> bool:
        """Bring all ranks' sums to one gain, as the reducer just adds them. False if there are none."""
        sums, backend = self._sums, self._backend
        own = 0.0 if sums.gain is None else backend.read(sums.gain)
        sums.inspect()
        gains = [row[0] for row in handshake.gather(self._link, [own]) if row[0]]
        self._gain = min(gains, default=1.0)
        if own and own != self._gain:
            sums.rescale(self._gain / own)
        return bool(gains)

    def backward(self, loss: Tensor, weight: Scalar, summed: bool, closing: bool) -> None:
        if not closing:
            super().backward(loss, weight, summed, closing)
            return
        self._sums.seed(weight, summed)
        self._agree_on_gain()
        self._unused = self._reducer.backward(loss, self._gain if summed else self._gain * weight)
        self._sums.add(loss, weight, summed, 1.0, reduced=True)

    def pool(self, running: bool, closed: int) -> Pooled:
        sums, backend = self._sums, self._backend
        if self._unused is None:
            if sums.gain is None:
                backend.clear()
            backend.prepare()
            if self._agree_on_gain():
                self._unused = self._reducer.backward(None, 0.0)
                sums.watch()
        grads = backend.gradients()
        mine = [g is not None for g in grads]
        for index in self._unused or ():
            mine[index] = False
        message = self._encode(sums.report(running, closed, grads), mine)
        reports, used = self._decode(self._link.sum(message))
        self._share_buffers(reports)
        grads = [g if is_used else None for g, is_used in zip(grads, used, strict=True)]
        return Pooled(reports, grads, self._divisor / self._gain)


class Sharded(_Group):
    """FSDP2 averages each micro-step's gradient during its backward pass, so all ranks need one gain."""

    lockstep = True

    def __init__(self, backend: Backend, sums: Sums, link: Link, scaled: bool) -> None:
        super().__init__(backend, sums, link)
        sums.shared_span = None if scaled else 1.0

    def backward(self, loss: Tensor, weight: Scalar, summed: bool, closing: bool) -> None:
        sums = self._sums
        if sums.shared_span is None:
            # Under a scaler the size matters from the first micro-step of all, before any boundary.
            span = sums.span_for(self._backend.read(weight)) if sums.span is None else sums.span
            sums.shared_span = max(row[0] for row in handshake.gather(self._link, [span]))
        super().backward(loss, weight, summed and (type(weight) is not float or weight > 0), closing)

    def pool(self, running: bool, closed: int) -> Pooled:
        grads = self._sums.gradients()
        report = self._sums.report(running, closed, grads)
        reports, _ = self._decode(self._link.sum(self._encode(report, [])))
        if len({(r.micro_steps, r.usage, r.gain) for r in reports}) > 1:
            reports[0] = reports[0]._replace(fault=Fault.UNEVEN)
        elif worth_reducing(reports):
            self._sums.shared_span = normalize.power_of_two(max(r.weight for r in reports))
        return Pooled(reports, grads, self.size / (report.gain or 1.0))

    def shards(self, value: float) -> list[float]:
        return [row[0] for row in handshake.gather(self._link, [value])]

    def small_batches(self, reports: list[Report]) -> list[tuple[float, float]]:
        # The first micro-step was already averaged over the ranks, and each holds a shard of it.
        if not all(r.first_weight for r in reports):
            return []
        weight = sum(r.first_weight for r in reports)
        return [(weight, sum(r.first_squares for r in reports) * (self.size / weight) ** 2)]
