"""A run's folder, for any trainer: where a run goes on from, who holds the folder, and what a start keeps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from .. import ConfigError
from . import files, identity, journal, lock
from .identity import Change, Identity


class Saved(NamedTuple):
    """What the folder needs to know of a checkpoint that the run could go on from."""

    path: Path
    position: int
    """In the unit of the journal's `position`."""
    data: dict[str, Any] | None
    """The `Identity.state()` that it holds, if it holds one."""
    finished: bool
    """Whether the run has nothing left to do."""
    content: Any = None
    """Whatever else the trainer wants back."""


class RunFiles(ABC):
    """All that a trainer must say about its files. tests/toy/train.py is a small, complete example."""

    how_to_resume = "use --resume"
    how_to_train_on: str
    """What the user does to have a finished run train further, such as "Raise numb_steps"."""

    @abstractmethod
    def locks(self) -> tuple[Sequence[Path], Sequence[Path]]:
        """The folders, and the single files, that only one run at a time may write to."""

    @abstractmethod
    def data(self) -> identity.Sets:
        """The files of the training and the validation data."""

    @abstractmethod
    def checkpoints(self) -> list[Path]:
        """Those of this run that are there now, with the newest last."""

    @abstractmethod
    def read(self, path: Path) -> Saved:
        """It raises `files.Damaged` for one to pass over, and `ConfigError` for one of another recipe."""

    @abstractmethod
    def journal(self) -> Path | None:
        """Where the run's `accum.jsonl` is or would be."""

    @abstractmethod
    def make_room(self, earlier: files.EarlierRun, position: int | None) -> None:
        """Give `earlier` what the run would overwrite from `position` on. None is a fresh start.

        The journal is dealt with afterwards.
        """


@dataclass
class Start:
    """Where a run begins."""

    saved: Saved | None = None
    changes: list[Change] = field(default_factory=list)
    """In the data, since that checkpoint."""
    warnings: list[str] = field(default_factory=list)
    """To log once the run has its log."""

    @property
    def finished(self) -> str:
        """What to say in the place of training, if there is nothing left to do."""
        if not (self.saved and self.saved.finished):
            return ""
        return f"accum: the run has already finished, in {self.saved.path}. Nothing was changed."


class Folder:
    """Only rank 0 holds it. It keeps the locks that it takes until `stack` closes."""

    def __init__(self, run_files: RunFiles, stack: ExitStack) -> None:
        self.files, self._stack, self._is_locked = run_files, stack, False
        self.earlier = files.EarlierRun()
        self._seen = run_files.checkpoints()

    @cached_property
    def data(self) -> Identity:
        return Identity(self.files.data())

    def newest(self, warnings: list[str]) -> Saved | None:
        """The newest checkpoint that is not damaged. Each that it passes over adds to `warnings`."""
        for path in reversed(self._seen):
            try:
                return self.files.read(path)
            except files.Damaged as error:
                warnings.append(f"accum: {error} Passing over it.")
        return None

    def resume(self) -> Start:
        """From that checkpoint, or from the beginning if there is none. It writes nothing."""
        saved = self.newest(passed_over := list[str]())
        start = self.start_from(saved) if saved else Start()
        start.warnings[:0] = passed_over
        return start

    def start_from(self, saved: Saved) -> Start:
        """A finished run whose data has changed is a `ConfigError`, since it would train on none of it."""
        start = Start(saved, self.data.changes(saved.data))
        if start.changes and saved.finished:
            raise ConfigError(
                f"The run has already finished, in {saved.path}, but since then "
                f"{identity.in_words(start.changes)}. Nothing was changed. {self.files.how_to_train_on} to "
                "train on the data as it is now, or begin another run."
            )
        if start.changes:
            forgets = identity.affect_validation(start.changes)
            start.warnings.append(
                f"accum: since {saved.path} was saved, {identity.in_words(start.changes)}. Going on with the "
                f"data as it is now{', and forgetting the best validation loss' * forgets}."
            )
        return start

    def lock_if_used_before(self) -> None:
        """Refuse a second run early, where that creates no file."""
        if all(path.exists() for path in lock.paths(*self.files.locks())):
            self.lock()

    def lock(self) -> None:
        """Take the folder. Raise `ConfigError` if another run holds it, or has saved meanwhile."""
        if not self._is_locked:
            folders, single = self.files.locks()
            self._stack.enter_context(lock.holding(folders, single))
            self._is_locked = True
            if self.files.checkpoints() != self._seen:
                raise lock.in_use([*folders, *single][0])

    def claim(self, start: Start, warn: Callable[[str], object], is_fresh: bool | None = None) -> None:
        """Take the folder, keep what the run would overwrite, and give `warn` all that there is to say.

        A run `is_fresh` unless it goes on from a checkpoint.
        """
        self.lock()
        saved, earlier = start.saved, self.earlier
        position = saved.position if saved else None
        # A log's rows after the newest checkpoint are about to be written again, so they need no copy.
        earlier.copies_logs = not (saved and [saved.path] == self._seen[-1:] and not start.changes)
        self.files.make_room(earlier, position)
        if (log := self.files.journal()) is not None:
            journal.cut(log, position, earlier)
        if saved:
            notice = earlier.notice(f"this run goes on from {saved.path}, and would overwrite later work")
        else:
            advice = f" To go on with a run instead, {self.files.how_to_resume}." * (is_fresh is not False)
            notice = earlier.notice("this run would overwrite an earlier one's work", advice)
        for warning in filter(None, [*start.warnings, notice]):
            warn(warning)
