"""Makes one update from a window's batches, for any trainer: plan the passes, run them, and sum them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, NamedTuple

from .. import Accumulator, Update
from ..passes.cut_batch import CutBatch
from ..passes.pooling import BatchLoss, Exchanges, PartLoss, PooledLoss, SharedLoss
from ..passes.potential import B, Loss
from ..passes.runner import Runner
from ..plan import windows
from ..plan.passes import Part
from ..plan.windows import Load, Planned
from .shared_frames import RegionGradient, gradient_in_regions
from .stopping import Stopper, VotingAccumulator


class WeightedBatch(NamedTuple):
    """A batch of the trainer's, as it counts in its window."""

    batch: Any
    weight: float = 1.0
    factor: float = 1.0
    """It multiplies the loss."""
    part: Part = Part(0)
    """Its number in the window, and this rank's part of it if ranks divide it."""


class Result(NamedTuple):
    """What the loss of one of this rank's batches came to."""

    batch: int
    """Its place among those that were given."""
    share: float
    """The part of the batch that this stands for."""
    loss: Any
    details: Mapping[str, Any]


class _Job(NamedTuple):
    """A batch in the form in which it runs in this attempt."""

    place: int
    given: WeightedBatch
    batch: Any
    load: Load


class _NotFinite(Exception):
    """A pass of several batches has a loss that is not finite."""


def _detached(details: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v.detach() if hasattr(v, "detach") else v for name, v in details.items()}


