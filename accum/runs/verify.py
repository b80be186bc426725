"""`verify`, for any trainer: the gradient of one window through accum's passes, against the trainer's own."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import Accumulator, ConfigError
from ..backends import device_of
from ..errors import says_out_of_memory
from ..passes import measuring
from ..passes.potential import B, Potential
from ..passes.runner import Runner
from ..plan.passes import Part
from .ranks import Ranks
from .stopping import Stopper
from .updates import Updater, WeightedBatch

_TOLERANCE = {"float64": 1e-10, "float32": 1e-4, "tf32": 1e-2}
_HALF_TOLERANCE = 5e-2


class Way(NamedTuple):
    """One way to run the window."""

    max_atoms: int | str | None
    pack: bool = False
    max_frames: float = math.inf
    regions: bool = False
    """Whether all ranks share every frame."""


class Comparison(NamedTuple):
    """The frames on which to compare."""

    reference: Sequence[tuple[Any, float]]
    """For `Potential.stock_gradient`."""
    words: str
    """What that gradient is. They follow "Compared with"."""
    batches: Callable[[Way], tuple[Sequence[WeightedBatch], bool]]
    """What this rank would give to `Updater.run`."""
    per_rank: bool = False
    """Whether `reference` holds this rank's frames alone."""


class _Outcome(NamedTuple):
    seconds: float
    megabytes: float
    gradient: NDArray[np.float64]

    def __str__(self) -> str:
        return f"peak memory {self.megabytes:.0f} MB, time {self.seconds:.3f} s"


