"""`accum.jsonl`: one line for each display."""

from __future__ import annotations

import json
import math
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from .. import ConfigError, Counters, Update
from . import files

NAME = "accum.jsonl"
FORMAT = 2


def read(path: Path) -> list[dict[str, Any]]:
    """The records of a journal. A last line that a kill cut short is left out."""
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    records = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            version, _ = int(record["format"]), int(record["position"])
        except (KeyError, TypeError, ValueError):
            if number == len(lines):
                break
            raise ConfigError(f"{path}, line {number}: not a record of accum's. Remove the line.") from None
        if version > FORMAT:
            raise ConfigError(
                f"{path} has format {version}, and this accum reads up to {FORMAT}. Upgrade it."
            )
        records.append(record)
    return records


@dataclass
class Tally:
    """What the journal needs from before a restart."""

    clipped: int = 0
    applied: int = 0
    """Both count the updates since the last line."""
    frames: int | None = 0
    atoms: int | None = 0
    seconds: float | None = 0.0
    """These count from the run's start, over all ranks. They are None if a checkpoint did not have them."""


class Journal:
    def __init__(self, path: Path, step_unit: str, max_grad_norm: float | None, tally: Tally) -> None:
        self.path, self._step_unit, self._max_grad_norm = path, step_unit, max_grad_norm
        self._tally, self._began = replace(tally), time.monotonic()

    def start(self) -> None:
        """Training begins. What came before is left out of `seconds`."""
        self._began = time.monotonic()

    def tally(self) -> Tally:
        before = self._tally.seconds
        seconds = None if before is None else round(before + time.monotonic() - self._began, 3)
        return replace(self._tally, seconds=seconds)

    def count(self, update: Update) -> None:
        self._tally.applied += update.applied
        self._tally.clipped += update.applied and update.grad_norm > (self._max_grad_norm or math.inf)

    def add(self, frames: int, atoms: int) -> None:
        tally = self._tally
        if tally.frames is not None and tally.atoms is not None:
            tally.frames, tally.atoms = tally.frames + frames, tally.atoms + atoms

    def write(
        self,
        position: int,
        counters: Counters,
        update: Update,
        suggestion: int | None,
        peak: int,
        **more: Any,
    ) -> None:
        tally = self.tally()
        record = {
            "format": FORMAT,
            "position": position,
            "step_unit": self._step_unit,
            **{name: value for name, value in asdict(counters).items() if name != "local_micro_steps"},
            "frames": tally.frames,
            "atoms": tally.atoms,
            "seconds": tally.seconds,
            "peak_memory": peak,
            "lr": update.lrs[0],
            "loss": update.loss if math.isfinite(update.loss) else None,
            "grad_norm": update.grad_norm if math.isfinite(update.grad_norm) else None,
            "clipped": tally.clipped / tally.applied if tally.applied else None,
            "noise_scale": update.noise_scale,
            "suggested_acc_freq": suggestion,
            **more,
        }
        with files.writing(self.path), self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        self._tally.clipped = self._tally.applied = 0
