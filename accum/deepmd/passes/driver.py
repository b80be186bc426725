"""Runs a window's batches through an `Accumulator`, in the passes that the planner chooses."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from ... import Update
from ...backends import device_of
from ...passes.executor import Executor
from ...plan import windows
from ...plan.windows import Planned
from ...runs.voting import VotingAccumulator
from ..data.batch import LoadedBatch, RankBatches, Tensors
from ..data.reader import most_workers
from ..input.settings import Settings
from ..trainers import Trainer
from . import metrics
from .cutting import CutBatch
from .metrics import Record
from .questions import Question, WholeQuestion
from .routes import Router
from .weighing import Weighed, Weigher

_SMALL = 100  # atoms in a batch, below which packing is worth suggesting


class Gate:
    """Where a run may step into a window, so as to stop. This one never does."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def before_pass(self) -> None:
        """Of training. It may raise."""

    def breakable(self) -> AbstractContextManager[None]:
        """Around a forward pass of training."""
        return nullcontext()

    def gather(self, value: Any) -> list[Any]:
        return self._trainer.framework.gather(value)

    def cast(self) -> float:
        return 0.0

    def hear(self, votes: Sequence[float]) -> None:
        """Just before the update."""


class _Spoilt(Exception):
    """A pass of several batches has a loss that is not finite."""


