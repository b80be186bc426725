"""`accum verify`: chooses a window of the user's own data, and says what DeePMD-kit's gradient of it is."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from .. import ConfigError
from ..passes.runner import Runner
from ..runs.stopping import Stopper
from ..runs.updates import Updater, WeightedBatch
from ..runs.verify import Comparison, Verifier, Way
from .data import merging
from .data.batch import LoadedBatch
from .data.sampler import BatchSpec
from .input.settings import Settings
from .passes import weighing
from .passes.batches import ModelBatch
from .passes.potential import DeepmdPotential
from .passes.updates import weighted
from .run.feeds import GlobalFeed, feed_for
from .run.schedule import Schedule
from .trainers import Trainer

_DEFAULT_BATCHES = 4
_MOST_PASSED_OVER = 1000


class TaskCheck:
    """The check of one task. Every rank builds it, and rank 0 prints."""

    def __init__(self, trainer: Trainer, settings: Settings, task: str) -> None:
        settings.check_run(trainer.optimizer_type, trainer.zero_stage, trainer.ranks)
        self._trainer, self._task, self._potential = trainer, task, DeepmdPotential(trainer)
        self._verifier = Verifier(
            "DeePMD-kit",
            self._potential,
            trainer.team,
            (trainer.wrapper, trainer.optimizer),
            trainer.compute.updating,
        )
        schedule = Schedule(settings, 1, 0, trainer.ranks)
        self._count = max(schedule.global_batches(index) for index in (0, *settings.ramp))
        if self._count == trainer.ranks == 1 and not isinstance(settings.max_atoms, int):
            self._count, settings = _DEFAULT_BATCHES, dataclasses.replace(settings, acc_freq=_DEFAULT_BATCHES)
            self._verifier.say(f"The input accumulates nothing, so this checks acc_freq {self._count}.")
        self._settings = dataclasses.replace(
            settings, nonfinite="raise", noise_scale=False, data_order="global"
        )
        self._weigher = weighing.Weigher(trainer, self._settings)
        self._feed = self._feed_for(self._settings.pack)
        self._rate = float(trainer.stock.lr_schedule.start_lr)

    def _feed_for(self, pack: bool) -> GlobalFeed:
        feed = feed_for(self._trainer, dataclasses.replace(self._settings, pack=pack), self._potential)
        if not isinstance(feed, GlobalFeed):
            raise ConfigError("verify cannot choose frames from these data loaders. Use DeePMD-kit's own.")
        return feed

    def passes(self) -> bool:
        trainer = self._trainer
        trainer.compute.set_rate(0.0)  # all passes see the same weights
        trainer.wrapper.train()
        way, varies = Way(*self._settings.passes_under(trainer.zero_stage)), trainer.zero_stage < 2
        title = f"Task {self._task}: " * trainer.multi_task
        return self._verifier.check(self._windows(self._choose(way)), way, varies, packs=True, title=title)

    def _choose(self, way: Way) -> list[BatchSpec]:
        """Batches that have something to learn from. If they count as one, they are such as one can hold."""
        trainer, runner = self._trainer, Runner(self._potential, way.max_atoms, training=True)
        acc = Updater(runner, Stopper(trainer.team)).accumulator(trainer.wrapper, trainer.optimizer)
        chosen: list[tuple[BatchSpec, LoadedBatch]] = []
        teaches: dict[frozenset[str], bool] = {}
        for turn in range(self._count + _MOST_PASSED_OVER):
            if (batch := self._feed.now(spec := self._feed.spec(self._task, turn))) is None:
                continue
            if batch.found not in teaches:
                with acc.paused():
                    teaches[batch.found] = self._teaches(runner, batch)
            as_one = chosen and self._task in self._weigher.as_one
            if teaches[batch.found] and (not as_one or self._joins(chosen[0][1], batch)):
                chosen.append((spec, batch))
            if len(chosen) == self._count:
                acc.close()
                return [spec for spec, _ in chosen]
        raise ConfigError(
            f"Only {len(chosen)} of {turn + 1} batches have the labels that the loss trains on, and "
            "frames that min_pair_dist leaves. Check the data and the loss's prefactors."
        )

    def _teaches(self, runner: Runner[ModelBatch], batch: LoadedBatch) -> bool:
        rate = 0.37 * self._rate  # at which no prefactor is 0 by chance
        if not math.isfinite(loss := runner.loss(self._potential.prepare(batch, rate)).value.item()):
            raise ConfigError(
                f"DeePMD-kit's own loss is not finite on the frames {[f.number for f in batch.source]} of "
                f"{batch.source[0].path}, so there is nothing to compare. Check the data."
            )
        return loss != 0

    def _joins(self, first: LoadedBatch, other: LoadedBatch) -> bool:
        masked = self._trainer.compute.terms(first.task).masked
        periodic = {batch.inputs.get("box") is None for batch in (first, other)}
        sizes = len(periodic) == 1 if first.is_ragged else first.width == other.width or masked
        return sizes and weighing.can_join(first, other)

    def _are_alike(self, batches: list[LoadedBatch]) -> bool:
        """Whether every frame has the same atoms and labels, and counts the same."""
        numpy = self._trainer.framework.numpy
        kinds = {
            (merging.likeness({"atype": row}), batch.inputs.get("box") is None)
            for batch in batches
            for row in np.split(numpy(batch.inputs["atype"]).ravel(), np.cumsum(batch.atoms)[:-1])
        }
        each = [weighed.weight / weighed.batch.frames for weighed in map(self._weigher.alone, batches)]
        same = all(weighing.can_join(batches[0], batch) for batch in batches)
        return same and len(kinds) == 1 and math.isclose(min(each), max(each))

    def _reference(self, batches: list[LoadedBatch]) -> tuple[list[tuple[LoadedBatch, float]], str]:
        """What the input asks for, as batches with their factors, and in words."""
        weigher, task, frames = self._weigher, self._task, sum(batch.frames for batch in batches)
        if (
            len(batches) == 1
            or task in weigher.as_one
            or (task in weigher.merges and self._are_alike(batches))
        ):
            whole = batches[0] if len(batches) == 1 else weigher.join(batches)
            return [(whole, 1.0)], f"DeePMD-kit's own gradient of one batch of all {frames} frames."
        weights = [weigher.alone(batch).weight for batch in batches]
        words = (
            f"the mean of DeePMD-kit's own gradients of the {len(batches)} batches, each by itself"
            + ", weighted by their sizes within each system" * (len(set(weights)) > 1)
            + '.\n  That is not the gradient of one batch of them all. For that, set "weight": "frames".'
        )
        return [(batch, w / sum(weights)) for batch, w in zip(batches, weights, strict=True)], words

    def _window(self, specs: list[BatchSpec]) -> Comparison:
        def batches(way: Way) -> tuple[list[WeightedBatch], bool]:
            local = self._feed_for(way.pack).batches_of(specs)
            return weighted(self._potential, self._weigher.weigh(local.batches), self._rate), local.shared

        loaded, words = self._reference([batch for spec in specs if (batch := self._feed.now(spec))])
        reference = [(self._potential.prepare(batch, self._rate), factor) for batch, factor in loaded]
        if any(self._potential.is_tied(batch) for batch, _ in reference):
            words += "\n  Some neighbours are tied or on the cutoff, so both sides take accum's choice."
        return Comparison(reference, words, batches)

    def _windows(self, specs: list[BatchSpec]) -> Iterator[Comparison]:
        """Each has about half the frames of the one before."""
        while True:
            yield self._window(specs)
            frames = [len(spec.frames) for spec in specs]
            if sum(frames) == 1:
                return
            halves = [spec._replace(frames=spec.frames[: (len(spec.frames) + 1) // 2]) for spec in specs]
            specs = halves if max(frames) > 1 else specs[: (len(specs) + 1) // 2]
