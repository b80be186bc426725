"""`accum.jsonl`: one line for each display."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import ConfigError, Counters, Update
from . import files

NAME = "accum.jsonl"
FORMAT = 1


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


class Journal:
    def __init__(self, path: Path, step_unit: str, max_grad_norm: float | None) -> None:
        self.path = path
        self._step_unit = step_unit
        self._max_grad_norm = max_grad_norm
        self.clipped = self.applied = 0  # since the last line

    def count(self, update: Update) -> None:
        self.applied += update.applied
        self.clipped += update.applied and update.grad_norm > (self._max_grad_norm or math.inf)

    def write(
        self, position: int, counters: Counters, update: Update, suggestion: int | None, **more: Any
    ) -> None:
        record = {
            "format": FORMAT,
            "position": position,
            "step_unit": self._step_unit,
            **{name: value for name, value in asdict(counters).items() if name != "local_micro_steps"},
            "lr": update.lrs[0],
            "loss": update.loss if math.isfinite(update.loss) else None,
            "grad_norm": update.grad_norm if math.isfinite(update.grad_norm) else None,
            "clipped": self.clipped / self.applied if self.applied else None,
            "noise_scale": update.noise_scale,
            "suggested_acc_freq": suggestion,
            **more,
        }
        with files.writing(self.path), self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        self.clipped = self.applied = 0
