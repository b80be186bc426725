"""Gives a run of NequIP the lock, `earlier-run-N`, the check of its data, and the log."""

from __future__ import annotations

import logging
import math
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import ConfigError, Counters, Update
from ..runs import identity, journal, launcher
from ..runs.folder import Folder, Start
from ..runs.ranks import Ranks
from .run_files import NequipFiles

log = logging.getLogger("accum")


class RunRecord:
    """The folder and the log of one `fit`, until `stack` closes. The fit goes on from any `checkpoint`.

    Every rank builds it together.
    """

    def __init__(
        self, trainer: Any, ranks: Ranks, checkpoint: Mapping[str, Any] | None, stack: ExitStack
    ) -> None:
        launcher.follow()
        self._trainer, self._ranks, self._files = trainer, ranks, NequipFiles(trainer)
        self._folder = Folder(self._files, stack)
        saved = self._files.described(Path(trainer.ckpt_path), checkpoint) if checkpoint else None

        def claim() -> tuple[Start, dict[str, Any]]:
            start = self._folder.start_from(saved) if saved else Start()
            if saved or not trainer.global_step:  # else it is fitted a second time, and goes on as it is
                self._folder.claim(start, log.warning)
            else:
                self._folder.lock()
            return start, self._folder.data.state()

        try:
            self._start, self._data = ranks.on_first(claim)
        except ConfigError as error:
            if Path(sys.argv[0]).name != "nequip-train":
                raise
            print(f"accum: error: {error}", file=sys.stderr)  # as accum's own commands end on bad input
            raise SystemExit(2) from None
        self._latest: Update | None = None
        self._written, self._batch_ended = 0, 0.0

    def begin(
        self, saved: Mapping[str, Any] | None, peak: Callable[[], int], max_grad_norm: float | None
    ) -> None:
        """Training begins, with all of Lightning's state restored. `saved` is an earlier `state()`."""
        unknown = journal.RunTotals(frames=None, atoms=None, seconds=None)
        totals = journal.RunTotals(**saved["totals"]) if saved else unknown
        totals = totals if self._trainer.global_step else journal.RunTotals()
        self._journal = journal.Journal(self._files.journal, self._ranks, peak, totals, max_grad_norm)
        self._written = self._trainer.global_step
        if identity.affect_validation(self._start.changes):
            self._files.forget_best(self._folder.earlier if self._ranks.rank == 0 else None)

    def batch_ends(self) -> None:
        self._batch_ended = time.monotonic()

    def batch_begins(self) -> None:
        """Between two batches Lightning fetches the next, and moves it to the device."""
        if self._batch_ended:
            self._journal.note_wait(time.monotonic() - self._batch_ended, log.warning, "Raise num_workers")
        self._batch_ended = 0.0

    def count(self, update: Update, counters: Counters, frames: int, atoms: int, ends_epoch: bool) -> None:
        """After each window. Every rank calls it."""
        self._latest = update
        self._journal.count(update, frames, atoms)
        self._journal.pool()  # Lightning may save at any time, and on one rank alone
        if counters.updates - self._written >= journal.LINE_UPDATES and not ends_epoch:
            self.write(counters)

    def write(self, counters: Counters, validated: bool = False) -> None:
        """Add a line to the journal, with the latest validation errors if the epoch has `validated`."""
        metrics = self._trainer.callback_metrics.items() if validated else ()
        errors = {
            f"{found[2]}_val{'_' + found[1] if found[1] != '0' else ''}": float(value)
            for name, value in metrics
            if (found := re.fullmatch(r"val(\d+)_epoch.(.*)", name)) and math.isfinite(value)
        }
        if self._latest is not None:
            more = {"epoch": self._trainer.current_epoch, **({"errors": errors} if errors else {})}
            self._journal.write(counters.updates, counters, self._latest, None, **more)
            self._latest, self._written = None, counters.updates

    def state(self) -> dict[str, Any]:
        """For a checkpoint."""
        return {"data": self._data, "totals": asdict(self._journal.totals())}