class Driver:
    def __init__(
        self, trainer: Trainer, settings: Settings, gate: Gate, on_update: Callable[[Update], object]
    ) -> None:
        settings.check_run(trainer.optimizer_type, trainer.zero_stage, trainer.ranks)
        self._trainer, self._settings, self._gate = trainer, settings, gate
        self.weigher = Weigher(trainer, settings)
        limit = None if trainer.zero_stage >= 2 and settings.max_atoms == "auto" else settings.max_atoms
        self.executor = Executor(device_of(trainer.inner), limit, "max_atoms", most_workers())
        self.router = Router(trainer, self.executor)
        self._length, self._rate, self._exchanges = 1, 0.0, 0
        self._heard: list[dict[int, Tensors]] = []  # what each exchange of this window has brought
        self._update: Update | None = None
        self.records: list[Record] = []
        self.acc = VotingAccumulator(
            gate,
            trainer.wrapper,
            trainer.optimizer,
            acc_freq=lambda _: self._length,
            max_grad_norm=settings.max_grad_norm,
            lr_scale=settings.lr_scale,
            nonfinite=settings.nonfinite,
            noise_scale=settings.noise_scale,
            on_update=on_update,
        )

    def advice(self, atoms: float | None, batches: int) -> str:
        """For the opening line, given the atoms in a typical batch and this rank's batches in a window."""
        if self._settings.pack or self._trainer.zero_stage >= 2 or batches < 2 or not atoms or atoms > _SMALL:
            return ""
        return '. The batches are small: "pack": true in training.accum is faster'

    def size_up(self, batches: Sequence[LoadedBatch], rate: float) -> None:
        self.router.size_up(batches, rate, self.acc.paused)

    def run(self, local: RankBatches, rate: float) -> Update:
        """Make one update from this rank's batches. `rate` is the schedule's, and sets the prefactors."""
        self._rate, self._heard = rate, []
        weighed = self.weigher.weigh(local.batches)
        self._exchanges = max(local.shared, sum(each.batch.part.of > 1 for each in weighed))
        self.size_up(local.batches, rate)
        self.executor.run(partial(self._attempt, weighed), self.acc.discard)
        assert self._update is not None
        return self._update

    def rejoin(self) -> None:
        """Having left a window, meet the other ranks in its next collective."""
        self.acc.discard()
        if len(self._heard) < self._exchanges:
            self._gate.gather({})
        self._nothing(last=True)

    def _ask(self, each: Weighed) -> Question:
        return self.router.ask(each.batch, self._rate)

    def _attempt(self, weighed: list[Weighed]) -> None:
        settings, questions = self._settings, [self._ask(each) for each in weighed]
        # The planner sees the batches that were merged one by one.
        items = [(index, k) for index, each in enumerate(weighed) for k in range(each.batch.merged)]
        loads = [self.router.load(question, settings.pack) for question in questions]
        sizes = [len(load.sizes) // each.batch.merged for load, each in zip(loads, weighed, strict=True)]
        apart = [loads[i]._replace(sizes=loads[i].sizes[k * sizes[i] :][: sizes[i]]) for i, k in items]
        plan = windows.of_window(apart, self.executor.limit, settings.pack, settings.noise_scale)
        self._length, self.records, turns = len(plan) or 1, [], itertools.count()
        if self._exchanges and all(load.part.of == 1 for load in loads):  # the others wait for this rank
            self._exchange(0, {})
        for planned in plan:
            group = []
            for index, run in itertools.groupby(
                map(items.__getitem__, planned.batches), lambda item: item[0]
            ):
                own = [k for _, k in run]  # they are of one size, and so packed in their order
                each = weighed[index].some(own[0], own[-1] + 1)
                group.append(
                    (each, questions[index] if each.batch is weighed[index].batch else self._ask(each))
                )
            if planned.pieces is None:
                self._run_whole(group, planned is plan[-1])
            elif settings.noise_scale and len(items) == self._trainer.ranks == 1 and not planned.in_units:
                self._run_in_two(*group[0], planned)
            else:
                turn = next(turns) if group[0][0].batch.part.of > 1 else None
                self._run_part(*group[0], planned, turn, planned is plan[-1])
        if not plan:
            self._nothing(last=True)

    @contextmanager
    def _micro_step(self, last: bool) -> Iterator[Any]:
        with self.acc.micro_step(last) as step:
            yield step
            self.executor.finished()
        self._update = step.update

    def _nothing(self, last: bool) -> None:
        with self._micro_step(last):
            pass

    @contextmanager
    def _training(self, question: Question, atoms: int, frame: int | None) -> Iterator[None]:
        self._gate.before_pass()
        with self.router.running(question, atoms, frame), self._gate.breakable():
            yield

    def _note(self, each: Weighed, share: float, errors: Tensors) -> None:
        detached = {k: value.detach() if hasattr(value, "detach") else value for k, value in errors.items()}
        self.records.append(Record(each.batch.task, each.weight * share, each.atom_weight * share, detached))

    # Whole batches.

    def _losses(self, questions: list[Question], running: Any, learning: bool) -> list[tuple[Any, Tensors]]:
        """Each batch's loss and errors, from one pass."""
        first, sizes = questions[0], [size for question in questions for size in question.sizes]
        with running(first, sum(sizes), 0 if len(sizes) == 1 else None):
            if len(questions) == 1 and isinstance(first, WholeQuestion) and not first.batch.members:
                return [self._trainer.compute.forward(first.batch.copy(), first.rate, learning)]
            outputs = first.outputs([(question, slice(0, len(question.sizes))) for question in questions])
            return [question.loss(own) for question, own in zip(questions, outputs, strict=True)]

    def _run_whole(self, group: list[tuple[Weighed, Question]], last: bool) -> None:
        weights = [each.weight * each.batch.merged for each, _ in group]
        try:
            with self._micro_step(last) as step:
                results = self._losses([question for _, question in group], self._training, learning=True)
                factors = [
                    each.factor * w / sum(weights) for (each, _), w in zip(group, weights, strict=True)
                ]
                first, *rest = (r[0] if f == 1 else r[0] * f for r, f in zip(results, factors, strict=True))
                loss = sum(rest, first)
                if rest and self._settings.nonfinite == "drop" and not math.isfinite(loss.item()):
                    raise _Spoilt
                step.backward(loss, sum(weights))
        except _Spoilt:
            results = first = rest = loss = []
        if not results:  # one by one, so that only the batches at fault are dropped
            for member in group:
                self._run_whole([member], last and member is group[-1])
        for (each, _), (_, errors) in zip(group, results, strict=False):
            self._note(each, each.batch.merged, errors)

    # Batches that are cut or shared.

    def _exchange(self, turn: int, mine: dict[int, Tensors]) -> dict[int, Tensors]:
        """What the other ranks add to the outputs of each shared batch. A window that is redone asks once."""
        if turn == len(self._heard):
            numpy, heard = self._trainer.framework.numpy, dict[int, Tensors]()
            sent = {batch: {name: numpy(v) for name, v in own.items()} for batch, own in mine.items()}
            for rank, theirs in enumerate(self._gate.gather(sent)):
                for batch, added in theirs.items() if rank != self._trainer.rank else ():
                    so_far = heard.get(batch)
                    heard[batch] = {name: so_far[name] + v for name, v in added.items()} if so_far else added
            self._heard.append(heard)
        return self._heard[turn]

    def _run_part(
        self, each: Weighed, question: Question, planned: Planned, turn: int | None, last: bool
    ) -> None:
        """`turn` counts the exchanges, if ranks share the batch."""
        number = each.batch.part.batch

        def others(own: Tensors) -> Tensors:
            return {} if turn is None else self._exchange(turn, {number: own} if own else {}).get(number, {})

        if not planned.pieces:  # min_pair_dist has left less than the ranks were to share
            others({})
            return self._nothing(last)
        self._run_cut(
            each, CutBatch(question, planned.pieces, planned.in_units, self._training, others), last
        )

    def _run_in_two(self, each: Weighed, question: Question, planned: Planned) -> None:
        """A window's only batch, with its first piece as the noise scale's small batch."""
        assert planned.pieces
        (whole := CutBatch(question, planned.pieces, False, self._training)).evaluate()
        first, rest = slice(0, 1), slice(1, None)
        for own, others in ((first, rest), (rest, first)):
            added = whole.added_by(whole.pieces[others])
            cut = CutBatch(question, planned.pieces[own], False, self._training, partial(_given, added))
            self._run_cut(each, cut, last=own is rest)

    def _run_cut(self, each: Weighed, cut: CutBatch, last: bool) -> None:
        for _ in cut.pieces[1:]:  # the log counts each pass through the model as a micro-step
            self._nothing(False)
        with self._micro_step(last) as step:
            step.backward_pieces(
                cut.forward, cut.pieces, lambda out: cut.loss(out) * each.factor, each.weight * cut.share
            )
        self._note(each, cut.share, cut.errors)

    def loss_of(self, batch: LoadedBatch, rate: float) -> tuple[Any, Tensors]:
        """And the errors, of a batch that is not trained on, in pieces no larger than training's."""

        def attempt() -> tuple[Any, Tensors]:
            question, running = self.router.ask(batch, rate), self.router.running
            planned = windows.of_batch(0, self.router.load(question, False), self.executor.limit)
            if planned.pieces is None:
                return self._losses([question], running, learning=False)[0]
            cut = CutBatch(question, planned.pieces, planned.in_units, running)
            return cut.evaluate(), cut.errors

        self.size_up([batch], rate)
        return self.executor.run(attempt)

    def evaluate(self, batch: LoadedBatch, rate: float) -> dict[str, float]:
        return metrics.pool(
            [Record(batch.task, 1.0, 1.0, self.loss_of(batch, rate)[1]).on_host()], batch.task
        )


def _given(added: Tensors, _own: Tensors) -> Tensors:
    return added
