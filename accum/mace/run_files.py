"""Where a run of MACE has its files, and how they are saved."""

from __future__ import annotations

import argparse
import ast
import glob
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import ConfigError
from ..runs import files, identity, journal
from ..runs.folder import RunFiles, Saved
from . import curves, patches, state
from .state import Progress

_SUFFIX = ".accum"
_STATES = 2  # kept, so that one that is damaged can be passed over


class MaceFiles(RunFiles):
    """`args` have their folders filled in, and `recipe` is what decides the weights."""

    how_to_train_on = "Raise --max_num_epochs"

    def __init__(self, args: argparse.Namespace, recipe: dict[str, str]) -> None:
        self._args, self._recipe = args, recipe
        self.tag: str = patches.TAG.original()(name=args.name, seed=args.seed)
        self._folder = Path(args.checkpoints_dir)
        self.results = Path(args.results_dir) / f"{self.tag}{curves.ENDING}"
        self._prefix = self._folder / f"{self.tag}_update"
        self.restarts = False
        """Whether MACE goes on from its own checkpoint."""

    def locks(self) -> tuple[list[Path], list[Path]]:
        """MACE keeps runs of other names and seeds apart in one folder, so each has its own locks."""
        return [], [self._folder / self.tag, self.results]

    def data(self) -> identity.Sets:
        given = vars(self._args)
        heads = ast.literal_eval(given["heads"]) if given["heads"] else {"Default": {}}
        pairs = [
            [head.get(key, given[key]) for key in ("train_file", "valid_file")] for head in heads.values()
        ]
        sets: dict[str, dict[str, list[Path]]] = {identity.TRAINING: {}, identity.VALIDATION: {}}
        for train, valid in [*pairs, (given["pt_train_file"], given["pt_valid_file"])]:
            for use, named in zip(
                sets, (train, valid or train), strict=True
            ):  # else some frames are set aside
                for name in named if isinstance(named, list) else [named] if named else []:
                    found = [name] if Path(name).exists() else sorted(glob.glob(name))
                    sets[use] |= {each: identity.files_in(Path(each)) for each in found}
        return sets

    def _states(self) -> dict[int, Path]:
        return files.numbered(self._prefix, _SUFFIX)

    def checkpoints(self) -> list[Path]:
        return [*self._states().values()]

    def read(self, path: Path) -> Saved:
        (progress, _), epochs = state.read(path), self._args.max_num_epochs
        state.require_recipe(self._recipe, progress.recipe, path)
        finished = progress.finished >= epochs and (self._folder / f"{self.tag}.model").is_file()
        if progress.epoch >= epochs and not finished:
            raise ConfigError(
                f"--max_num_epochs is {epochs}, but {path} is in epoch {progress.epoch}. Raise it."
            )
        return Saved(path, progress.counters["updates"], progress.data, finished)

    def epochs(self) -> dict[Path, int]:
        """MACE's own checkpoints."""
        name = re.compile(re.escape(self.tag) + r"_epoch-(\d+)(_swa)?\.pt")
        return {path: int(m[1]) for path in files.listed(self._folder) if (m := name.fullmatch(path.name))}

    def journal(self) -> Path | None:
        return curves.journal_of(self.results)

    def journal_to_write(self) -> Path:
        """`accum.jsonl`, unless another run in the folder has that name."""
        if own := self.journal():
            return own
        with files.writing(path := self.results.with_name(journal.NAME)), suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path
        return self.results.with_name(f"{self.tag}.{journal.NAME}")

    def make_room(self, earlier: files.EarlierRun, position: int | None) -> None:
        files.remove_scratch(self._folder, f"{self.tag}_")
        progress = None if position is None else state.read(self._states()[position])[0]
        old = [path for number, path in self._states().items() if position is None or number > position]
        if self.restarts:  # MACE trains that epoch again and saves over it, and it appends to its results
            epochs = self.epochs()
            earlier.copy(max(epochs, key=epochs.__getitem__))
        else:
            old += [path for path, epoch in self.epochs().items() if not progress or epoch > progress.epoch]
            old += [self.results] * (not progress and self.results.is_file())
        if not progress or progress.finished:
            stems = [self._folder / self.tag, Path(self._args.model_dir) / self._args.name]
            endings = ("", "_stagetwo", "_compiled", "_stagetwo_compiled")
            old += [
                path for stem in stems for end in endings if (path := Path(f"{stem}{end}.model")).is_file()
            ]
        for path in old:
            earlier.move(path)
        if progress:
            self._cut_results(earlier, progress.results)

    def _cut_results(self, earlier: files.EarlierRun, length: int) -> None:
        def stays(line: bytes, _: bool) -> bool:
            nonlocal length
            length -= len(line) + 1
            return length >= 0

        earlier.cut(self.results, stays)

    def save(self, progress: Progress, tensors: dict[str, Any]) -> None:
        progress.results = self.results.stat().st_size if self.results.exists() else 0
        state.write(Path(f"{self._prefix}-{progress.counters['updates']}{_SUFFIX}"), progress, tensors)
        for path in self.checkpoints()[:-_STATES]:
            path.unlink()

    def mark_finished(self) -> None:
        for path in self.checkpoints()[-1:]:
            progress, tensors = state.read(path)
            progress.finished = self._args.max_num_epochs
            state.write(path, progress, tensors)


def save_model(model: Any, path: Path | str) -> None:
    """Stands in for `torch.save` where MACE writes its final models."""
    files.save(Path(path), partial(torch.save, model))


def save_checkpoint(io: Any, writes: bool, checkpoint: Any, epochs: int, keep_last: bool = False) -> None:
    """Stands in for the `save` of MACE's `CheckpointIO`. Unless it `writes`, it only notes the name."""
    old, path = io.old_path, Path(io.directory) / patches.CHECKPOINT_NAME.original(io)(epochs, io.swa_start)
    io.old_path = str(path)
    if writes:
        files.save(path, partial(torch.save, checkpoint))
        if old and Path(old) != path and not (io.keep or keep_last):
            Path(old).unlink(missing_ok=True)