class Updater(Generic[B]):
    """With `pack`, whole batches share passes. `nonfinite` and `noise_scale` are the accumulator's."""

    def __init__(
        self,
        runner: Runner[B],
        stopper: Stopper,
        *,
        pack: bool = False,
        nonfinite: str = "auto",
        noise_scale: bool = False,
    ) -> None:
        self.runner, self._potential, self._stopper = runner, runner.potential, stopper
        self._pack, self._nonfinite, self._noise_scale = pack, nonfinite, noise_scale
        self._length = 1  # the micro-steps that are planned for this window
        self._closes = True
        self._update: Update | None = None
        self._has_shared = False
        self._in_regions: list[tuple[RegionGradient, float]] = []  # of this window, each with its weight
        self._region_results: list[Result] = []
        self.results: list[Result] = []
        """Of this rank's batches in the last window."""

    def accumulator(self, model: Any, optimizer: Any, **settings: Any) -> Accumulator:
        """One for `run`, whose ranks vote on stopping. `settings` are further keywords of `Accumulator`."""
        own: dict[str, Any] = {"nonfinite": self._nonfinite, "noise_scale": self._noise_scale}
        return VotingAccumulator(self._stopper, model, optimizer, lambda _: self._length, **own, **settings)

    def run(self, acc: Accumulator, batches: Sequence[WeightedBatch], shared: bool = False) -> Update:
        """Make one update from this rank's batches, of which there may be none. Every rank calls it.

        `shared` says that some ranks divide a batch of this window, other than in regions. It raises
        `Abandoned` if a signal leaves no time to finish.
        """
        self._add(acc, batches, shared, closes=True)
        assert self._update is not None
        return self._update

    def add(self, acc: Accumulator, batches: Sequence[WeightedBatch]) -> None:
        """The same without the update, for a trainer that closes the window itself."""
        self._add(acc, batches, False, closes=False)

    def _add(self, acc: Accumulator, batches: Sequence[WeightedBatch], shared: bool, closes: bool) -> None:
        ranks, self._acc, self._closes = self._stopper.ranks, acc, closes
        meetings = max(shared, sum(each.part.of > 1 and not each.part.regions for each in batches))
        meetings = PooledLoss.MEETINGS[self._potential.pooled] if self._is_pooled else meetings
        self._exchanges = Exchanges(self._stopper.gather, ranks.rank, ranks.size, meetings)
        with self._stopper.window(self._rejoin, acc.discard):
            self.runner.measure([each.batch for each in batches], acc.paused)
            rest = self._share_frames(batches)
            self.runner.executor.run(partial(self._attempt, rest), acc.discard)
            self._in_regions = []

    def _share_frames(self, batches: Sequence[WeightedBatch]) -> dict[int, WeightedBatch]:
        """Compute the gradients of the batches that run in regions, and return the others by their places."""
        ranks, rest, self._in_regions, self._region_results = self._stopper.ranks, {}, [], []
        for place, each in enumerate(batches):
            if not each.part.regions:
                rest[place] = each
                continue
            graph = self._potential.graph(each.batch)
            if graph is None or not graph.edge_index.size:  # as every rank finds
                rest |= {} if ranks.rank else {place: each._replace(part=Part(each.part.batch))}
                continue
            if not self._has_shared:
                self._has_shared, atoms = True, self._potential.counts(each.batch).atoms.max()
                self.runner.say(
                    f"accum: {ranks.size} ranks share a frame of {atoms} atoms, each with a region."
                )
            gradient, value, details = gradient_in_regions(
                self.runner, self._stopper, self._acc.paused, each.batch, graph, each.factor
            )
            self._region_results.append(Result(place, 1 / ranks.size, value, _detached(details)))
            weight = each.weight / ranks.size
            if self._in_regions and self._nonfinite != "drop":  # so that one gradient is held, and not many
                before, earlier = self._in_regions.pop()
                gradient, weight = before.mixed(gradient, weight / (earlier + weight)), earlier + weight
            self._in_regions.append((gradient, weight))
        return rest

    @property
    def _is_pooled(self) -> bool:
        return bool(self._potential.pooled) and self._stopper.ranks.size > 1

    def _rejoin(self) -> None:
        self._acc.discard()
        self._exchanges.attend_the_rest()
        self._nothing(last=True)

    def _attempt(self, batches: Mapping[int, WeightedBatch]) -> None:
        """It begins again, with a lower limit, if a pass runs out of memory."""
        packs = self._pack and len(batches) > 1
        jobs = [
            _Job(place, each, *self.runner.load(each.batch, each.part, packs))
            for place, each in batches.items()
        ]
        loads = [job.load for job in jobs]
        plan = windows.of_window(loads, self.runner.executor.limit, packs, self._noise_scale)
        self._length, meetings = len(plan) + len(self._in_regions) or 1, itertools.count()
        self.results = list(self._region_results)
        if not (self._is_pooled and jobs) and all(load.part.of == 1 for load in loads):
            self._exchanges.attend_the_rest()  # the others wait for this rank
        for at, (gradient, weight) in enumerate(self._in_regions, 1):
            with self._micro_step(last=at == len(self._in_regions) and not plan) as step:
                step.backward(gradient.as_loss(), weight)
        for planned in plan:
            group, last = [jobs[place] for place in planned.batches], planned is plan[-1]
            if planned.pieces is None:
                self._run_whole(group, last)
            elif self._noise_scale and len(jobs) == self._stopper.ranks.size == 1 and not planned.in_units:
                self._run_in_two(group[0], planned)
            else:
                self._run_pieces(group[0], planned, self._loss_of(group[0], meetings), last)
        if not (plan or self._in_regions):
            self._nothing(last=True)

    def _loss_of(self, job: _Job, meetings: Iterator[int]) -> BatchLoss[B]:
        if self._is_pooled:
            return PooledLoss(self._potential, job.batch, self._exchanges)
        if job.load.part.of > 1:
            return SharedLoss(
                self._potential, job.batch, self._exchanges, next(meetings), job.load.part.batch
            )
        return BatchLoss(self._potential, job.batch)

    @contextmanager
    def _micro_step(self, last: bool) -> Iterator[Any]:
        with self._acc.micro_step(last and self._closes) as step:
            yield step
            self.runner.executor.finished()
        self._update = step.update

    def _trained(self, loss: Any) -> None:
        """Under "drop", a loss that is not finite has had no backward pass."""
        self.runner.executor.trained(loss if self._nonfinite == "drop" else None)

    def _nothing(self, last: bool) -> None:
        with self._micro_step(last):
            pass

    # Whole batches.

    def _losses(self, group: list[_Job]) -> list[Loss]:
        """Each batch's loss, from one pass."""
        first, size = group[0], sum(job.load.cost for job in group)
        only_frame = 0 if len(group) == len(first.load.sizes) == 1 else None
        with self._stopper.forward_pass(), self.runner.running(first.batch, size, only_frame):
            if not self._is_pooled:
                return self._potential.losses([job.batch for job in group])
            outputs = self._potential.predict(first.batch)
        loss = PooledLoss(self._potential, first.batch, self._exchanges)
        return [loss(loss.settle(outputs))]

    def _run_whole(self, group: list[_Job], last: bool) -> None:
        total = sum(job.given.weight for job in group)
        factors = [job.given.factor * (job.given.weight / total) for job in group]
        try:
            with self._micro_step(last) as step:
                losses = self._losses(group)
                terms = [
                    v if factor == 1 else v * factor for (v, _), factor in zip(losses, factors, strict=True)
                ]
                mean = sum(terms[1:], terms[0])
                if len(group) > 1 and self._nonfinite == "drop" and not math.isfinite(mean.item()):
                    raise _NotFinite
                step.backward(mean, total)
                self._trained(mean)
        except _NotFinite:
            losses = terms = mean = []  # which frees the pass's graph
        for job, (value, details) in zip(group, losses, strict=False):
            self._note(job, 1.0, value, details)
        for job in () if losses else group:  # one by one, so that only the batches at fault are dropped
            self._run_whole([job], last and job is group[-1])

    def _note(self, job: _Job, share: float, loss: Any, details: Mapping[str, Any]) -> None:
        self.results.append(Result(job.place, share, loss.detach(), _detached(details)))

    # Batches that are cut or shared.

    def _cut(self, job: _Job, planned: Planned, loss: BatchLoss[B]) -> CutBatch:
        return self.runner.cut(job.batch, job.load, planned, loss, self._stopper.forward_pass)

    def _run_pieces(self, job: _Job, planned: Planned, loss: BatchLoss[B], last: bool) -> None:
        if planned.pieces:
            return self._run_cut(job, self._cut(job, planned, loss), last)
        loss.settle({})  # the batch has turned out to have fewer frames than the ranks that were to share it
        self._nothing(last)

    def _run_in_two(self, job: _Job, planned: Planned) -> None:
        """A window's only batch, with its first piece as the noise scale's small batch."""
        assert planned.pieces
        (whole := self._cut(job, planned, BatchLoss(self._potential, job.batch))).predict()
        first, rest = slice(0, 1), slice(1, None)
        for own, others in ((first, rest), (rest, first)):
            loss = PartLoss(self._potential, job.batch, whole.added_by(whole.pieces[others]))
            self._run_cut(
                job, self._cut(job, planned._replace(pieces=planned.pieces[own]), loss), own is rest
            )

    def _run_cut(self, job: _Job, cut: CutBatch, last: bool) -> None:
        def loss(joined: Any) -> Any:
            return cut.loss(joined) if job.given.factor == 1 else cut.loss(joined) * job.given.factor

        for _ in cut.pieces[1:]:  # the log counts each pass through the model as a micro-step
            self._nothing(False)
        with self._micro_step(last) as step:
            value = step.backward_pieces(cut.forward, cut.pieces, loss, job.given.weight * cut.share)
            self._trained(value)
        self._note(job, cut.share, value, cut.details)
