"""Runs a window's batches through an `Accumulator`: whole, packed, cut, or shared with other ranks."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from ... import Accumulator, ConfigError, Update
from ..data.batch import Batch, Tensors, Window
from ..input.settings import Settings
from ..trainers import Trainer
from . import metrics, planner, weighing
from .cutting import CutBatch, Known
from .limit import Limit
from .metrics import Record
from .model import Question
from .packing import Packer
from .weighing import Weighed

_SMALL = 100  # atoms in a batch, below which packing is worth suggesting
Job = Callable[[bool], object]
"""Makes a micro-step, given whether that is to be the window's last."""


def _given(known: Known, _own: Known) -> Known:
    return known


class _Spoilt(Exception):
    """A pass of several batches has a loss that is not finite."""


class Driver:
    def __init__(self, trainer: Trainer, settings: Settings, on_update: Callable[[Update], object]) -> None:
        settings.check_run(trainer.optimizer_type, trainer.zero_stage, trainer.ranks)
        self._trainer, self._settings = trainer, settings
        self._joins = weighing.joins_windows(trainer, settings)
        self._length, self._rate = 1, 0.0
        self._heard: list[dict[int, Known]] = []  # what each exchange of this window has brought
        self._update: Update | None = None
        self.limit = Limit(trainer, settings)
        self.before_pass: Callable[[], object] = lambda: None
        """Called before each training pass through the model. It may raise, to abandon the window."""
        self.records: list[Record] = []
        self.acc = Accumulator(
            trainer.wrapper,
            trainer.optimizer,
            acc_freq=lambda _: self._length,
            max_grad_norm=settings.max_grad_norm,
            lr_scale=settings.lr_scale,
            nonfinite=settings.nonfinite,
            noise_scale=settings.noise_scale,
            on_update=on_update,
        )
        self.packer = Packer(trainer, self.acc)
        shares = (settings.global_acc_freq or trainer.ranks) < trainer.ranks
        if shares or settings.max_atoms is not None or settings.weight == "frames":
            trainer.data.pad_batches()

    def advice(self, atoms: float | None, batches: int) -> str:
        """For the opening line, given the atoms in a typical batch and this rank's batches in a window."""
        if self._settings.pack or self._trainer.zero_stage >= 2 or batches < 2 or not atoms or atoms > _SMALL:
            return ""
        return '. The batches are small: "pack": true with "max_atoms": "auto" in training.accum is faster'

    def run(self, window: Window, rate: float) -> Update:
        """Make one update from this rank's batches. `rate` is the schedule's, and sets the prefactors."""
        self._rate, self._heard, weighed = rate, [], None
        while True:
            try:
                weighed = self._weigh(window) if weighed is None else weighed
                jobs = list(self._jobs(weighed, window.shared)) or [self._nothing]
                self._length, self.records = len(jobs), []
                with self.limit.guarding_the_update():
                    for job in jobs:
                        job(job is jobs[-1])
                assert self._update is not None
                return self._update
            except Exception as error:
                if not self.limit.shrink(error):
                    raise
            # Outside the handler, so that the traceback no longer holds the failed pass's tensors.
            self.acc.discard()
            self._trainer.framework.free_memory()

    # What is to be done.

    def _weigh(self, window: Window) -> list[Weighed]:
        trainer = self._trainer
        if self._joins:
            by_task = [[batch for batch in window if batch.task == task] for task in trainer.tasks]
            return [Weighed(b := self._joined(batches), b.frames, b.frames) for batches in by_task if batches]
        batches = [each for batch in window for each in self._apart_if_need_be(batch)]
        return (
            weighing.by_frames(trainer, batches)
            if self._settings.weight == "frames"
            else [*map(Weighed, batches)]
        )

    def _apart_if_need_be(self, batch: Batch) -> list[Batch]:
        if batch.joins == 1:
            return [batch]
        frames = 2 * batch.frames // batch.joins  # the check runs two of them at once
        if frames * batch.width <= (self.limit.atoms or math.inf):
            self.limit.running = frames, batch.width
            if self.packer.is_a_mean(batch):
                return [batch]
        return [batch.some(i, i + 1) for i in range(batch.joins)]

    def _joined(self, batches: list[Batch]) -> Batch:
        whole = weighing.joined(self._trainer, batches)
        if len({batch.width for batch in batches}) > 1 and not self.packer.pads([*map(self._ask, batches)]):
            raise ConfigError(
                'With this loss, "weight": "frames" makes one batch of each window, but the frames differ in '
                'size and the model cannot be padded. Use "weight": "equal".'
            )
        return whole

    def _ask(self, batch: Batch) -> Question:
        return Question(self._trainer, batch, self._rate)

    def _jobs(self, weighed: list[Weighed], exchanges: bool) -> Iterator[Job]:
        """The noise scale's small batch comes first, and then any batch for which other ranks wait."""
        shared = [each for each in weighed if each.batch.sharers > 1]
        rest = [each for each in weighed if each.batch.sharers == 1]
        if exchanges and not shared:  # the others wait for this rank's part in the exchange
            self._exchange(0, {})
        if self._settings.noise_scale and rest and (not shared or weighed[0] is rest[0]):
            alone = len(weighed) == 1 and self._trainer.ranks == 1
            yield from self._in_two(rest.pop()) if alone else [functools.partial(self._run_one, rest.pop(0))]
        for turn, each in enumerate(shared):
            yield functools.partial(self._run_one, each, turn=turn)
        for group in self._passes(rest) if self._settings.pack else ([each] for each in rest):
            whole = len(group) == 1 and group[0].batch.joins == 1
            yield (
                functools.partial(self._run_one, group[0])
                if whole
                else functools.partial(self._run_packed, group)
            )

    def _passes(self, weighed: list[Weighed]) -> Iterator[list[Weighed]]:
        kinds: dict[Hashable, list[Question]] = {}
        for question in (questions := [self._ask(each.batch) for each in weighed]):
            kinds.setdefault(question.kind, []).append(question)
        widest = max((each.batch.width for each in weighed), default=0)
        self.limit.running = 2, widest  # as the check of padding does, which needs room for that
        fits = 2 * widest <= (self.limit.atoms or math.inf)
        pads = {
            kind: self.packer.pads([q for q in group if fits or q.batch.width < widest] or group[:1])
            for kind, group in kinds.items()
        }
        items, sizes = [], []
        for index, question in enumerate(questions):
            batch, kind = question.batch, question.kind
            alike, overhead = kind if pads[kind] else (kind, batch.width), self.packer.overhead(kind)
            items += [(index, k) for k in range(batch.joins)]
            sizes += [planner.Size(batch.frames // batch.joins, batch.width, alike, overhead)] * batch.joins
        for members in planner.pack(sizes, self.limit.atoms):
            runs = (
                list(run)
                for _, run in itertools.groupby(map(items.__getitem__, members), lambda item: item[0])
            )
            yield [weighed[run[0][0]].some(run[0][1], run[-1][1] + 1) for run in runs]

    def _in_two(self, each: Weighed) -> Iterator[Job]:
        """A window's only batch, with its first piece as the noise scale's small batch."""
        batch = each.batch
        first, *rest = pieces = planner.cut(range(batch.frames), batch.width, self.limit.atoms)
        if not rest:
            yield functools.partial(self._run_one, each)
            return
        question = self._ask(batch)
        (outputs := CutBatch(self._trainer, question, pieces, self._before)).evaluate()
        for own, others in (([first], rest), (rest, [first])):
            known = {piece.start: outputs.known[piece.start] for piece in others}
            yield functools.partial(self._run_cut, each, question, own, functools.partial(_given, known))

    # Doing it.

    def _before(self, frames: int, width: int, training: bool = True) -> None:
        self.limit.running = frames, width
        if training:
            self.before_pass()

    @contextmanager
    def _micro_step(self, last: bool) -> Iterator[Any]:
        with self.acc.micro_step(last) as step:
            yield step
            self.limit.finished()
        self._update = step.update

    def _nothing(self, last: bool) -> None:
        with self._micro_step(last):
            pass

    def _note(self, each: Weighed, share: float, errors: Tensors) -> None:
        detached = {
            name: value.detach() if hasattr(value, "detach") else value for name, value in errors.items()
        }
        self.records.append(Record(each.batch.task, each.weight * share, each.atom_weight * share, detached))

    def _exchange(self, turn: int, mine: dict[int, Known]) -> dict[int, Known]:
        """All ranks' outputs of the batches that they share. A rank that redoes its window asks only once."""
        if turn == len(self._heard):
            framework = self._trainer.framework
            heard: dict[int, Known] = {}
            sent = {
                n: {at: {k: framework.numpy(v) for k, v in o.items()} for at, o in known.items()}
                for n, known in mine.items()
            }
            for rank, theirs in enumerate(framework.gather(sent)):
                for number, known in theirs.items() if rank != self._trainer.rank else ():
                    heard.setdefault(number, {}).update(known)
            self._heard.append(heard)
        return self._heard[turn]

    def _run_one(self, each: Weighed, last: bool, turn: int = 0) -> None:
        batch = each.batch
        frames = planner.frames_of(batch.place, batch.sharers, batch.frames)
        if not frames:  # min_pair_dist has left fewer frames than the ranks that were to share them
            self._exchange(turn, {})
            return self._nothing(last)
        pieces = planner.cut(frames, batch.width, self.limit.atoms)
        if batch.sharers == len(pieces) == 1:
            return self._run_packed([each], last)

        def others(known: Known) -> Known:
            return (
                self._exchange(turn, {batch.number: known}).get(batch.number, {}) if batch.sharers > 1 else {}
            )

        self._run_cut(each, self._ask(batch), pieces, others, last)

    def _run_cut(
        self,
        each: Weighed,
        question: Question,
        pieces: list[slice],
        others: Callable[[Known], Known],
        last: bool,
    ) -> None:
        cut = CutBatch(self._trainer, question, pieces, self._before, others)
        share = (pieces[-1].stop - pieces[0].start) / each.batch.frames
        for _ in pieces[1:]:  # the log counts each pass through the model as a micro-step
            self._nothing(False)
        with self._micro_step(last) as step:
            step.backward_pieces(
                cut.forward, pieces, lambda out: cut.loss(out) * each.factor, each.weight * share
            )
        self._note(each, share, cut.errors)

    def _loss(self, group: list[Weighed], weight: float) -> tuple[Any, list[Tensors]]:
        if len(group) == 1:
            results = [self._trainer.compute.forward(group[0].batch.copy(), self._rate)]
        else:
            results = self.packer.losses([self._ask(each.batch) for each in group])
        factors = [each.factor * each.weight * each.batch.joins / weight for each in group]
        first, *rest = (loss if f == 1 else loss * f for (loss, _), f in zip(results, factors, strict=True))
        return sum(rest, first), [errors for _, errors in results]

    def _run_packed(self, group: list[Weighed], last: bool) -> None:
        weight, count = (
            sum(each.weight * each.batch.joins for each in group),
            sum(e.batch.joins for e in group),
        )
        try:
            with self._micro_step(last) as step:
                self._before(sum(each.batch.frames for each in group), group[0].batch.width)
                loss, errors = self._loss(group, weight)
                if count > 1 and self._settings.nonfinite == "drop" and not math.isfinite(loss.item()):
                    raise _Spoilt
                step.backward(loss, weight)
        except _Spoilt:
            loss = None
        if loss is None:  # one by one, so that only the batches at fault are dropped
            apart = [each.some(i, i + 1) for each in group for i in range(each.batch.joins)]
            for each in apart:
                self._run_packed([each], last and each is apart[-1])
            return
        for each, own in zip(group, errors, strict=True):
            self._note(each, each.batch.joins, own)

    def evaluate(self, batch: Batch, rate: float) -> dict[str, float]:
        """The errors of a batch that is not trained on, in pieces no larger than training's."""
        before = functools.partial(self._before, training=False)
        while True:
            try:
                if len(pieces := planner.cut(range(batch.frames), batch.width, self.limit.atoms)) == 1:
                    before(batch.frames, batch.width)
                    errors = self._trainer.compute.forward(batch.copy(), rate, learning=False)[1]
                else:
                    errors = CutBatch(
                        self._trainer, Question(self._trainer, batch, rate), pieces, before
                    ).evaluate()
                self.limit.running = None
                return metrics.pool([Record(batch.task, 1.0, 1.0, errors).on_host()], batch.task)
            except Exception as error:
                if not self.limit.shrink(error):
                    raise
            self._trainer.framework.free_memory()
