"""`accum verify`: the same frames as one batch and accumulated, on the user's own model and data."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import itertools
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import ConfigError
from ..data.batch import Batch, has_frames
from ..input.settings import Settings
from ..run import reporting
from ..run.driver import Driver
from ..run.feeds import Feed, feed_for
from ..run.plan import Plan
from ..trainers import Trainer
from ..trainers.frameworks import Framework

_TOLERANCE = {"float64": 1e-10, "float32": 1e-4}
_HALF_TOLERANCE = 5e-2
_DEFAULT_BATCHES = 4
_MOST_EMPTIED = 1000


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


def _alike(feed: Feed, task: str, count: int) -> list[Batch]:
    """`count` training batches that can be joined into one: of one width, and with the same labels."""
    kinds: dict[Any, list[Batch]] = {}
    emptied = 0
    for turn in itertools.count():
        if (batch := feed.sample(task, turn)) is None:
            emptied += 1
            if emptied == _MOST_EMPTIED and not kinds:
                break
            continue
        found = tuple((name, float(v)) for name, v in batch.labels.items() if name.startswith("find_"))
        given = tuple(name for name, value in batch.inputs.items() if value is not None)
        kind = kinds.setdefault((batch.width, found, given), [])
        kind.append(batch)
        if len(kind) == count:
            return kind
    raise ConfigError(f"min_pair_dist left no frame in {emptied} batches. Lower it, or check the data.")


def _joined(framework: Framework, batches: list[Batch]) -> Batch:
    def join(parts: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            name: framework.concat([part[name] for part in parts])
            if has_frames(name, value, batches[0].frames)
            else value
            for name, value in parts[0].items()
        }

    return Batch(batches[0].task, join([b.inputs for b in batches]), join([b.labels for b in batches]))


class Verifier:
    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._trainer = trainer
        self._settings = dataclasses.replace(
            settings, max_grad_norm=None, nonfinite="raise", noise_scale=False
        )
        self._feed = feed_for(trainer, settings)
        self._params = list(trainer.inner.parameters())
        self._gradient: NDArray[np.float64] = np.zeros(0)
        self._driver = Driver(trainer, self._settings, lambda _: self._keep_gradient())
        self._rate = float(trainer.stock.lr_schedule.start_lr)
        trainer.pad_batches()
        trainer.set_rate(0.0)  # both passes see the same weights
        trainer.wrapper.train()

    def _keep_gradient(self) -> None:
        numpy = self._trainer.framework.numpy
        parts = [np.zeros(tuple(p.shape)) if p.grad is None else numpy(p.grad) for p in self._params]
        self._gradient = np.concatenate([part.ravel() for part in parts], dtype=np.float64)

    def _accumulate(self, batches: list[Batch]) -> None:
        with self._trainer.updating():
            self._driver.run(batches, self._rate)

    def _one_batch(self, batch: Batch) -> None:
        """A plain backward pass, in which accum has no part."""
        with self._driver.acc.paused():
            self._trainer.forward(batch, self._rate)[0].backward()
            self._keep_gradient()

    def _tolerance(self) -> float:
        dtypes = {str(p.dtype).split(".")[-1] for p in self._params}
        return max(_TOLERANCE.get(dtype, _HALF_TOLERANCE) for dtype in dtypes)

    def check(self, task: str) -> bool:
        trainer, settings = self._trainer, self._settings
        count = max(Plan(settings, 1, 0, 1).acc_freq(index) for index in (0, *settings.ramp))
        if count == 1 and settings.max_atoms is None:
            count = _DEFAULT_BATCHES
            print(f"The input accumulates nothing, so this checks acc_freq {count}.")
        batches = _alike(self._feed, task, count)
        whole = _joined(trainer.framework, batches)
        with reporting.progress(3, 0, "pass") as advance:
            self._accumulate(batches[:1])  # the first pass of a process pays for its start-up
            advance()
            accumulated = measure(trainer.framework, lambda: self._accumulate(batches))
            gradient, passes = self._gradient, len(self._driver.records)
            advance()
            try:
                plain = measure(trainer.framework, lambda: self._one_batch(whole))
            except Exception as error:
                if not trainer.framework.is_out_of_memory(error):
                    raise
                raise ConfigError(
                    f"The {whole.frames} frames do not fit in memory as one batch, so there is nothing to "
                    "compare with. Verify with a smaller batch_size or acc_freq."
                ) from None
            advance()
        difference, size = np.linalg.norm(gradient - self._gradient), np.linalg.norm(self._gradient)
        error_ratio, tolerance = difference / size if size else math.nan, self._tolerance()
        title = f"Task {task}: " if trainer.multi_task else ""
        print(f"{title}{whole.frames} frames of {whole.width} atoms")
        print(f"  {'one batch:':<24}{plain}")
        print(f"  {f'{passes} micro-steps:':<24}{accumulated}")
        verdict = "OK" if error_ratio <= tolerance else "MISMATCH"
        print(f"  relative error of the gradient: {error_ratio:.1e} (limit {tolerance:.0e}): {verdict}")
        if verdict != "OK" and settings.weight == "equal":
            print(
                '  If the loss sums over frames or their sizes differ, set training.accum.weight to "frames".'
            )
        return verdict == "OK"
