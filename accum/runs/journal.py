"""`accum.jsonl`, the log that every trainer gets: a line of JSON after every so many updates."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from .. import ConfigError, Counters, Update
from . import files
from .ranks import Ranks

T = TypeVar("T")
NAME = "accum.jsonl"
FORMAT = 2
LINE_UPDATES = 100
"""The updates between two lines inside an epoch, for a trainer that has no frequency of display."""
_MUCH_WAITING, _LONG_ENOUGH = 0.25, 60.0  # a share of the time, and the seconds of training that must show it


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


def cut(path: Path, position: int | None, earlier: files.EarlierRun) -> None:
    """Leave a journal with its lines up to `position`, or with None remove it. `earlier` keeps the whole."""

    def stays(line: bytes, is_whole: bool) -> bool:
        found = re.search(rb'"position": (\d+)\D', line)
        return is_whole and position is not None and (not found or int(found[1]) <= position)

    earlier.cut(path, stays)
    if path.is_file() and not path.is_symlink() and not path.stat().st_size:
        path.unlink()


@dataclass
class RunTotals:
    """What the journal needs from before a restart, and a checkpoint therefore stores."""

    clipped: int = 0
    applied: int = 0
    """Both count the updates since the last line."""
    frames: int | None = 0
    atoms: int | None = 0
    seconds: float | None = 0.0
    """These count from the run's start, over all ranks. They are None if a checkpoint did not have them."""


class Journal:
    """Every rank has one, and rank 0's writes to `path()`. `peak()` is the most bytes a rank has held."""

    def __init__(
        self,
        path: Callable[[], Path],
        ranks: Ranks,
        peak: Callable[[], int],
        totals: RunTotals,
        max_grad_norm: float | None,
        step_unit: str = "update",
    ) -> None:
        self._path, self._ranks, self._peak = path, ranks, peak
        self._step_unit, self._max_grad_norm = step_unit, max_grad_norm
        self._totals, self._began = replace(totals), time.monotonic()
        self._frames = self._atoms = 0  # of this rank, since the ranks last pooled them
        self._waited, self._waited_before, self._line_began = 0.0, 0.0, self._began
        self._has_warned = False

    def start(self) -> None:
        """Training begins. What came before is left out of `seconds`."""
        self._began = self._line_began = time.monotonic()

    def timing(self, batches: Iterable[T], warn: Callable[[str], object], advice: str) -> Iterator[T]:
        """Yield the batches, and note the time spent waiting for them. `warn` is told once if it is much."""
        began = time.monotonic()
        for batch in batches:
            self.note_wait(time.monotonic() - began, warn, advice)
            yield batch
            began = time.monotonic()

    def note_wait(self, seconds: float, warn: Callable[[str], object], advice: str) -> None:
        """This rank has waited so long for a batch."""
        self._waited += seconds
        elapsed = time.monotonic() - self._began
        if not self._has_warned and elapsed > _LONG_ENOUGH and self._waited > _MUCH_WAITING * elapsed:
            self._has_warned = True
            if self._ranks.rank == 0:
                warn(f"accum: {self._waited / elapsed:.0%} of the time is spent waiting for data. {advice}.")

    def count(self, update: Update, frames: int, atoms: int) -> None:
        """After each window, with what this rank has trained on in it."""
        self._totals.applied += update.applied
        self._totals.clipped += update.applied and update.grad_norm > (self._max_grad_norm or math.inf)
        self._frames, self._atoms = self._frames + frames, self._atoms + atoms

    def pool(self) -> int:
        """Add up what all ranks have trained on. Every rank calls it, and gets the highest of their peaks."""
        frames, atoms, peaks = zip(
            *self._ranks.gather((self._frames, self._atoms, self._peak())), strict=True
        )
        totals, self._frames, self._atoms = self._totals, 0, 0
        if totals.frames is not None and totals.atoms is not None:
            totals.frames, totals.atoms = totals.frames + sum(frames), totals.atoms + sum(atoms)
        return max(peaks)

    def totals(self) -> RunTotals:
        """For a checkpoint. The frames and the atoms are those of the last `pool()`."""
        before = self._totals.seconds
        seconds = None if before is None else round(before + time.monotonic() - self._began, 3)
        return replace(self._totals, seconds=seconds)

    def write(
        self, position: int, counters: Counters, update: Update, suggestion: int | None = None, **more: Any
    ) -> None:
        """Add a line. Every rank calls it."""
        peak, totals = self.pool(), self.totals()
        self._totals.clipped = self._totals.applied = 0
        waiting = (self._waited - self._waited_before) / max(time.monotonic() - self._line_began, 1e-9)
        self._waited_before, self._line_began = self._waited, time.monotonic()
        record = {
            "format": FORMAT,
            "position": position,
            "step_unit": self._step_unit,
            **{name: value for name, value in asdict(counters).items() if name != "local_micro_steps"},
            "frames": totals.frames,
            "atoms": totals.atoms,
            "seconds": totals.seconds,
            "peak_memory": peak,
            "waiting_for_data": round(waiting, 3),
            "lr": update.lrs[0],
            "loss": update.loss if math.isfinite(update.loss) else None,
            "grad_norm": update.grad_norm if math.isfinite(update.grad_norm) else None,
            "clipped": totals.clipped / totals.applied if totals.applied else None,
            "noise_scale": update.noise_scale,
            "suggested_acc_freq": suggestion,
            **more,
        }
        if self._ranks.rank == 0:
            with files.writing(path := self._path()), path.open("a") as file:
                file.write(json.dumps(record) + "\n")
