"""Where a run's batches come from: accum's own order, or stock's loaders."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple, TypeVar

from ... import AccumError
from ..data import merging, order
from ..data.batch import Batch, Window
from ..data.order import Order, Pick, Source
from ..data.reader import Arrays, Reader, without_races
from ..input.settings import Settings
from ..internals import log
from ..trainers import Trainer
from . import planner, weighing
from .planner import Part

T = TypeVar("T")
_SPARES = 8  # set aside for each batch, in case min_pair_dist empties it


def dealt(window: Sequence[T], rank: int, ranks: int) -> Sequence[T]:
    """In stock's order a batch is not known before it is read, so the batches go round in turn."""
    return window[rank::ranks]


class StockFeed:
    """`data_order: "stock"`."""

    fingerprint = ""

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._trainer, self._even = trainer, not (settings.global_acc_freq or 0) % trainer.ranks

    @contextmanager
    def reading(self) -> Iterator[None]:
        for fault in self._trainer.data.loader_faults() if self._trainer.rank == 0 else ():
            log.warning('accum: in stock\'s order of frames, %s. data_order "global" does not.', fault)
        with without_races(), self._trainer.data.loading(self._even):
            yield

    def windows(self, numbers: Iterable[range]) -> Iterator[Window]:
        """This rank's batches of each window, given the numbers that each window has over all ranks."""
        trainer = self._trainer
        for window in numbers:
            own = dealt(window, trainer.rank, trainer.ranks)
            batches = [trainer.data.next_batch(trainer.data.draw_task()) for _ in own]
            yield Window.of(batches, batches[-1].task)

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


class _Hand(NamedTuple):
    """What a rank is dealt of a window."""

    parts: list[Part]
    picks: list[Pick]
    task: str
    shared: bool


class GlobalFeed:
    """`data_order: "global"`, with the methods of `StockFeed`."""

    def __init__(self, trainer: Trainer, settings: Settings, sources: dict[tuple[str, bool], Source]) -> None:
        self._settings, self._joins = settings, weighing.joins_windows(trainer, settings)
        self._trainer, self._reader, seed = trainer, Reader(sources), trainer.origin.seed
        self._sources = {task: source for (task, training), source in sources.items() if training}
        shares = trainer.stock.model_prob if trainer.multi_task else [1.0]
        self.fingerprint = order.fingerprint(self._sources, shares)
        self._order = Order(self._sources, seed, "training", shares)
        self._spares, self._samples = (Order(self._sources, seed, purpose) for purpose in ("spare", "sample"))
        validation = {task: source for (task, training), source in sources.items() if not training}
        self._validation = Order(validation, seed, "validation")
        self._validating: dict[tuple[str, int], tuple[list[Pick], Callable[[], Arrays]]] = {}

    @contextmanager
    def reading(self) -> Iterator[None]:
        with without_races(), closing(self._reader):
            yield

    def windows(self, numbers: Iterable[range]) -> Iterator[Window]:
        started = map(self._start, numbers)
        ahead = deque(itertools.islice(started, self._reader.workers + 1))
        while ahead:
            first, hand, wait = ahead.popleft()
            window = self._prepare(first, hand, wait())
            ahead.extend(itertools.islice(started, 1))
            yield window

    def typical_atoms(self) -> float | None:
        picks = [self._samples.of_task(task, turn) for task in self._sources for turn in range(8)]
        return sum(frame.atoms for pick in picks for frame in pick.frames) / len(picks)

    def _start(self, window: range) -> tuple[int, _Hand, Callable[[], Arrays]]:
        hand = self._deal([self._order.pick(number) for number in window])
        return window.start, hand, self._reader.start(hand.picks)

    def _deal(self, picks: list[Pick]) -> _Hand:
        trainer, settings = self._trainer, self._settings
        if self._joins:  # every rank needs all the labels
            hands = [
                [Part(i, rank, trainer.ranks) for i in range(len(picks))] for rank in range(trainer.ranks)
            ]
        elif trainer.ranks == 1 or trainer.zero_stage >= 2:  # which needs as many passes on every rank
            hands = planner.in_turn(len(picks), trainer.ranks)
        else:
            sizes = [planner.Size(len(pick.frames), max(f.atoms for f in pick.frames)) for pick in picks]
            hands = planner.deal(
                sizes, trainer.ranks, not trainer.data.ragged, settings.noise_scale, settings.pack
            )
        own, shared = hands[trainer.rank], any(part.of > 1 for hand in hands for part in hand)
        return _Hand(own, [picks[part.batch] for part in own], picks[-1].task, shared)

    def _prepare(self, first: int, hand: _Hand, read: Arrays) -> Window:
        trainer, settings, batches = self._trainer, self._settings, []
        merges = settings.pack and not (self._joins or getattr(trainer.stock, "has_min_pair_filter", False))
        groups: dict[Hashable, list[int]] = {}
        for i, (part, pick) in enumerate(zip(hand.parts, hand.picks, strict=True)):
            alone = not merges or part.of > 1 or (settings.noise_scale and not i)
            key = i if alone else (pick.task, merging.likeness(read[i]))
            groups.setdefault(key, []).append(i)
        for group in groups.values():
            part, picks = hand.parts[group[0]], [hand.picks[i] for i in group]
            if len(group) == 1:
                batch = self._usable(first + part.batch, picks[0], read[group[0]])
                batches.append(batch._replace(number=part.batch, place=part.place, sharers=part.of))
                continue
            frames = tuple(frame for pick in picks for frame in pick.frames)
            batch = self._usable(
                0, picks[0]._replace(frames=frames), merging.merged([read[i] for i in group])
            )
            batches.append(batch._replace(source=frames, seeds=tuple(pick.seed for pick in picks)))
        return Window.of(batches, hand.task, hand.shared)

    def _usable(self, number: int, pick: Pick, arrays: dict[str, object]) -> Batch:
        """A batch that loses all its frames is replaced, and no other batch moves."""
        if batch := self._trainer.data.prepare(pick, arrays):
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
        return self._trainer.data.prepare(pick, self._reader.read([pick])[0])

    def sample(self, task: str, turn: int) -> Batch | None:
        return self.now(self.pick(task, turn))

    def pick(self, task: str, turn: int) -> Pick:
        """The frames of `sample`."""
        return self._samples.of_task(task, turn)

    def window_of(self, picks: list[Pick]) -> Window:
        """As `windows` would give it, if a window had these batches."""
        hand = self._deal(picks)
        return self._prepare(0, hand, self._reader.read(hand.picks))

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
        return filter(None, map(self._trainer.data.prepare, picks, wait()))


Feed = StockFeed | GlobalFeed


def feed_for(trainer: Trainer, settings: Settings) -> Feed:
    if settings.data_order == "global":
        if sources := trainer.data.sources():
            return GlobalFeed(trainer, settings, sources)
        log.warning("accum: the trainer has data loaders that accum does not know, so their order is kept.")
    return StockFeed(trainer, settings)
