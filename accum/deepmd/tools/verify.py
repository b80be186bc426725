"""`accum verify`: the passes that `train` would run, against plain ones, on the user's own model and data."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import ConfigError, Update
from ..data import merging
from ..data.batch import Batch, Window
from ..data.order import Pick
from ..input.settings import Settings
from ..run import reporting, weighing
from ..run.driver import Driver
from ..run.feeds import GlobalFeed, feed_for
from ..run.model import Question
from ..run.schedule import Schedule
from ..trainers import Trainer
from ..trainers.frameworks import Framework

_TOLERANCE = {"float64": 1e-10, "float32": 1e-4, "tf32": 1e-2}
_HALF_TOLERANCE = 5e-2
_DEFAULT_BATCHES = 4
_MOST_PASSED_OVER = 1000


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        memory = "not measured" if math.isnan(self.megabytes) else f"{self.megabytes:.0f} MB"
        return f"peak memory {memory}, time {self.seconds:.3f} s"


def _resident(field: str) -> float:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 if match else math.nan


def measure(framework: Framework, work: Callable[[], object]) -> Cost:
    """The time that `work` takes, and its peak of memory above what was in use before."""
    framework.free_memory()
    gpu = framework.gpu if framework.on_gpu() else None
    before = math.nan
    if gpu is not None:
        gpu.synchronize()
        gpu.reset_max_memory_allocated()
        before = gpu.memory_allocated()
    else:
        with contextlib.suppress(AttributeError, OSError):  # Linux with glibc only
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            before = _resident("VmRSS")
    start = time.perf_counter()
    work()
    if gpu is not None:
        gpu.synchronize()
    seconds = time.perf_counter() - start
    peak = before if math.isnan(before) else gpu.max_memory_allocated() if gpu else _resident("VmHWM")
    return Cost(seconds, (peak - before) / 1e6)


class Verifier:
    """Every rank builds it, and rank 0 prints."""

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._trainer, self._framework = trainer, trainer.framework
        self._settings = dataclasses.replace(
            settings, max_grad_norm=None, nonfinite="raise", noise_scale=False, data_order="global"
        )
        self._params = list(trainer.inner.parameters())
        self._gradient: NDArray[np.float64] = np.zeros(0)
        self._rate = float(trainer.stock.lr_schedule.start_lr)
        self._use(self._settings)
        trainer.data.pad_batches()
        trainer.compute.set_rate(0.0)  # all passes see the same weights
        trainer.wrapper.train()

    def _use(self, settings: Settings) -> None:
        self._driver = Driver(self._trainer, settings, lambda _: self._keep_gradient())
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

    def _choose(self, task: str, count: int) -> list[Pick]:
        """Batches that have something to learn from. With `weight: "frames"`, such as one batch can hold."""
        chosen: list[tuple[Pick, Batch]] = []
        teaches: dict[frozenset[str], bool] = {}
        for turn in range(count + _MOST_PASSED_OVER):
            if (batch := self._feed.now(pick := self._feed.pick(task, turn))) is None:
                continue
            if batch.found not in teaches:
                with self._driver.acc.paused():
                    loss = self._trainer.compute.forward(batch.cut(0, 1), 0.37 * self._rate)[0].item()
                if not math.isfinite(loss):
                    raise ConfigError(
                        f"DeePMD-kit's own loss is not finite on frame {pick.frames[0].number} of "
                        f"{pick.frames[0].path}, so there is nothing to compare. Check the data."
                    )
                teaches[batch.found] = loss != 0
            if teaches[batch.found] and (
                not chosen or self._settings.weight == "equal" or self._joins(chosen[0][1], batch)
            ):
                chosen.append((pick, batch))
            if len(chosen) == count:
                return [pick for pick, _ in chosen]
        raise ConfigError(
            f"Only {len(chosen)} of {turn + 1} batches have the labels that the loss trains on, and "
            "frames that min_pair_dist leaves. Check the data and the loss's prefactors."
        )

    def _joins(self, first: Batch, other: Batch) -> bool:
        if first.width == other.width or not weighing.can_join(first, other):
            return weighing.can_join(first, other)
        questions = [Question(self._trainer, batch, self._rate) for batch in (first, other)]
        return self._trainer.compute.terms(first.task).masked and self._driver.packer.pads(questions)

    def _reference(self, picks: list[Pick]) -> list[Batch]:
        """The batches whose mean loss the recipe asks for: one of all the frames, if that is the same."""
        trainer, batches = self._trainer, [batch for pick in picks if (batch := self._feed.now(pick))]
        if self._settings.weight == "frames":
            return [weighing.joined(trainer, batches)]
        alike = all(weighing.can_join(batches[0], batch) for batch in batches)
        types = [self._framework.numpy(batch.inputs["atype"]) for batch in batches]
        if len(batches) == 1 or not alike or len({merging.likeness({"atype": t}) for t in types}) > 1:
            return batches
        whole = weighing.joined(trainer, batches)
        if self._driver.packer.is_a_mean(whole._replace(seeds=tuple(pick.seed for pick in picks))):
            return [whole]
        self._say(
            'This loss is no plain mean over frames. For one large batch\'s update, set "weight": "frames".'
        )
        return batches

    def _plain(self, batches: list[Batch]) -> None:
        """Plain backward passes, in which accum has no part."""
        with self._driver.acc.paused():
            for batch in batches:
                (self._trainer.compute.forward(batch.copy(), self._rate)[0] / len(batches)).backward()
            self._keep_gradient()

    def _largest_that_fits(self, picks: list[Pick]) -> tuple[list[Pick], list[Batch], Cost]:
        while True:
            cost = None
            try:
                batches = self._reference(picks)
                cost = measure(self._framework, functools.partial(self._plain, batches))
            except Exception as error:
                if not self._framework.is_out_of_memory(error):
                    raise
            if all(self._framework.gather(bool(cost))) and cost:
                return picks, batches, cost
            frames = [len(pick.frames) for pick in picks]
            if sum(frames) == 1:
                raise ConfigError("One frame does not fit in memory. Use a smaller model or cutoff.")
            self._say(f"{sum(frames)} frames do not fit in memory without accum, so this compares on fewer.")
            halves = [pick._replace(frames=pick.frames[: (len(pick.frames) + 1) // 2]) for pick in picks]
            picks = halves if max(frames) > 1 else picks[: (len(picks) + 1) // 2]

    def _accumulate(self, window: Window) -> Update:
        with self._trainer.compute.updating():
            return self._driver.run(window, self._rate)

    def _run(self, picks: list[Pick], settings: Settings) -> tuple[Cost, int]:
        """The quicker of two runs after one that pays for start-up, and its micro-steps."""
        self._use(settings)
        window = self._feed.window_of(picks)
        passes = self._accumulate(window).micro_steps
        return min(measure(self._framework, lambda: self._accumulate(window)) for _ in range(2)), passes

    def check(self, task: str) -> bool:
        trainer, settings = self._trainer, self._settings
        count = max(
            Schedule(settings, 1, 0, trainer.ranks).global_batches(index) for index in (0, *settings.ramp)
        )
        if count == trainer.ranks == 1 and settings.max_atoms is None:
            count = _DEFAULT_BATCHES
            self._say(f"The input accumulates nothing, so this checks acc_freq {count}.")
        with reporting.progress(3, 0, "check", trainer.rank == 0) as advance:
            with self._framework.precisions() as precisions:
                picks, batches, plain = self._largest_that_fits(self._choose(task, count))
            expected, runs, error = self._gradient, {}, 0.0
            # The input's own way comes last, and ZeRO 2 and 3 cannot pack.
            for pack in (not settings.pack, settings.pack)[trainer.zero_stage >= 2 :]:
                advance()
                max_atoms = settings.max_atoms or ("auto" if pack else None)
                runs[pack] = self._run(picks, dataclasses.replace(settings, pack=pack, max_atoms=max_atoms))
                error = float(np.linalg.norm(self._gradient - expected) / np.linalg.norm(expected))
            advance()
        precisions |= {str(p.dtype).split(".")[-1] for p in self._params}
        if "float32" not in precisions:
            precisions.discard("tf32")
        tolerance = max(_TOLERANCE.get(name, _HALF_TOLERANCE) for name in precisions)
        sizes, (cost, passes) = sorted({f.atoms for pick in picks for f in pick.frames}), runs[settings.pack]
        atoms = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
        self._say(
            f"{f'Task {task}: ' * trainer.multi_task}{sum(b.frames for b in batches)} frames of {atoms} atoms"
        )
        self._say(f"  {'one batch:' if len(batches) == 1 else 'each batch alone:':<24}{plain}")
        self._say(f"  {f'{passes} micro-step' + 's' * (passes > 1) + ':':<24}{cost}")
        if len(runs) == 2:
            without, packed = runs[False][0].seconds, runs[True][0].seconds
            ratio = f"{without / packed:.1f} times as fast"
            self._say(f"  without pack {without:.3f} s, with pack {packed:.3f} s: {ratio}")
        verdict = "OK" if error <= tolerance else "MISMATCH"
        self._say(f"  relative error of the gradient: {error:.1e} (limit {tolerance:.0e}): {verdict}")
        return verdict == "OK"
