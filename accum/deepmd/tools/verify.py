"""`accum verify`: the passes that `train` would run, against plain ones, on the user's own model and data."""

from __future__ import annotations

import dataclasses
import gc
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import ConfigError
from ...backends import device_of
from ...errors import says_out_of_memory
from ...passes import measuring
from ..data import merging
from ..data.batch import LoadedBatch
from ..data.sampler import BatchSpec
from ..input.settings import Settings
from ..passes import weighing
from ..passes.driver import Driver, Gate
from ..passes.questions import WholeQuestion
from ..run import reporting
from ..run.feeds import GlobalFeed, feed_for
from ..run.schedule import Schedule
from ..trainers import Trainer

_TOLERANCE = {"float64": 1e-10, "float32": 1e-4, "tf32": 1e-2}
_HALF_TOLERANCE = 5e-2
_DEFAULT_BATCHES = 4
_MOST_PASSED_OVER = 1000


class Outcome(NamedTuple):
    seconds: float
    megabytes: float
    gradient: NDArray[np.float64]

    def __str__(self) -> str:
        return f"peak memory {self.megabytes:.0f} MB, time {self.seconds:.3f} s"


class Reference(NamedTuple):
    """What the recipe asks for, in DeePMD-kit's own terms."""

    losses: list[tuple[LoadedBatch, float]]
    """Each batch, and its share of the window."""
    words: str


