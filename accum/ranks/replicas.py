"""Each rank sums alone, and one reduction at the boundary pools them."""

from __future__ import annotations

from functools import partial

from ..backends.base import Backend, Blocks, Collective, Grads, Link, Scalar, Tensor
from ..buckets import Bucket, plan_buckets, plan_calls
from ..sums.open import Share, Sums
from ..sums.report import Tally
from .agreement import probe_collective
from .layout import Group, Pooled, only


class Replicas(Group):
    """The reports ride at the end of the first bucket, so a small model needs a single collective.

    They say which of the other buckets any rank used.
    """

    def __init__(self, backend: Backend, sums: Sums, link: Link, allreduce: Collective | None) -> None:
        super().__init__(backend, sums, link)
        self._custom = allreduce
        what = "allreduce" if allreduce else "The framework's collective"
        self._divisor = probe_collective(link, allreduce or link.allreduce, what)
        self.adapt()

    def adapt(self) -> None:
        self._buckets = plan_buckets(self._backend.gradients.specs, self._link.copies)
        self._link.reset()

    def pool(self, running: bool, closed: int) -> Pooled:
        share, blocks = self._share(running, closed), Blocks()
        grads, mine = share.grads, [g is not None for g in share.grads]
        if self._custom is None:
            head, *rest = self._buckets
            tally, used = self._ride(head, share, mine, blocks)
        else:  # a user's collective may compress, so it carries gradients only
            rest = self._buckets
            tally, used = self._exchange(share, mine)
        unit, squares = 1.0, None
        if tally.usable and (rest := [b for b in rest if any(used[i] for i in b.indices)]):
            # The ranks now know each other's units. Where those agree, the large tensors need no pass.
            unit, own = max(report.unit for report in tally.reports), tally.reports[self.rank]
            self._backend.gradients.arithmetic.scale(blocks, 1 / unit)
            for index in (i for bucket in rest for i in bucket.indices) if not own.weight else ():
                grads[index] = None
            squares = self._reduce(rest, own.unit / unit, grads, blocks)
        self._share_buffers(tally)
        return Pooled(tally, only(grads, used), self._divisor * unit / (tally.weight or 1.0), squares, blocks)

    def _ride(self, head: Bucket, share: Share, mine: list[bool], blocks: Blocks) -> tuple[Tally, list[bool]]:
        message = self._message(share, mine)
        flat = self._link.pack(head, share.grads, share.figures.get("unit", 1.0), message.encode())
        self._withhold(share, message, flat)
        self._link.allreduce([flat])
        tail = self._link.unpack(head, flat, share.grads, blocks)
        assert tail is not None
        return self._hear(message, tail, self._divisor)

    def _reduce(self, buckets: list[Bucket], factor: float, grads: Grads, blocks: Blocks) -> float:
        """Adds the buckets to `blocks`, and returns the squared norm of them all."""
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
        return sum(self._backend.read(squares))
