"""The file from which `--resume` goes on. MACE's checkpoints hold its best weights, and not its latest."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import ConfigError, Counters
from ..runs import files
from ..runs.journal import RunTotals

FORMAT = 2
_FREE = re.compile(
    r"config|\w+_dir|device|distributed|launcher|log_level|plot\w*|error_table|num_workers|pin_memory|wandb\w*"
    r"|max_num_epochs|restart_latest|\w*test\w*|keep_checkpoints|save_\w+|dry_run|skip_evaluate_heads"
)
"""MACE's flags that do not decide the weights of an update."""


@dataclass
class Progress:
    """Where a run is, between two updates. The fields' names are those in the file."""

    recipe: dict[str, str]
    start_epoch: int = 0
    turn: int = 0
    """How many epochs were trained before this one. `--patience` may make `epoch` jump."""
    epoch: int = 0
    done: int = 0
    """The updates of this epoch."""
    order: Any = None
    """The state of the loader's generator when this epoch began."""
    losses: list[float] = field(default_factory=list)
    """Of every validation so far, head by head."""
    counters: dict[str, Any] = field(default_factory=lambda: asdict(Counters()))
    tally: dict[str, Any] = field(default_factory=lambda: asdict(RunTotals()))
    results: int = 0
    """The length in bytes of MACE's file of results."""
    frames: int = 0
    """The frames of the training set."""
    finished: int = 0
    """`--max_num_epochs`, once the models are written."""
    data: dict[str, Any] | None = None
    """The identity of the data. Format 1 has none."""
    new_validation_sets: list[int] = field(default_factory=list)
    """The places in `losses` from which on the validation data was another."""


def recipe_of(args: argparse.Namespace, ours: dict[str, Any]) -> dict[str, str]:
    """What decides the weights. Files count by their names, since a job may find them in another place."""
    given = {f"--{name}": value for name, value in vars(args).items() if not _FREE.fullmatch(name)}
    return {name: re.sub(r"[^\s'\"]*/(?=[^\s'\"])", "", str(v)) for name, v in {**ours, **given}.items()}


def require_recipe(recipe: dict[str, str], saved: dict[str, str], path: Path) -> None:
    for name, value in recipe.items():
        if saved.get(name, value) != value:
            follows = " Unless it is given, it follows --max_num_epochs." * (name == "--start_swa")
            raise ConfigError(
                f"{name} is {value:.200}, but {path} was trained with {saved[name]:.200}. Nothing was "
                f"changed.{follows} Set it back, or begin a run with another --name."
            )


def require_same_model(own: Mapping[str, Any], saved: Mapping[str, Any], path: Path) -> None:
    """The flags are the same, but other data may have brought other elements. Both are state dicts."""
    names = {**own, **saved}
    changes = [n for n in names if getattr(own.get(n), "shape", None) != getattr(saved.get(n), "shape", None)]
    changes += [
        n
        for n in names
        if not changes and n.endswith("atomic_numbers") and own[n].tolist() != saved[n].tolist()
    ]
    if changes:
        raise ConfigError(
            f"Since {path} was saved, the model's {changes[0]} has changed, as it does when the data has "
            "other elements. Nothing was written. Put the files back, or begin a run with another --name."
        )


def write(path: Path, progress: Progress, tensors: dict[str, Any]) -> None:
    files.save(path, partial(torch.save, {"format": FORMAT, "progress": vars(progress), **tensors}))


def read(path: Path) -> tuple[Progress, dict[str, Any]]:
    saved = files.load(path, partial(torch.load, map_location="cpu", weights_only=True))
    if not isinstance(saved, dict) or "format" not in saved:
        raise files.Damaged(f"{path} is no state of a run.")
    if (version := saved.pop("format")) > FORMAT:
        raise ConfigError(f"{path} was written by a newer accum (format {version}). Upgrade it.")
    return Progress(**saved.pop("progress")), saved
