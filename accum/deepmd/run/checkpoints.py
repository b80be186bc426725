"""What accum adds to a checkpoint, where a restart goes on, and saving that a kill cannot spoil."""

from __future__ import annotations

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from ... import Accumulator, ConfigError, Counters, NonFiniteError
from ..internals import log
from ..trainers import Trainer

KEY = "accum"
FORMAT = 2


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """It has no place in the order of frames, and its counters are inside the accumulator's state."""
    return {
        **saved,
        "counters": {field.name: saved["state"]["counters"][field.name] for field in fields(Counters)},
    }


def resume_point(trainer: Trainer, step_unit: str) -> tuple[int, dict[str, Any]]:
    """The position at which training goes on, and accum's own part of the checkpoint, which may be empty."""
    if not trainer.stock.restart_training:
        return 0, {}
    path = trainer.origin.restart
    checkpoint = trainer.framework.load(path) if path else {}
    if (saved := checkpoint.get(KEY)) is None:
        return trainer.stock_position(checkpoint), {}
    if saved["format"] > FORMAT:
        raise ConfigError(f"{path} was written by a newer accum (format {saved['format']}). Upgrade it.")
    if saved["step_unit"] != step_unit:
        raise ConfigError(
            f"{path} counts in {saved['step_unit']!r}, but training.accum.step_unit is {step_unit!r}. "
            "Set it back, or start a new schedule with --init-model."
        )
    return int(saved["position"]), _from_format_1(saved) if saved["format"] == 1 else saved


def restore(acc: Accumulator, saved: dict[str, Any]) -> None:
    try:
        acc.load_state_dict(saved["state"])
    except ConfigError as error:  # as when --force-load has changed the model; the counters hold regardless
        log.warning("accum: taking only the counters from the checkpoint. %s", error)
        acc.load_state_dict(Counters(**saved["counters"]))


def write(trainer: Trainer, checkpoint: dict[str, Any], path: Path, addition: dict[str, Any]) -> None:
    """Check the weights, add accum's state if training could go on from it, and write atomically."""
    names = {name for name, _ in trainer.inner.named_parameters()}
    for name, value in checkpoint["model"].items():
        if name in names and not np.isfinite(trainer.framework.numpy(value)).all():
            raise NonFiniteError(
                f"{name} is not finite, so {path} was not written. Restart from the last checkpoint "
                "with a lower rate."
            )
    if "optimizer" in checkpoint:
        checkpoint = {**checkpoint, KEY: {"format": FORMAT, **addition}}
    scratch = path.with_name(f".{path.name}.partial")
    try:
        trainer.framework.lib.save(checkpoint, str(scratch))
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
