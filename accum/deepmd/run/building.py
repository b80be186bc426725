"""What accum notes and changes while stock builds a trainer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..data.batch import cut, frames_per_piece
from ..input.settings import Settings, counts_epochs
from ..internals import replaced
from ..trainers import Trainer


def _with_epochs_in_units(training: dict[str, Any], batches: float) -> dict[str, Any]:
    """`training`, such that stock's count of batches for the epochs counts units of `batches`."""
    shrink = (1 - 1e-12) / batches  # stock rounds up, so a whole number must not come out just above
    if training.get("numb_epoch"):
        return {**training, "numb_epoch": training["numb_epoch"] * shrink}
    return {
        **training,
        "num_epoch_dict": {task: n * shrink for task, n in training["num_epoch_dict"].items()},
    }


def _cut_samples(samples: list[dict[str, Any]], max_atoms: int) -> list[dict[str, Any]]:
    pieces = []
    for sample in samples:
        frames, width = sample["atype"].shape
        size = frames_per_piece(width, max_atoms)
        pieces += [cut(sample, frames, start, start + size) for start in range(0, frames, size)]
    return pieces


@contextmanager
def constructing(backend: type[Trainer], stock: Any, call: dict[str, Any], wanted: bool) -> Iterator[None]:
    """Around the constructor of `stock`. `call` has its arguments, which this may change."""
    origin, training = backend.origin_of(stock), call.get("config", {}).get("training", {})
    origin.training, origin.restart, origin.wanted = training, call.get("restart_model"), wanted
    origin.epoch_batches = 1 if counts_epochs(training) else None
    if not wanted:
        yield
        return
    settings, module = Settings.of(training), backend.module("train.training")
    if counts_epochs(training):
        origin.epoch_batches = batches = settings.batches_per_epoch_unit(backend.framework_type().ranks())
        call["config"] = {**call["config"], "training": _with_epochs_in_units(training, batches)}
    with backend.constructing(), ExitStack() as stack:
        if settings.max_atoms is not None:
            # The statistics take several batches of a system at once, which would set the peak of memory.
            sample, size = module.make_stat_input, settings.max_atoms
            limit = size if isinstance(size, int) else 1
            stack.enter_context(
                replaced(module, make_stat_input=lambda *a, **k: _cut_samples(sample(*a, **k), limit))
            )
        yield
