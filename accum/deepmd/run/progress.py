"""How far a run has come, which is what its checkpoints hold of accum's, and the saving of that."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ... import Accumulator, Counters
from ...runs import identity, launcher
from ...runs.folder import Folder, Saved, Start
from ...runs.journal import Journal
from ...runs.stopping import Stopper
from .. import curves
from ..input.outputs import Outputs
from ..input.settings import length_of
from ..internals import log
from ..trainers import Trainer
from . import checkpoints
from .run_files import DeepmdFiles
from .schedule import Schedule, Span


class RunProgress:
    """It begins where the trainer's checkpoint was saved, or at 0. `peak` is for the journal."""

    def __init__(
        self,
        trainer: Trainer,
        schedule: Schedule,
        acc: Accumulator,
        stopper: Stopper,
        peak: Callable[[], int],
    ) -> None:
        self._trainer, self._schedule, self._acc, self._stopper = trainer, schedule, acc, stopper
        settings = schedule.settings
        self.position, self.saved = checkpoints.resume_point(trainer, settings.step_unit)
        trainer.origin.seed = int(self.saved.get("seed", trainer.origin.seed))
        trainer.origin.choose_seed(trainer.framework)  # the input's comes first
        self.batches = int(self.saved.get("batches", schedule.batches_before(self.position)))
        """The number of the next batch, over all ranks."""
        self.bias_due = False
        """Whether the output's bias has yet to be fitted anew, after the training."""
        self.sampling = ""
        """The fingerprint of what decides the order of frames."""
        self.journal = Journal(
            lambda: curves.journal_of(Path(trainer.stock.disp_file)),
            trainer.team,
            peak,
            checkpoints.totals_of(self.saved, self.position),
            settings.max_grad_norm,
            settings.step_unit,
        )
        if self.saved:
            checkpoints.restore(acc, self.saved)
        else:
            acc.load_state_dict(Counters(updates=schedule.windows(0, 0, self.position)[0]))

    @property
    def index(self) -> int:
        """The number of the next window."""
        return self._acc.counters.updates + self._acc.counters.skipped

    def advance(self, span: Span) -> None:
        self.position, self.batches = span.stop, self.batches + self._schedule.total(span)

    # The folder.

    def lock(self, stack: ExitStack) -> None:
        """Hold the run's folder until `stack` closes. A command holds it already. Every rank calls it."""
        trainer, stock, origin = self._trainer, self._trainer.stock, self._trainer.origin
        if origin.folder is None:
            launcher.follow()
            training = {**origin.training, "save_ckpt": stock.save_ckpt, "disp_file": stock.disp_file}
            outputs = Outputs(trainer.variant, training, origin.validating)
            run_files = DeepmdFiles(trainer.variant, outputs, training, self._schedule.settings.step_unit)
            self._folder = Folder(run_files, stack)
            trainer.team.on_first(self._folder.lock)
        else:
            self._folder = origin.folder
        assert isinstance(self._folder.files, DeepmdFiles)
        self._files = self._folder.files
        self._files.restart, self._files.weights, self._folder.earlier = (
            origin.restart,
            origin.weights,
            origin.earlier,
        )

    def claim(self) -> None:
        """Make room for the run, and compare its data with the checkpoint's. Every rank calls it."""
        trainer, folder = self._trainer, self._folder

        def claim() -> tuple[dict[str, Any], bool]:
            start = Start()
            if trainer.stock.restart_training:
                path = Path(trainer.origin.restart or "")
                start = folder.start_from(Saved(path, self.position, self.saved.get("contents"), False))
            if is_new := identity.affect_validation(start.changes):
                trainer.monitor.forget_best(folder.earlier)
            folder.claim(start, log.warning)
            return folder.data.state(), is_new

        self._contents, is_new = trainer.team.on_first(claim)
        if is_new and trainer.rank:
            trainer.monitor.forget_best(None)

    # Saving.

    def write(self, checkpoint: dict[str, Any], path: Any) -> None:
        """Stands in for the framework's `save` while the trainer writes a checkpoint."""
        origin = self._trainer.origin
        addition = {
            "position": self.position,
            "step_unit": self._schedule.settings.step_unit,
            "tally": asdict(self.journal.totals()),
            "batches": self.batches,
            "seed": origin.seed,
            "data": self.sampling,
            "contents": self._contents,
            "bias_due": self.bias_due,
            "done": length_of(origin.training) if self.position >= self._schedule.end else "",
            "counters": asdict(self._acc.counters),
            "state": self._acc.state_dict(),
        }
        checkpoints.write(self._trainer, checkpoint, Path(path), addition)

    def save(self, window_start: int | None = None) -> None:
        """Have the trainer save, at the rate of the window that began there. Every rank calls it."""
        trainer, position = self._trainer, self.position
        rate = (
            trainer.compute.rate(position - 1 if window_start is None else window_start) if position else 0.0
        )

        def save() -> None:
            trainer.saving.save(position, rate * self._schedule.settings.lr_scale)

        self.journal.pool()
        with self._stopper.saving():
            if (
                trainer.zero_stage
            ):  # the other ranks may be in a collective, so they cannot be told of a failure
                save()
            # It is also a barrier, since a launcher kills all ranks once one exits.
            trainer.team.together(save if not trainer.zero_stage else lambda: None)
        self._files.has_saved(position)
