"""A run's files: where it goes on from, what it keeps of an earlier run, and safe saves."""

from __future__ import annotations

import argparse
import json
import logging
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import ConfigError
from ..runs import files, journal, lock
from . import curves, internals, state
from .state import Progress

_SUFFIX = ".accum"
_STATES = 2  # kept, so that one that is damaged can be passed over


@dataclass
class Start:
    path: Path | None = None
    """The state to go on from."""
    restarts: bool = False
    """Whether MACE goes on from its own checkpoint instead."""
    finished: str = ""
    """What to say in place of training."""
    warnings: list[str] = field(default_factory=list)


class Folder:
    """`args` have their folders filled in. Only rank 0 uses it. It holds the lock until `stack` closes."""

    def __init__(self, args: argparse.Namespace, stack: ExitStack) -> None:
        self._args, self._stack, self._locked = args, stack, False
        self.tag: str = internals.module("tools").get_tag(name=args.name, seed=args.seed)
        self._checkpoints = Path(args.checkpoints_dir)
        self.results = Path(args.results_dir) / f"{self.tag}{curves.ENDING}"
        self._prefix = self._checkpoints / f"{self.tag}_update"
        self._seen: list[Path] = []

    def _lock(self) -> None:
        """MACE keeps runs of other names and seeds apart in one folder, so each has its own lock."""
        if not self._locked:
            self._stack.enter_context(lock.holding([], [self._checkpoints / self.tag, self.results]))
            self._locked = True

    def _states(self) -> dict[int, Path]:
        return files.numbered(self._prefix, _SUFFIX)

    def epochs(self) -> dict[Path, int]:
        """MACE's checkpoints."""
        name = re.compile(re.escape(self.tag) + r"_epoch-(\d+)(_swa)?\.pt")
        return {
            path: int(m[1]) for path in files.listed(self._checkpoints) if (m := name.fullmatch(path.name))
        }

    def _models(self) -> list[Path]:
        stems = [self._checkpoints / self.tag, Path(self._args.model_dir) / self._args.name]
        endings = ("", "_stagetwo", "_compiled", "_stagetwo_compiled")
        return [path for stem in stems for end in endings if (path := Path(f"{stem}{end}.model")).is_file()]

    def choose(self, resume: bool, recipe: dict[str, str]) -> Start:
        """Writes nothing."""
        with files.reading(self._checkpoints):
            if lock.of(self._checkpoints / self.tag).exists() and lock.of(self.results).exists():
                self._lock()
        self._seen, start = [*self._states().values()], Start()
        for path in reversed(self._seen) if resume else ():
            try:
                progress, _ = state.read(path)
            except files.Damaged as error:
                start.warnings.append(f"accum: {error} Passing over it.")
                continue
            state.require_recipe(recipe, progress.recipe, path)
            start.path, epochs = path, self._args.max_num_epochs
            if progress.finished >= epochs and (self._checkpoints / f"{self.tag}.model").is_file():
                start.finished = f"accum: the run has already finished, in {path}. Nothing was changed."
            elif progress.epoch >= epochs:
                raise ConfigError(
                    f"--max_num_epochs is {epochs}, but {path} is in epoch {progress.epoch}. Raise it."
                )
            return start
        start.restarts = bool(self.epochs()) and (resume or self._args.restart_latest)
        if start.restarts and resume:
            start.warnings.append(
                "accum: there is no state of accum's here, so this goes on from MACE's own checkpoint, as "
                "--restart_latest does. That begins its epoch again, with a new EMA."
            )
        return start

    def claim(self, start: Start, progress: Progress | None) -> None:
        """Take the folder, and move away what the run would overwrite. `progress` is where it goes on."""
        self._lock()
        if [*self._states().values()] != self._seen:
            raise lock.in_use(self._checkpoints / self.tag)
        attic, updates = files.Attic(), progress.counters["updates"] if progress else -1
        for path in files.listed(self._checkpoints):
            if path.name.startswith(f".{self.tag}_") and path.suffix == ".partial":  # of a killed save
                path.unlink(missing_ok=True)
        old = [path for number, path in self._states().items() if number > updates]
        if not start.restarts:
            old += [path for path, epoch in self.epochs().items() if not progress or epoch > progress.epoch]
        for path in old + (self._models() if not progress or progress.finished else []):
            attic.move(path)
        if start.restarts:  # MACE trains that epoch again, and saves over it
            epochs = self.epochs()
            attic.copy(max(epochs, key=epochs.__getitem__))
        own = curves.journal_of(self.results)
        if progress:
            self._cut(attic, own, progress)
        else:  # MACE appends to its results at a restart, but the journal counts from 0 again
            for path in filter(None, (own, None if start.restarts else self.results)):
                if path.is_file():
                    attic.move(path)
        for warning in filter(None, [*start.warnings, attic.notice(fresh=not (progress or start.restarts))]):
            logging.warning(warning)

    def _cut(self, attic: files.Attic, own: Path | None, progress: Progress) -> None:
        left = progress.results

        def within(line: bytes, _: bool) -> bool:
            nonlocal left
            left -= len(line) + 1
            return left >= 0

        def before(line: bytes, _: bool) -> bool:
            with suppress(KeyError, TypeError, ValueError):
                return json.loads(line)["position"] <= progress.counters["updates"]
            return False

        attic.cut(self.results, within)
        if own:
            attic.cut(own, before)
            if not own.stat().st_size:
                own.unlink()

    def journal_path(self) -> Path:
        """`accum.jsonl`, unless another run in the folder has that name."""
        if own := curves.journal_of(self.results):
            return own
        with files.writing(path := self.results.with_name(journal.NAME)), suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path
        return self.results.with_name(f"{self.tag}.{journal.NAME}")

    def save(self, progress: Progress, tensors: dict[str, Any]) -> None:
        progress.results = self.results.stat().st_size if self.results.exists() else 0
        state.write(Path(f"{self._prefix}-{progress.counters['updates']}{_SUFFIX}"), progress, tensors)
        for path in [*self._states().values()][:-_STATES]:
            path.unlink()

    def mark_finished(self) -> None:
        for path in [*self._states().values()][-1:]:
            progress, tensors = state.read(path)
            progress.finished = self._args.max_num_epochs
            state.write(path, progress, tensors)


def save_checkpoint(io: Any, writes: bool, checkpoint: Any, epochs: int, keep_last: bool = False) -> None:
    """Stands in for the `save` of MACE's `CheckpointIO`, which deletes the last one before it writes."""
    old, path = io.old_path, Path(io.directory) / io._get_checkpoint_filename(epochs, io.swa_start)
    io.old_path = str(path)
    if writes:
        files.save(path, partial(torch.save, checkpoint))
        if old and Path(old) != path and not (io.keep or keep_last):
            Path(old).unlink(missing_ok=True)