class Verifier(Generic[B]):
    """Every rank builds it, and rank 0 prints. `trainer` is the trainer's name.

    A trainer whose model is not a plain PyTorch module gives its `wrapped` model and its optimizer, with a
    rate of 0. `updating()` is the context in which its updates run.
    """

    def __init__(
        self,
        trainer: str,
        potential: Potential[B],
        ranks: Ranks,
        wrapped: tuple[Any, Any] | None = None,
        updating: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._trainer, self._potential, self._ranks = trainer, potential, ranks
        self._wrapped, self._updating, self._device = wrapped, updating, device_of(potential.model)
        self._params = list(potential.model.parameters())
        self._gradient: NDArray[np.float64] = np.zeros(0)

    def say(self, text: str) -> None:
        if self._ranks.rank == 0:
            print(text)

    def check(
        self,
        windows: Iterable[Comparison],
        way: Way,
        varies: bool = True,
        packs: bool = False,
        title: str = "",
    ) -> bool:
        """Whether the gradients agree, on the first of these ever smaller windows that the trainer can run.

        It checks `way`. If it `varies`, it also checks the ways that less memory would bring, and if the
        trainer `packs`, the other setting of that.
        """
        with self._potential.framework.precisions() as precisions:
            window, stock = self._largest_that_fits(windows)
        if not 0 < (norm := float(np.linalg.norm(stock.gradient))) < math.inf:
            raise ConfigError(
                f"{self._trainer}'s own gradient has the norm {norm}. Check the data and the loss."
            )
        atoms = self._atoms(window)
        sizes = f"{min(atoms)} to {max(atoms)}" if min(atoms) < max(atoms) else atoms[0]
        self.say(f"{title}{len(atoms)} frames of {sizes} atoms")
        self.say(f"  Compared with {window.words}")
        self.say(f"  {f'{self._trainer}:':<33}{stock}")
        ways, errors = {"as in the input": way}, []
        if varies:
            ways |= self._other_ways(window, way, max(atoms), packs)
        for name, each in ways.items():
            outcome, passes = self._run(window, each)
            error = float(np.linalg.norm(outcome.gradient - stock.gradient)) / norm
            errors.append(max(self._ranks.gather(error if math.isfinite(error) else math.inf)))
            label = f"{name}, {passes} micro-step{'s' * (passes > 1)}:"
            self.say(f"  {label:<33}{outcome}, error {errors[-1]:.1e}")
        tolerance = self._tolerance(precisions)
        verdict = "OK" if max(errors) <= tolerance else "MISMATCH"
        self.say(f"  relative error of the gradient: {max(errors):.1e} (limit {tolerance:.0e}): {verdict}")
        return verdict == "OK"

    def _atoms(self, window: Comparison) -> list[int]:
        """Of each frame, on all ranks."""
        own = [int(count) for batch, _ in window.reference for count in self._potential.counts(batch).atoms]
        return [count for theirs in self._ranks.gather(own) for count in theirs] if window.per_rank else own

    def _other_ways(self, window: Comparison, way: Way, largest: int, packs: bool) -> dict[str, Way]:
        potential, batch = self._potential, window.reference[0][0]
        ways = {"without pack" if way.pack else "with pack": way._replace(pack=not way.pack)} if packs else {}
        if self._ranks.size > 1 and not window.per_rank and potential.graph(batch):
            ways["with frames shared"] = way._replace(regions=True)
        if largest > 1 and (potential.is_local(batch) or potential.layers(batch)):
            return {**ways, "with frames cut": way._replace(max_atoms=(largest + 1) // 2)}
        return {**ways, "with batches cut": way._replace(max_atoms=largest)}

    def _tolerance(self, precisions: set[str]) -> float:
        precisions = precisions | {str(param.dtype).split(".")[-1] for param in self._params}
        if "float32" not in precisions:
            precisions.discard("tf32")
        return max(_TOLERANCE.get(name, _HALF_TOLERANCE) for name in precisions)

    def _keep_gradient(self, *_: object) -> None:
        numpy = self._potential.framework.numpy
        parts = [np.zeros(tuple(p.shape)) if p.grad is None else numpy(p.grad) for p in self._params]
        self._gradient = np.concatenate([part.ravel() for part in parts], dtype=np.float64)

    def _measure(self, work: Callable[[], object]) -> _Outcome:
        gc.collect()
        self._device.wait()
        with measuring.peak(self._device) as added:
            start = time.perf_counter()
            work()
            self._device.wait()
            return _Outcome(time.perf_counter() - start, added() / 1e6, self._gradient)

    def _updater(self, way: Way) -> tuple[Updater[B], Accumulator]:
        runner = Runner(self._potential, way.max_atoms, training=True, max_frames=way.max_frames)
        updater = Updater(runner, Stopper(self._ranks), pack=way.pack, nonfinite="raise")
        if self._wrapped:
            return updater, updater.accumulator(*self._wrapped, on_update=self._keep_gradient)
        torch = self._potential.framework.lib
        still, group = torch.optim.SGD(self._params, lr=0.0), torch.distributed.group.WORLD
        settings = {"group": group if self._ranks.size > 1 else None, "on_update": self._keep_gradient}
        return updater, updater.accumulator(self._potential.model, still, **settings)

    def _largest_that_fits(self, windows: Iterable[Comparison]) -> tuple[Comparison, _Outcome]:
        """What is not expected to fit is not tried, so that the trainer's pass does not kill the process."""
        (updater, acc), frames = self._updater(Way("auto")), 0
        try:
            for window in windows:
                if frames:
                    self.say(
                        f"{frames} frames do not fit in memory without accum, so this compares on fewer."
                    )
                if outcome := self._stock(window, updater.runner, acc):
                    return window, outcome
                frames = len(self._atoms(window))
        finally:
            acc.close()
        raise ConfigError(
            f"{self._potential.describe(window.reference[0][0], 0)} does not fit in memory without accum, so "
            "there is nothing to compare with. Verify on smaller frames: they are cut too."
        )

    def _stock(self, window: Comparison, runner: Runner[B], acc: Accumulator) -> _Outcome | None:
        def work() -> None:
            with acc.paused():
                self._potential.stock_gradient(window.reference)
                self._keep_gradient()

        batches, outcome = [batch for batch, _ in window.reference], None
        runner.measure(batches, acc.paused)
        try:
            if all(
                self._ranks.gather(all(runner.fits(self._potential.stock_form(each)) for each in batches))
            ):
                outcome = self._measure(work)
        except Exception as error:
            if not says_out_of_memory(error):
                raise
        return outcome if all(self._ranks.gather(bool(outcome))) else None

    def _in_regions(self, window: Comparison) -> tuple[Sequence[WeightedBatch], bool]:
        ranks, count = self._ranks, len(window.reference)
        return [
            WeightedBatch(batch, 1.0, factor * count, Part(at, ranks.rank, ranks.size, regions=True))
            for at, (batch, factor) in enumerate(window.reference)
        ], False

    def _run(self, window: Comparison, way: Way) -> tuple[_Outcome, int]:
        """The quicker of two runs after one that pays for start-up, and its micro-steps."""
        updater, acc = self._updater(way)
        work = partial(updater.run, acc, *(self._in_regions(window) if way.regions else window.batches(way)))
        with self._updating():
            passes = work().micro_steps
            outcome = min((self._measure(work) for _ in range(2)), key=lambda each: each.seconds)
        acc.close()
        return outcome, passes
