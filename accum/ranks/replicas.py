"""Each rank sums alone, and one reduction at the boundary pools them."""

from __future__ import annotations

from functools import partial

from ..backends.base import Backend, Blocks, Collective, Grads, Link, Scalar, Tensor
from ..buckets import Bucket, plan_buckets, plan_calls
from ..sums.open import Sums
from ..sums.report import Report, Tally
from ..sums.share import Share, combine
from .agreement import probe_collective
from .layout import Group, Pooled, only
from .wire import Message

_NEW_NAMES = 2.0


class Replicas(Group):
    """The reports ride at the end of the first bucket, so a small model needs a single collective.

    They say which of the other buckets any rank used. Once any loss has had terms, the reports go first and
    alone, since each rank needs all the terms' weights to combine its gradients.
    """

    def __init__(self, backend: Backend, sums: Sums, link: Link, allreduce: Collective | None) -> None:
        super().__init__(backend, sums, link)
        self._custom = allreduce
        what = "allreduce" if allreduce else "The framework's collective"
        self._divisor = probe_collective(link, allreduce or link.allreduce, what)
        self.adapt(backend.gradients.params)

    def adapt(self, params: list[Tensor]) -> None:
        # Each rank lists its parameters as it noticed them become trainable, so only this order is shared.
        gradients = self._backend.gradients
        index = {id(param): i for i, param in enumerate(gradients.params)}
        self._order = order = [index[id(param)] for param in params if id(param) in index]
        buckets = plan_buckets([gradients.specs[i] for i in order], self._link.copies)
        self._buckets = [b._replace(indices=tuple(order[i] for i in b.indices)) for b in buckets]
        self._places = sorted(range(len(order)), key=order.__getitem__)
        # Now, so that no rank runs out of memory between two collectives.
        self._link.reserve(self._buckets, Message(self._link, Report(), [False] * len(order)).length)

    def pool(self, running: bool, closed: int) -> Pooled:
        share, blocks = self._share(running, closed), Blocks()
        if share.terms.keys() - self._names:
            share.figures["named"] = _NEW_NAMES
        if self._custom is None and not self._names:
            head, *rest = self._buckets
            tally, used = self._ride(head, share, self._flags(share), blocks)
        else:  # a user's collective may compress, so it carries gradients only
            rest = self._buckets
            tally, used = self._exchange(share, self._flags(share))
        if tally.named and not tally.fault and any(r.named == _NEW_NAMES for r in tally.reports):
            self._names = sorted(set(self._names).union(*self._link.gather_objects(list(share.terms))))
            return self.pool(running, closed)
        grads, own, count = share.grads, tally.reports[self.rank], len(share.grads)
        # The ranks now know each other's units. Where those agree, the large tensors need no pass.
        unit, factor, squares = max(report.unit for report in tally.reports), 1.0, None
        if tally.named:
            grads, unit = combine(self._backend.gradients, share.terms, tally.terms_of(self.rank)), 1.0
            rows = [used[i * count :][:count] for i, name in enumerate(self._names) if name in tally.terms]
            used = [any(flags) for flags in zip(*rows, strict=True)]
        elif own.weight and tally.usable:
            factor = own.unit / unit
        else:
            for index in (i for bucket in rest for i in bucket.indices):
                grads[index] = None
        used = [used[place] for place in self._places] if tally.usable else [False] * count
        if rest := [bucket for bucket in rest if any(used[i] for i in bucket.indices)]:
            self._backend.gradients.arithmetic.scale(blocks, 1 / unit)
            squares = self._reduce(rest, factor, grads, blocks)
        else:
            unit = 1.0
        self._share_buffers(tally)
        return Pooled(tally, only(grads, used), self._divisor * unit / tally.denominator, squares, blocks)

    def _flags(self, share: Share) -> list[bool]:
        """Which parameters this rank used: a row for each term, or in the first for a plain loss."""
        rows = [share.terms[name].grads if name in share.terms else share.grads for name in self._names]
        return [row[i] is not None for row in rows or [share.grads] for i in self._order]

    def _ride(self, head: Bucket, share: Share, mine: list[bool], blocks: Blocks) -> tuple[Tally, list[bool]]:
        message = self._message(share, mine)
        flat = self._link.pack(head, share.grads, share.figures.get("unit", 1.0), message.encode())
        self._withhold(share, message, flat)
        self._link.allreduce([flat])
        tail = self._link.unpack(head, flat, share.grads, blocks)
        assert tail is not None
        return self._hear(message, tail, self._divisor)

    def _reduce(self, buckets: list[Bucket], factor: float, grads: Grads, blocks: Blocks) -> list[Scalar]:
        """Adds the buckets to `blocks`, and returns the squared norm of them all, in parts."""
        link, gradients = self._link, self._backend.gradients
        squares: list[Scalar] = [gradients.arithmetic.sum_squares(blocks)]

        def land(batch: list[Bucket], flats: list[Tensor], index: int) -> None:
            # Measured at once, while it is in the cache and the later buckets travel.
            landed = Blocks()
            link.unpack(batch[index], flats[index], grads, landed)
            squares.append(gradients.arithmetic.sum_squares(landed))
            blocks.extend(landed)

        for batch in plan_calls(buckets, gradients.specs) if link.copies and not self._custom else [buckets]:
            flats = [link.pack(bucket, grads, factor, None) for bucket in batch]
            if self._custom is None:
                link.allreduce(flats, partial(land, batch, flats))
                continue
            self._custom(flats)
            for index in range(len(batch)):
                land(batch, flats, index)
        return squares
