"""Where a run's batches come from: accum's own order, or stock's loaders."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from ... import AccumError
from ...plan import passes
from ...plan.passes import Part
from ..data import merging, order
from ..data.batch import Batch, Frame, Hand
from ..data.order import Order, Pick, Source
from ..data.reader import Read, Reader, without_races
from ..input.settings import Settings
from ..internals import log
from ..passes import routes
from ..passes.weighing import Weigher
from ..trainers import Trainer

T = TypeVar("T")
_SPARES = 8  # set aside for each batch, in case min_pair_dist empties it


def in_turn(window: Sequence[T], rank: int, ranks: int) -> Sequence[T]:
    """In stock's order a batch is not known before it is read, so the batches go round in turn."""
    return window[rank::ranks]


def _mean_frames(source: Source, frames: Sequence[Frame]) -> float | None:
    """Return the mean number of frames in the batches of the system that these frames are from."""
    return source.mean_frames(frames[0], max(frame.atoms for frame in frames))


class StockFeed:
    """`data_order: "stock"`."""

    fingerprint = ""

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._trainer, self._even = trainer, not (settings.global_acc_freq or 0) % trainer.ranks
        self._sources = trainer.data.sources() or {}

    @contextmanager
    def reading(self) -> Iterator[None]:
        for fault in self._trainer.data.loader_faults() if self._trainer.rank == 0 else ():
            log.warning('accum: in stock\'s order of frames, %s. data_order "global" does not.', fault)
        with without_races(), self._trainer.data.loading(self._even):
            yield

    def hands(self, numbers: Iterable[range]) -> Iterator[Hand]:
        """This rank's batches of each window, given the numbers that each window has over all ranks."""
        trainer = self._trainer
        for window in numbers:
            own = in_turn(window, trainer.rank, trainer.ranks)
            batches = [trainer.data.next_batch(trainer.data.draw_task()) for _ in own]
            yield Hand([self._with_relative_size(batch) for batch in batches], batches[-1].task)

    def _with_relative_size(self, batch: Batch) -> Batch:
        """Compare the batch with its system's. One from a script's own loader keeps a relative size of 1."""
        source, frame = self._sources.get((batch.task, True)), next(iter(batch.source), None)
        mean = source.mean_frames(frame, max(batch.atoms), self._trainer.ranks) if source else None
        return batch._replace(relative_size=batch.frames / mean) if mean else batch

    def typical_atoms(self) -> float | None:
        """Of a batch, if that is known without reading any."""
        return None

    def sample(self, task: str, turn: int) -> Batch | None:
        """A training batch that is not for an update. None if `min_pair_dist` has emptied it."""
        return self._trainer.data.fetch(task, training=True)

    def validation(self, task: str, turn: int) -> Iterator[Batch]:
        """The batches for that display."""
        count = self._trainer.data.validation_batches(task)
        return filter(None, (self._trainer.data.fetch(task, training=False) for _ in range(count)))


class _Dealt(NamedTuple):
    """A `Hand` that has not been read."""

    parts: list[Part]
    picks: list[Pick]
    task: str
    shared: bool