class Verifier:
    """Every rank builds it, and rank 0 prints."""

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._trainer, self._framework, self._device = trainer, trainer.framework, device_of(trainer.inner)
        self._settings = dataclasses.replace(
            settings, max_grad_norm=None, nonfinite="raise", noise_scale=False, data_order="global"
        )
        self._params = list(trainer.inner.parameters())
        self._gradient: NDArray[np.float64] = np.zeros(0)
        self._rate = float(trainer.stock.lr_schedule.start_lr)
        trainer.compute.set_rate(0.0)  # all passes see the same weights
        trainer.wrapper.train()

    def _use(self, settings: Settings) -> None:
        self._driver = Driver(self._trainer, settings, Gate(self._trainer), lambda _: self._keep_gradient())
        if not isinstance(feed := feed_for(self._trainer, settings), GlobalFeed):
            raise ConfigError("verify cannot choose frames from these data loaders. Use DeePMD-kit's own.")
        self._feed = feed

    def _say(self, text: str) -> None:
        if self._trainer.rank == 0:
            print(text)

    def _keep_gradient(self) -> None:
        numpy = self._framework.numpy
        parts = [np.zeros(tuple(p.shape)) if p.grad is None else numpy(p.grad) for p in self._params]
        self._gradient = np.concatenate([part.ravel() for part in parts], dtype=np.float64)

    def _measure(self, work: Callable[[], object]) -> Outcome:
        gc.collect()
        self._device.wait()
        with measuring.peak(self._device) as added:
            start = time.perf_counter()
            work()
            self._device.wait()
            return Outcome(time.perf_counter() - start, added() / 1e6, self._gradient)

    def _choose(self, task: str, count: int) -> list[BatchSpec]:
        """Batches that have something to learn from. If they count as one, such as one batch can hold."""
        chosen: list[tuple[BatchSpec, LoadedBatch]] = []
        teaches: dict[frozenset[str], bool] = {}
        for turn in range(count + _MOST_PASSED_OVER):
            if (batch := self._feed.now(spec := self._feed.spec(task, turn))) is None:
                continue
            if batch.found not in teaches:
                teaches[batch.found] = self._teaches(batch)
            as_one = chosen and task in self._driver.weigher.as_one
            if teaches[batch.found] and (not as_one or self._joins(chosen[0][1], batch)):
                chosen.append((spec, batch))
            if len(chosen) == count:
                return [spec for spec, _ in chosen]
        raise ConfigError(
            f"Only {len(chosen)} of {turn + 1} batches have the labels that the loss trains on, and "
            "frames that min_pair_dist leaves. Check the data and the loss's prefactors."
        )

    def _teaches(self, batch: LoadedBatch) -> bool:
        rate = 0.37 * self._rate  # at which no prefactor is 0 by chance
        with self._driver.acc.paused():
            loss = self._driver.loss_of(batch, rate)[0].item()
        if not math.isfinite(loss):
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
        kinds = {
            (merging.likeness({"atype": row}), batch.inputs.get("box") is None)
            for batch in batches
            for row in np.split(
                self._framework.numpy(batch.inputs["atype"]).ravel(), np.cumsum(batch.atoms)[:-1]
            )
        }
        each = [weighed.weight / weighed.batch.frames for weighed in map(self._driver.weigher.alone, batches)]
        same = all(weighing.can_join(batches[0], batch) for batch in batches)
        return same and len(kinds) == 1 and math.isclose(min(each), max(each))

    def _reference(self, specs: list[BatchSpec]) -> Reference:
        batches, weigher = [batch for spec in specs if (batch := self._feed.now(spec))], self._driver.weigher
        task, frames = batches[0].task, sum(batch.frames for batch in batches)
        if (
            len(batches) == 1
            or task in weigher.as_one
            or (task in weigher.merges and self._are_alike(batches))
        ):
            whole = batches[0] if len(batches) == 1 else weigher.join(batches)
            return Reference(
                [(whole, 1.0)], f"DeePMD-kit's own gradient of one batch of all {frames} frames."
            )
        weights = [weigher.alone(batch).weight for batch in batches]
        words = (
            f"the mean of DeePMD-kit's own gradients of the {len(batches)} batches, each by itself"
            + ", weighted by their sizes within each system" * (len(set(weights)) > 1)
            + '.\n  That is not the gradient of one batch of them all. For that, set "weight": "frames".'
        )
        return Reference(
            [(batch, w / sum(weights)) for batch, w in zip(batches, weights, strict=True)], words
        )

    def _plain(self, reference: Reference) -> None:
        """DeePMD-kit's own forward passes, with its own search for neighbours."""
        with self._driver.acc.paused():
            for batch, share in reference.losses:
                if (tied := self._driver.router.is_tied(batch)) or batch.members:
                    ask = self._driver.router.ask if tied else partial(WholeQuestion, self._trainer)
                    question = ask(batch, self._rate)
                    loss = question.loss(question.outputs([(question, slice(0, batch.frames))])[0])[0]
                else:
                    loss = self._trainer.compute.forward(batch.copy(), self._rate)[0]
                (loss * share).backward()
            self._keep_gradient()

    def _largest_that_fits(self, specs: list[BatchSpec]) -> tuple[list[BatchSpec], Reference, Outcome]:
        """The driver's limit is "auto" here, so that the plain passes are not what kills the process."""
        while True:
            outcome, reference = None, self._reference(specs)
            batches = [batch for batch, _ in reference.losses]
            self._driver.size_up(batches, self._rate)
            try:
                if all(self._framework.gather(all(map(self._driver.router.fits_whole, batches)))):
                    outcome = self._measure(partial(self._plain, reference))
            except Exception as error:
                if not says_out_of_memory(error):
                    raise
            if all(self._framework.gather(bool(outcome))) and outcome:
                return specs, reference, outcome
            frames = [len(spec.frames) for spec in specs]
            if sum(frames) == 1:
                raise ConfigError(
                    f"{batches[0].describe(0)} does not fit in memory without accum, so there is nothing to "
                    "compare with. Verify on smaller frames: they are cut too."
                )
            self._say(f"{sum(frames)} frames do not fit in memory without accum, so this compares on fewer.")
            halves = [spec._replace(frames=spec.frames[: (len(spec.frames) + 1) // 2]) for spec in specs]
            specs = halves if max(frames) > 1 else specs[: (len(specs) + 1) // 2]

    def _run(self, specs: list[BatchSpec], settings: Settings) -> tuple[Outcome, int]:
        """The quicker of two runs after one that pays for start-up, and its micro-steps."""
        self._use(settings)
        work = partial(self._driver.run, self._feed.batches_of(specs), self._rate)
        with self._trainer.compute.updating():
            passes = work().micro_steps
            return min((self._measure(work) for _ in range(2)), key=lambda each: each.seconds), passes

    def _ways(self, task: str, settings: Settings, largest: int) -> dict[str, Settings]:
        """The input's own, and those that other settings or less memory would bring."""
        ways = {"as in the input": settings}
        if self._trainer.zero_stage < 2:
            other = "without pack" if settings.pack else "with pack"
            ways[other] = dataclasses.replace(settings, pack=not settings.pack)
            if self._driver.router.cuts_frames(task) and largest > 1:
                ways["with frames cut"] = dataclasses.replace(settings, max_atoms=(largest + 1) // 2)
        return ways

    def check(self, task: str) -> bool:
        trainer, settings = self._trainer, self._settings
        schedule = Schedule(settings, 1, 0, trainer.ranks)
        count = max(schedule.global_batches(index) for index in (0, *settings.ramp))
        if count == trainer.ranks == 1 and not isinstance(settings.max_atoms, int):
            count, settings = _DEFAULT_BATCHES, dataclasses.replace(settings, acc_freq=_DEFAULT_BATCHES)
            self._say(f"The input accumulates nothing, so this checks acc_freq {count}.")
        self._use(dataclasses.replace(settings, max_atoms="auto"))
        with self._framework.precisions() as precisions:
            specs, reference, plain = self._largest_that_fits(self._choose(task, count))
        sizes, runs = sorted({frame.atoms for spec in specs for frame in spec.frames}), {}
        ways = self._ways(task, settings, sizes[-1])
        with reporting.progress(len(ways), 0, "check", trainer.rank == 0) as advance:
            for way, own in ways.items():
                runs[way] = self._run(specs, own)
                advance()
        precisions |= {str(p.dtype).split(".")[-1] for p in self._params}
        if "float32" not in precisions:
            precisions.discard("tf32")
        tolerance = max(_TOLERANCE.get(name, _HALF_TOLERANCE) for name in precisions)
        frames = sum(batch.frames for batch, _ in reference.losses)
        atoms = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
        self._say(f"{f'Task {task}: ' * trainer.multi_task}{frames} frames of {atoms} atoms")
        self._say(f"  Compared with {reference.words}")
        if any(self._driver.router.is_tied(batch) for batch, _ in reference.losses):
            self._say("  Some neighbours are tied or on the cutoff, so both sides take accum's choice.")
        self._say(f"  {'DeePMD-kit:':<33}{plain}")
        errors = []
        for way, (outcome, passes) in runs.items():
            errors.append(np.linalg.norm(outcome.gradient - plain.gradient) / np.linalg.norm(plain.gradient))
            label = f"{way}, {passes} micro-step{'s' * (passes > 1)}:"
            self._say(f"  {label:<33}{outcome}, error {errors[-1]:.1e}")
        verdict = "OK" if np.max(errors) <= tolerance else "MISMATCH"
        self._say(
            f"  relative error of the gradient: {np.max(errors):.1e} (limit {tolerance:.0e}): {verdict}"
        )
        return verdict == "OK"
