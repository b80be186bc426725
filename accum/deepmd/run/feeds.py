"""Where a run's batches come from: accum's sampler, or DeePMD-kit's own loaders."""

from __future__ import annotations

import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from ... import AccumError
from ...backends import device_of
from ...plan import passes, regions
from ...plan.passes import Part
from ..data import merging, sampler
from ..data.batch import Frame, LoadedBatch, RankBatches
from ..data.reader import RawBatch, Reader, without_races
from ..data.sampler import BatchSpec, Sampler, Source
from ..input.settings import Settings
from ..internals import log
from ..passes.potential import DeepmdPotential
from ..passes.weighing import Weigher
from ..trainers import Trainer

T = TypeVar("T")
_SPARES = 8  # set aside for each batch, in case min_pair_dist empties it


def in_turn(window: Sequence[T], rank: int, ranks: int) -> Sequence[T]:
    """Return a rank's batches when they go to the ranks in turn, as they must if their sizes are unknown."""
    return window[rank::ranks]


def _mean_frames(source: Source, frames: Sequence[Frame]) -> float | None:
    """Return the mean number of frames in the batches of the system that these frames are from."""
    return source.mean_frames(frames[0], max(frame.atoms for frame in frames))


class StockFeed:
    """Gives the batches of DeePMD-kit's own loaders, for `data_order: "stock"`."""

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

    def windows(self, numbers: Iterable[range]) -> Iterator[RankBatches]:
        """Yield this rank's batches of each window, given the numbers that each window has over all ranks."""
        trainer = self._trainer
        for window in numbers:
            own = in_turn(window, trainer.rank, trainer.ranks)
            batches = [trainer.data.next_batch(trainer.data.draw_task()) for _ in own]
            yield RankBatches([self._with_relative_size(batch) for batch in batches], batches[-1].task)

    def _with_relative_size(self, batch: LoadedBatch) -> LoadedBatch:
        """Compare the batch with its system's. One from a script's own loader keeps a relative size of 1."""
        source, frame = self._sources.get((batch.task, True)), next(iter(batch.source), None)
        mean = source.mean_frames(frame, max(batch.atoms), self._trainer.ranks) if source else None
        return batch._replace(relative_size=batch.frames / mean) if mean else batch

    def sample(self, task: str, turn: int) -> LoadedBatch | None:
        """Return a training batch that is not for an update, or None if `min_pair_dist` has emptied it."""
        return self._trainer.data.fetch(task, training=True)

    def validation(self, task: str, turn: int) -> Iterator[LoadedBatch]:
        """Return the validation batches for the display of that number."""
        count = self._trainer.data.validation_batches(task)
        return filter(None, (self._trainer.data.fetch(task, training=False) for _ in range(count)))


class _Assignment(NamedTuple):
    """This rank's batches of one window, before they are read."""

    parts: list[Part]
    specs: list[BatchSpec]
    task: str
    shared: bool


