"""What accum notes and changes while stock builds a trainer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from ..data import cells
from ..data.sampler import Source
from ..input.settings import Settings, counts_epochs
from ..passes import statistics
from ..trainers import Variant, origin_of
from . import finite


def _with_epochs_in_units(training: dict[str, Any], batches: float) -> dict[str, Any]:
    """Return `training` with its epochs scaled, so that DeePMD-kit counts them in units of `batches`."""
    shrink = (1 - 1e-12) / batches  # stock rounds up, so a whole number must not come out just above
    if training.get("numb_epoch"):
        return {**training, "numb_epoch": training["numb_epoch"] * shrink}
    epochs = {task: n * shrink for task, n in training["num_epoch_dict"].items()}
    return {**training, "num_epoch_dict": epochs}


def _with_epochs_counted(
    training: dict[str, Any], sources: dict[str, Source], batches: int
) -> dict[str, Any]:
    """Return `training` with its epochs as `numb_steps`, counted from the whole data.

    DeePMD-kit counts a rank's shards, and so depends on the number of ranks.
    """
    from deepmd.dpmodel.utils.training_utils import resolve_model_prob_from_epochs

    epochs = training.get("num_epoch_dict") or dict.fromkeys(sources, training["numb_epoch"])
    lengths = [source.epoch for source in sources.values()]
    shares, total, _ = resolve_model_prob_from_epochs(list(sources), epochs, lengths)
    rest = {name: value for name, value in training.items() if name not in ("numb_epoch", "num_epoch_dict")}
    shares = dict(zip(sources, shares.tolist(), strict=True))
    return {**rest, "numb_steps": math.ceil(total / batches), "model_prob": shares}


@contextmanager
def constructing(variant: Variant, stock: Any, call: dict[str, Any], wanted: bool) -> Iterator[None]:
    """The context for the constructor of `stock`. `call` has its arguments, which this may change."""
    origin, training = origin_of(stock), call.get("config", {}).get("training", {})
    origin.training, origin.restart, origin.wanted = training, call.get("restart_model"), wanted
    origin.validating = call.get("config", {}).get("validating")
    origin.weights = call.get("init_model") or call.get("finetune_model")
    origin.finetunes = bool(call.get("finetune_model"))
    origin.epoch_batches = 1 if counts_epochs(training) else None
    if not wanted:
        yield
        return
    settings, framework = Settings.of(training), variant.framework
    origin.choose_seed(framework)
    tasks = call["config"]["model"].get("model_dict")
    data = (
        {task: call["training_data"][task] for task in tasks} if tasks else {"Default": call["training_data"]}
    )
    sources = {
        task: source
        for task in (data if settings.data_order == "global" else ())
        if (source := variant.setup.source(data[task], origin.section(task, training=True)))
    }
    origin.ordered = len(sources) == len(data)
    if counts_epochs(training):
        origin.epoch_batches = batches = settings.batches_per_epoch_unit(framework.ranks())
        if origin.ordered:
            training = _with_epochs_counted(training, sources, round(batches * framework.ranks()))
        else:
            training = _with_epochs_in_units(training, batches)
        call["config"] = {**call["config"], "training": training}
    with variant.setup.constructing(origin), cells.of_either_handedness(variant.name), ExitStack() as stack:
        if origin.validating:
            stack.enter_context(variant.setup.keeping_best(origin))
        for task, source in sources.items() if origin.ordered else ():
            variant.setup.order_statistics(data[task], source, origin)
        stack.enter_context(statistics.in_pieces(variant, settings))
        try:
            yield
        except np.linalg.LinAlgError as error:
            what = f"The initial statistics failed ({error})"
            raise finite.bad_start(what, framework, sources.values(), origin.seed) from error
