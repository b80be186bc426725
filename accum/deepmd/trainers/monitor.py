"""How a trainer shows its progress: the learning curve, TensorBoard, profiles and full validation."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import IO, Any, NamedTuple

from ...runs import files
from ..data.batch import LoadedBatch
from .view import Job

Errors = dict[str, dict[str, float]]
"""The displayed errors, by task and then by name."""


class Clock(NamedTuple):
    """The functions that give the log's lines about time."""

    lap: Callable[[int], str]
    average: Callable[[], str | None]


class Monitor(Job):
    """Shows a trainer's progress in the way that its backend does."""

    @property
    def displays_here(self) -> bool:
        """Whether this rank runs the passes of a display."""
        return True

    def clock(self, start: int, end: int) -> Clock:
        from deepmd.dpmodel.train.timing import TrainingTimer
        from deepmd.loggers.training import format_training_message

        timer = TrainingTimer(start_step=start, num_steps=end, disp_freq=self.stock.disp_freq)

        def lap(position: int) -> str:
            interval = timer.record(position)
            return format_training_message(position, interval.wall_time, interval.eta, interval.timestamp)

        return Clock(lap, timer.format_average)

    def validation_weight(self, batch: LoadedBatch) -> int:
        return int((batch.inputs["atype"] >= 0).sum())

    def write_row(self, file: IO[str], position: int, rate: float, trained: Errors, valid: Errors) -> None:
        columns = (
            (trained, valid)
            if self.view.multi_task
            else (trained[self.view.tasks[0]], valid[self.view.tasks[0]])
        )
        if self.stock.lcurve_should_print_header:
            self.stock.print_header(file, *columns)
            self.stock.lcurve_should_print_header = False
        self.stock.print_on_training(file, position, rate, *columns)

    def summary_writer(self) -> Any:
        """Return TensorBoard's writer, or None if the trainer has none."""
        return None

    def gradient_norms(self) -> dict[str, float] | None:
        """Return each parameter's gradient norm, if DeePMD-kit would send those to TensorBoard."""
        return None

    def profiling(self, windows: int) -> AbstractContextManager[Callable[[], object]]:
        """Gives a function to call before each of the run's `windows`."""
        return nullcontext(lambda: None)

    def validates_fully(self, start: int, stop: int) -> bool:
        """Whether a full validation fell due in the window from `start` to `stop`."""
        return False

    def forget_best(self, earlier: files.EarlierRun | None) -> None:
        """Forget the best results of full validation. Rank 0 gives `earlier`, which keeps their files."""
        return

    def validate_fully(self, start: int, stop: int, rate: float) -> None:
        """Run the full validations that fell due in the window from `start` to `stop`."""
        return
