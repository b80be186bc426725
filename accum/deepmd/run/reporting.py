"""What a run tells its user: the start-up line, advice and a progress bar."""

from __future__ import annotations

import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ... import Update
from ..data.batch import LoadedBatch
from ..input.settings import Settings
from ..internals import log
from ..trainers import Trainer
from .progress import RunProgress
from .schedule import Schedule


def _spread(low: int, high: int) -> str:
    return str(low) if low == high else f"{low} to {high}"


def _frames_in_a_batch(trainer: Trainer, ordered: bool) -> tuple[list[int], float | None]:
    """The sizes of the full batches that can be drawn, and the mean with short ones if that is known.

    A system with fewer frames than `batch_size` gives smaller batches than the input says.
    """
    if not (sources := trainer.data.sources()):
        return trainer.data.batch_sizes(), None
    sizes, mean = [], 0.0
    chances = trainer.stock.model_prob if trainer.multi_task else [1.0]
    for task, chance in zip(trainer.tasks, chances, strict=True):
        source = sources[task, True]
        total = sum(source.shares)
        for pool, share in zip(source.pools, source.shares, strict=True):
            if chance and share:
                sizes += [min(stretch) * source.draws for stretch in pool.stretches]
                mean += chance * share / total * source.draws * pool.frames / pool.batches
    return sizes, mean if ordered else None


def announce(trainer: Trainer, schedule: Schedule, progress: RunProgress, limit: str) -> None:
    """Log what the run will do. `limit` describes its passes."""
    at = progress.position, progress.index
    log.info(f"{_startup_line(trainer, schedule, *at)}, {limit}{_updates_of_dp(trainer, schedule, *at)}")
    _report_order(trainer, progress.sampling, progress.saved, progress.position, progress.batches)


def _startup_line(trainer: Trainer, schedule: Schedule, position: int, index: int) -> str:
    count, last_start = schedule.windows(position, index, schedule.end)
    changes = [start for start in schedule.settings.ramp if index < start < index + count]
    totals = [schedule.global_batches(i) for i in (index, *changes)]
    if count == 1:  # it may be short
        totals = [schedule.total(schedule.span(position, index))]
    batch = f"{_spread(min(totals), max(totals))} batch{'es' * (max(totals) > 1)}"
    batch += f" over {trainer.ranks} rank{'s' * (trainer.ranks > 1)}"
    sizes, mean = _frames_in_a_batch(trainer, schedule.settings.data_order == "global")
    if sizes:
        batch = f"{_spread(min(totals) * min(sizes), max(totals) * max(sizes))} frames ({batch})"
    if mean and len(set(totals)) == 1 and mean < 0.99 * max(sizes):
        batch += f", on average {totals[0] * mean:.1f} frames"
    line = f"accum: effective batch {batch}, {index + count} updates"
    if count:
        line += f", final rate {trainer.compute.rate(last_start) * schedule.settings.lr_scale:.2e}"
    return line + (f", going on after update {index}" if position else "")


def _updates_of_dp(trainer: Trainer, schedule: Schedule, position: int, index: int) -> str:
    """Return a sentence for the opening line, unless `dp` would make as many updates from here on."""
    batches = trainer.origin.epoch_batches or 1  # to a position, if the length is in epochs
    every = schedule.settings.acc_freq if trainer.package.stock_accumulates else 1
    count = round(schedule.end * batches) // every - round(position * batches) // every
    if count == schedule.windows(position, index, schedule.end)[0]:
        return ""
    return f". dp would make {'about ' * (batches != 1)}{count} updates of this input"


def _report_order(
    trainer: Trainer, fingerprint: str, saved: dict[str, Any], position: int, batch: int
) -> None:
    """Log which order of frames the run takes, and how that differs from the checkpoint's."""
    seed = trainer.origin.seed
    if not fingerprint:
        if position:
            log.warning("accum: stock's order of frames begins anew at a restart, so it may repeat frames.")
        return
    drawn = "" if trainer.origin.training.get("seed") is not None else " (drawn; training.seed would fix it)"
    log.info("accum: the order of frames has seed %d%s, and goes on from batch %d", seed, drawn, batch)
    if position and not saved.get("data"):
        log.warning(
            "accum: the checkpoint was not trained in this order, so some frames may come again early."
        )
    elif position and saved["data"] != fingerprint:
        log.warning(
            "accum: the data or their sampling have changed since the checkpoint. Using the new ones."
        )
    if saved.get("data") and saved["seed"] != seed:
        log.warning("accum: the seed has changed since the checkpoint, which had %d.", saved["seed"])


@contextmanager
def frame_record(rank: int) -> Iterator[Callable[[int, list[LoadedBatch]], None]]:
    """Give a function that notes a window's frames in the file that SAMPLER_RECORD asks for."""
    if not os.environ.get("SAMPLER_RECORD"):
        yield lambda position, window: None
        return
    with open(f"Sample_rank_{rank}.txt", "w", buffering=1) as file:

        def note(position: int, window: list[LoadedBatch]) -> None:
            for batch in window:
                for system, frames in itertools.groupby(batch.source, lambda frame: frame.system):
                    file.write(f"Step {position}: sample system{system}  frame{[f.number for f in frames]}\n")

        yield note


def suggest_acc_freq(update: Update, settings: Settings, batches: int, logs: bool) -> int | None:
    """Return the `acc_freq` at which the batch equals the noise scale, given this rank's `batches` in it."""
    suggestion, key = None, "global_acc_freq" if settings.global_acc_freq else "acc_freq"
    line = f"no noise scale yet. If that lasts, the batch is too small to measure it: raise {key}."
    if update.noise_scale is not None and update.weight:
        suggestion = max(1, round(update.noise_scale * (settings.global_acc_freq or batches) / update.weight))
        unit = "frames" if settings.weight == "frames" else "batches"
        line = f"the noise scale of {update.noise_scale:.3g} {unit} suggests {key} {suggestion}."
        line += " It is rough until about 1000 updates." * (update.index < 1000)
    if logs and settings.noise_scale:
        log.info(f"accum: {line}")
    return suggestion


@contextmanager
def engine_log() -> Iterator[None]:
    """Send the engine's warnings wherever DeePMD-kit's go."""
    engine, handlers = logging.getLogger("accum"), list(logging.getLogger("deepmd").handlers)
    for handler in handlers:
        engine.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            engine.removeHandler(handler)


@contextmanager
def progress(total: int, done: int, unit: str, show: bool = True) -> Iterator[Callable[[], object]]:
    """Give a function that advances a progress bar by one. There is a bar only on a terminal."""
    if not (show and sys.stderr.isatty()):
        yield lambda: None
        return
    from tqdm.contrib.logging import tqdm_logging_redirect

    loggers = [logging.getLogger("deepmd")]
    with tqdm_logging_redirect(total=total, initial=done, unit=unit, loggers=loggers) as bar:
        yield bar.update
