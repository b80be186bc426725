"""What accum adds to a checkpoint, where a restart goes on, and saving that a kill cannot spoil."""

from __future__ import annotations

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from ... import Accumulator, ConfigError, Counters, NonFiniteError
from ...backends.framework import Framework
from ...runs import files
from ...runs.journal import RunTotals
from ..internals import log
from ..trainers import Trainer
from . import finite

KEY = "accum"
FORMAT = 4


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Convert format 1, which has no batch number, and keeps its counters in the accumulator's state."""
    return {
        **saved,
        "counters": {field.name: saved["state"]["counters"][field.name] for field in fields(Counters)},
    }


def _from_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    """Convert format 2, which does not say how many frames and seconds the run has taken."""
    return {
        **saved,
        "tally": asdict(RunTotals(int(saved["clipped"]), int(saved["applied"]), None, None, None)),
    }


def _from_format_3(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 3 does not know the data by its contents."""
    return {**saved, "contents": None}


def read(framework: Framework, path: Path | str) -> dict[str, Any]:
    checkpoint = files.load(Path(path), framework.load)
    if not isinstance(checkpoint, dict):
        raise files.Damaged(f"{path} holds a {type(checkpoint).__name__}, and no checkpoint.")
    return checkpoint


def own_part(checkpoint: dict[str, Any], path: Path | str | None, step_unit: str) -> dict[str, Any]:
    """Return what accum added to a checkpoint, in today's format. It is empty if `dp` wrote the file."""
    if (saved := checkpoint.get(KEY)) is None:
        return {}
    if saved["format"] > FORMAT:
        raise ConfigError(f"{path} was written by a newer accum (format {saved['format']}). Upgrade it.")
    if saved["step_unit"] != step_unit:
        raise ConfigError(
            f"{path} counts in {saved['step_unit']!r}, but training.accum.step_unit is {step_unit!r}. "
            "Set it back, or start a new schedule with --init-model."
        )
    for migrate in (_from_format_1, _from_format_2, _from_format_3)[int(saved["format"]) - 1 :]:
        saved = migrate(saved)
    return saved


def resume_point(trainer: Trainer, step_unit: str) -> tuple[int, dict[str, Any]]:
    """Return the position at which training goes on, and accum's part of the checkpoint, if any."""
    if not trainer.stock.restart_training:
        return 0, {}
    path = trainer.origin.restart
    checkpoint = read(trainer.framework, path) if path else {}
    saved = own_part(checkpoint, path, step_unit)
    return int(saved["position"]) if saved else trainer.saving.stock_position(checkpoint), saved


def totals_of(saved: dict[str, Any], position: int) -> RunTotals:
    """Return the journal's totals at a checkpoint. Those of `dp` have none, so theirs are unknown."""
    if saved:
        return RunTotals(**saved["tally"])
    return RunTotals(frames=None, atoms=None, seconds=None) if position else RunTotals()


def restore(acc: Accumulator, saved: dict[str, Any]) -> None:
    try:
        acc.load_state_dict(saved["state"])
    except ConfigError as error:  # as when --force-load has changed the model; the counters hold regardless
        log.warning("accum: taking only the counters from the checkpoint. %s", error)
        acc.load_state_dict(Counters(**saved["counters"]))


def write(trainer: Trainer, checkpoint: dict[str, Any], path: Path, addition: dict[str, Any]) -> None:
    """Check the weights, add accum's state if training could go on from it, and write atomically."""
    if name := finite.first_bad(trainer.framework, checkpoint["model"]):
        raise NonFiniteError(
            f"{name} is not finite, so {path} was not written. Check the data, and restart from the last "
            "checkpoint with a lower rate."
        )
    if "optimizer" in checkpoint:
        checkpoint = {**checkpoint, KEY: {"format": FORMAT, **addition}}
    files.save(path, lambda scratch: trainer.framework.lib.save(checkpoint, scratch))