class GlobalFeed:
    """`data_order: "global"`, with the methods of `StockFeed`."""

    def __init__(self, trainer: Trainer, settings: Settings, sources: dict[tuple[str, bool], Source]) -> None:
        self._trainer, self._settings, self._weigher = trainer, settings, Weigher(trainer, settings)
        lowers, seed = routes.lowers_of(trainer), trainer.origin.seed
        self._reader = Reader(sources, {task: lower.reach for task, lower in lowers.items()})
        self._in_atoms = {task for task, lower in lowers.items() if lower.is_local}
        self._as_graphs = set(lowers)
        self._sources = {task: source for (task, training), source in sources.items() if training}
        shares = trainer.stock.model_prob if trainer.multi_task else [1.0]
        self.fingerprint = order.fingerprint(self._sources, shares)
        self._order = Order(self._sources, seed, "training", shares)
        self._spares, self._samples = (Order(self._sources, seed, purpose) for purpose in ("spare", "sample"))
        validation = {task: source for (task, training), source in sources.items() if not training}
        self._validation = Order(validation, seed, "validation")
        self._validating: dict[tuple[str, int], tuple[list[Pick], Callable[[], list[Read]]]] = {}

    @contextmanager
    def reading(self) -> Iterator[None]:
        with without_races(), closing(self._reader):
            yield

    def hands(self, numbers: Iterable[range]) -> Iterator[Hand]:
        started = map(self._start, numbers)
        ahead = deque(itertools.islice(started, self._reader.workers + 1))
        while ahead:
            first, dealt, wait = ahead.popleft()
            hand = self._prepare(first, dealt, wait())
            ahead.extend(itertools.islice(started, 1))
            yield hand

    def typical_atoms(self) -> float | None:
        picks = [self._samples.of_task(task, turn) for task in self._sources for turn in range(8)]
        return sum(frame.atoms for pick in picks for frame in pick.frames) / len(picks)

    def _start(self, window: range) -> tuple[int, _Dealt, Callable[[], list[Read]]]:
        dealt = self._deal([self._order.pick(number) for number in window])
        return window.start, dealt, self._reader.start(dealt.picks)

    def _items(self, pick: Pick) -> passes.Sizes:
        """What the ranks may divide: its frames, or if those are fewer than the ranks, their atoms."""
        atoms = [frame.atoms for frame in pick.frames]
        return (
            np.ones(sum(atoms)) if pick.task in self._in_atoms and len(atoms) < self._trainer.ranks else atoms
        )

    def _deal(self, picks: list[Pick]) -> _Dealt:
        trainer, settings, ranks = self._trainer, self._settings, self._trainer.ranks
        # For a loss that must see the whole window, every rank needs all the labels.
        to_all = [i for i, pick in enumerate(picks) if pick.task in self._weigher.joined]
        rest = [i for i, pick in enumerate(picks) if pick.task not in self._weigher.joined]
        if ranks == 1 or trainer.zero_stage >= 2:  # which needs as many passes on every rank
            hands = passes.in_turn(len(rest), ranks)
        else:
            splits = not to_all and (not trainer.data.ragged or self._as_graphs == set(trainer.tasks))
            items = [self._items(picks[i]) for i in rest]
            hands = passes.deal(items, ranks, splits, settings.noise_scale, settings.pack)
        own = [part._replace(batch=rest[part.batch]) for part in hands[trainer.rank]]
        own += [Part(i, trainer.rank, ranks) for i in to_all]
        shared = any(part.of > 1 for hand in hands for part in hand)
        return _Dealt(own, [picks[part.batch] for part in own], picks[-1].task, shared)

    def _likeness(self, at: int, dealt: _Dealt, read: Read) -> Hashable:
        """Like batches of a packed window are merged, so that stock prepares them and their loss at once."""
        settings, pick = self._settings, dealt.picks[at]
        if (
            not (settings.pack and pick.task in self._weigher.merges and all(read.graphs))
            or settings.nonfinite == "drop"
            or getattr(self._trainer.stock, "has_min_pair_filter", False)
            or (settings.noise_scale and not at)
            or dealt.parts[at].of > 1
            or "n_node" in read.arrays
        ):
            return at
        return pick.task, _mean_frames(self._sources[pick.task], pick.frames), merging.likeness(read.arrays)

    def _prepare(self, first: int, dealt: _Dealt, read: list[Read]) -> Hand:
        groups: dict[Hashable, list[int]] = {}
        for at, each in enumerate(read):
            groups.setdefault(self._likeness(at, dealt, each), []).append(at)
        batches = []
        for group in groups.values():
            part, picks = dealt.parts[group[0]], [dealt.picks[at] for at in group]
            if len(group) == 1:
                batches.append(self._usable(first + part.batch, picks[0], read[group[0]])._replace(part=part))
                continue
            pick = picks[0]._replace(frames=tuple(frame for pick in picks for frame in pick.frames))
            graphs = tuple(graph for at in group for graph in read[at].graphs)
            batch = self._made(
                pick, Read(merging.merged([read[at].arrays for at in group]), graphs), len(group)
            )
            assert batch is not None
            batches.append(batch._replace(source=pick.frames, seeds=tuple(pick.seed for pick in picks)))
        return Hand(batches, dealt.task, dealt.shared)

    def _made(self, pick: Pick, read: Read, merged: int = 1) -> Batch | None:
        if not (batch := self._trainer.data.prepare(pick, read.arrays)):
            return None
        if batch.frames == len(pick.frames):  # else min_pair_dist has left some out
            batch = batch._replace(source=pick.frames, graphs=read.graphs)
        mean = _mean_frames(self._sources[pick.task], pick.frames) if pick.training else None
        return batch._replace(relative_size=batch.frames / merged / mean) if mean else batch

    def _usable(self, number: int, pick: Pick, read: Read) -> Batch:
        """A batch that loses all its frames is replaced, and no other batch moves."""
        if batch := self._made(pick, read):
            return batch
        attempts = max(100, 2 * self._sources[pick.task].epoch)
        for turn in range(number * _SPARES, number * _SPARES + attempts):
            if batch := self.now(self._spares.of_task(pick.task, turn)):
                return batch
        raise AccumError(
            f"min_pair_dist left no frame in {attempts} batches in a row, the first of them from "
            f"{pick.frames[0].path}. Lower it, or check the data."
        )

    def now(self, pick: Pick) -> Batch | None:
        return self._made(pick, self._reader.read([pick])[0])

    def sample(self, task: str, turn: int) -> Batch | None:
        return self.now(self.pick(task, turn))

    def pick(self, task: str, turn: int) -> Pick:
        """The frames of `sample`."""
        return self._samples.of_task(task, turn)

    def hand_of(self, picks: list[Pick]) -> Hand:
        """As `hands` would give it, if a window had these batches."""
        dealt = self._deal(picks)
        return self._prepare(0, dealt, self._reader.read(dealt.picks))

    def validation(self, task: str, turn: int) -> Iterator[Batch]:
        if not (count := self._trainer.data.validation_batches(task)):
            return iter(())
        pending = self._validating
        for wanted in (turn, turn + 1):  # the next display's are read meanwhile
            if (task, wanted) not in pending:
                picks = [self._validation.of_task(task, wanted * count + i) for i in range(count)]
                pending[task, wanted] = picks, self._reader.start(picks)
        picks, wait = pending[task, turn]
        self._validating = {key: read for key, read in pending.items() if key[0] != task or key[1] > turn}
        return filter(None, map(self._made, picks, wait()))


Feed = StockFeed | GlobalFeed


def feed_for(trainer: Trainer, settings: Settings) -> Feed:
    if settings.data_order == "global":
        if sources := trainer.data.sources():
            return GlobalFeed(trainer, settings, sources)
        log.warning("accum: the trainer has data loaders that accum does not know, so their order is kept.")
    return StockFeed(trainer, settings)