class GlobalFeed:
    """Gives the batches of accum's sampler, for `data_order: "global"`. It has the methods of `StockFeed`.

    `pass_atoms()` is the size of a pass, up to which like batches are merged.
    """

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        sources: dict[tuple[str, bool], Source],
        potential: DeepmdPotential,
        pass_atoms: Callable[[], float],
    ) -> None:
        self._trainer, self._settings, self._weigher = trainer, settings, Weigher(trainer, settings)
        self._packs, self._pass_atoms = settings.passes_under(trainer.zero_stage)[1], pass_atoms
        lowers, seed = potential.lowers, trainer.origin.seed
        self._reader = Reader(sources, potential.reaches, device_of(trainer.wrapper).on_host)
        self._in_atoms = {task for task, lower in lowers.items() if lower.is_local}
        self._as_graphs = set(lowers)
        # The noise scale needs a whole batch's gradient on each rank, and a region's is not one.
        self._in_regions = set() if settings.noise_scale else potential.in_regions
        self._sources = {task: source for (task, training), source in sources.items() if training}
        shares = trainer.stock.model_prob if trainer.multi_task else [1.0]
        self.fingerprint = sampler.fingerprint(self._sources, shares)
        self._sampler = Sampler(self._sources, seed, "training", shares)
        self._spares, self._samples = (
            Sampler(self._sources, seed, purpose) for purpose in ("spare", "sample")
        )
        validation = {task: source for (task, training), source in sources.items() if not training}
        self._validation = Sampler(validation, seed, "validation")
        self._validating: dict[tuple[str, int], tuple[list[BatchSpec], Callable[[], list[RawBatch]]]] = {}

    @contextmanager
    def reading(self) -> Iterator[None]:
        self._trainer.data.stop_loaders()
        with without_races(), closing(self._reader):
            yield

    def windows(self, numbers: Iterable[range]) -> Iterator[RankBatches]:
        started = map(self._start, numbers)
        ahead = deque(itertools.islice(started, self._reader.workers + 1))
        while ahead:
            first, assigned, wait = ahead.popleft()
            local = self._prepare(first, assigned, wait())
            ahead.extend(itertools.islice(started, 1))
            yield local

    def _start(self, window: range) -> tuple[int, _Assignment, Callable[[], list[RawBatch]]]:
        assigned = self._assign([self._sampler.spec(number) for number in window])
        return window.start, assigned, self._reader.start(assigned.specs)

    def _items(self, spec: BatchSpec) -> passes.Sizes:
        """Return the sizes of what ranks may divide: the frames, or their atoms if frames are fewer than
        ranks.
        """
        atoms = [frame.atoms for frame in spec.frames]
        return (
            np.ones(sum(atoms)) if spec.task in self._in_atoms and len(atoms) < self._trainer.ranks else atoms
        )

    def _assign(self, specs: list[BatchSpec]) -> _Assignment:
        """Divide a window's batches among the ranks, and return this rank's."""
        trainer, settings, ranks = self._trainer, self._settings, self._trainer.ranks
        # For a loss that must see the whole window, every rank needs all the labels.
        to_all = [i for i, spec in enumerate(specs) if spec.task in self._weigher.joined]
        atoms = [[frame.atoms for frame in spec.frames] for spec in specs]
        total = sum(map(sum, atoms))
        large = {
            i
            for i, spec in enumerate(specs)
            if spec.task in self._in_regions and regions.is_worth_sharing(max(atoms[i]), total, ranks)
        }
        # Such a loss's batches become one, so they run in regions together or not at all.
        tasks = {specs[i].task for i in large}
        in_regions = sorted(large | {i for i in to_all if specs[i].task in tasks})
        to_all = [i for i in to_all if specs[i].task not in tasks]
        rest = sorted({*range(len(specs))} - {*to_all, *in_regions})
        if ranks == 1 or trainer.zero_stage >= 2:  # which needs as many passes on every rank
            by_rank = passes.in_turn(len(rest), ranks)
        else:
            splits = not to_all and (not trainer.data.ragged or self._as_graphs == set(trainer.tasks))
            items = [self._items(specs[i]) for i in rest]
            by_rank = passes.assign(items, ranks, splits, settings.noise_scale, self._packs)
        own = [part._replace(batch=rest[part.batch]) for part in by_rank[trainer.rank]]
        own += [Part(i, trainer.rank, ranks) for i in to_all]
        own += [Part(i, trainer.rank, ranks, regions=True) for i in in_regions]
        shared = any(part.of > 1 for parts in by_rank for part in parts)
        return _Assignment(own, [specs[part.batch] for part in own], specs[-1].task, shared)

    def _likeness(self, at: int, assigned: _Assignment, read: RawBatch) -> Hashable:
        """Return a key that is equal for the batches of a packed window that can be merged.

        DeePMD-kit then prepares them, and computes their loss, at once.
        """
        settings, spec = self._settings, assigned.specs[at]
        if (
            not (self._packs and spec.task in self._weigher.merges & self._as_graphs and all(read.graphs))
            or settings.nonfinite == "drop"
            or getattr(self._trainer.stock, "has_min_pair_filter", False)
            or (settings.noise_scale and not at)
            or assigned.parts[at].of > 1
            or "n_node" in read.arrays
            or os.environ.get("SAMPLER_RECORD")  # which lists each batch by itself
        ):
            return at
        return spec.task, _mean_frames(self._sources[spec.task], spec.frames), merging.likeness(read.arrays)

    def _prepare(self, first: int, assigned: _Assignment, read: list[RawBatch]) -> RankBatches:
        groups: dict[Hashable, list[int]] = {}
        for at, each in enumerate(read):
            groups.setdefault(self._likeness(at, assigned, each), []).append(at)
        atoms, batches = [sum(frame.atoms for frame in spec.frames) for spec in assigned.specs], []
        most = self._pass_atoms()
        for group in (
            like[at] for like in groups.values() for at in passes.cut([atoms[i] for i in like], most)
        ):
            part, specs = assigned.parts[group[0]], [assigned.specs[at] for at in group]
            if len(group) == 1:
                batches.append(self._usable(first + part.batch, specs[0], read[group[0]])._replace(part=part))
                continue
            spec = specs[0]._replace(frames=tuple(frame for spec in specs for frame in spec.frames))
            graphs = tuple(graph for at in group for graph in read[at].graphs)
            batch = self._made(
                spec, RawBatch(merging.merged([read[at].arrays for at in group]), graphs), len(group)
            )
            assert batch is not None
            batches.append(batch._replace(source=spec.frames, merged=len(group)))
        return RankBatches(batches, assigned.task, assigned.shared)

    def _made(self, spec: BatchSpec, read: RawBatch, merged: int = 1) -> LoadedBatch | None:
        """Prepare a batch that has been read. Return None if `min_pair_dist` leaves none of its frames."""
        if not (batch := self._trainer.data.prepare(spec, read.arrays)):
            return None
        if batch.frames == len(spec.frames):  # else min_pair_dist has left some out
            batch = batch._replace(source=spec.frames, graphs=read.graphs)
        mean = _mean_frames(self._sources[spec.task], spec.frames) if spec.training else None
        return batch._replace(relative_size=batch.frames / merged / mean) if mean else batch

    def _usable(self, number: int, spec: BatchSpec, read: RawBatch) -> LoadedBatch:
        """Prepare a batch, or a spare one if it loses all its frames. No other batch moves."""
        if batch := self._made(spec, read):
            return batch
        attempts = max(100, 2 * self._sources[spec.task].epoch)
        for turn in range(number * _SPARES, number * _SPARES + attempts):
            if batch := self.now(self._spares.of_task(spec.task, turn)):
                return batch
        raise AccumError(
            f"min_pair_dist left no frame in {attempts} batches in a row, the first of them from "
            f"{spec.frames[0].path}. Lower it, or check the data."
        )

    def now(self, spec: BatchSpec) -> LoadedBatch | None:
        """Read and prepare a batch at once, in this process."""
        return self._made(spec, self._reader.read([spec])[0])

    def sample(self, task: str, turn: int) -> LoadedBatch | None:
        return self.now(self.spec(task, turn))

    def spec(self, task: str, turn: int) -> BatchSpec:
        """Return the frames that `sample` reads."""
        return self._samples.of_task(task, turn)

    def batches_of(self, specs: list[BatchSpec]) -> RankBatches:
        """Return what `windows` would yield for a window of these batches."""
        assigned = self._assign(specs)
        return self._prepare(0, assigned, self._reader.read(assigned.specs))

    def validation(self, task: str, turn: int) -> Iterator[LoadedBatch]:
        if not (count := self._trainer.data.validation_batches(task)):
            return iter(())
        pending = self._validating
        for wanted in (turn, turn + 1):  # the next display's are read meanwhile
            if (task, wanted) not in pending:
                specs = [self._validation.of_task(task, wanted * count + i) for i in range(count)]
                pending[task, wanted] = specs, self._reader.start(specs)
        specs, wait = pending[task, turn]
        self._validating = {key: read for key, read in pending.items() if key[0] != task or key[1] > turn}
        return filter(None, map(self._made, specs, wait()))


Feed = StockFeed | GlobalFeed


def feed_for(
    trainer: Trainer,
    settings: Settings,
    potential: DeepmdPotential,
    pass_atoms: Callable[[], float] = lambda: math.inf,
) -> Feed:
    if settings.data_order == "global":
        if sources := trainer.data.sources():
            return GlobalFeed(trainer, settings, sources, potential, pass_atoms)
        log.warning("accum: the trainer has data loaders that accum does not know, so their order is kept.")
    return StockFeed(trainer, settings)
