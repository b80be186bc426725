"""Where a run of NequIP has its files. Lightning's own callbacks save its checkpoints."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..runs import files, identity, journal
from ..runs.folder import RunFiles, Saved


def _texts(value: Any) -> Iterator[str]:
    """All the strings in a nested configuration."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple) or type(value).__name__ == "ListConfig":
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)


def _paths_in(config: Any) -> list[str]:
    return [
        text for text in _texts(config) if os.path.isfile(text) or (os.sep in text and os.path.isdir(text))
    ]


def _saved_by(saver: Any, *other_stems: str) -> list[Path]:
    """The files whose names a `ModelCheckpoint`'s `filename` could give."""
    parts = re.split(r"[\w/]*=?\{.*?\}", saver.filename or "{epoch}-{step}")
    stems = "|".join([".+".join(map(re.escape, parts)), *map(re.escape, other_stems)])
    name = re.compile(rf"({stems})(-v\d+)?{re.escape(saver.FILE_EXTENSION)}")
    return [path for path in files.listed(Path(saver.dirpath)) if name.fullmatch(path.name)]


class NequipFiles(RunFiles):
    """The run's folder is that of its first `ModelCheckpoint`, or without one the trainer's own."""

    how_to_resume = "give it +ckpt_path"
    how_to_train_on = "Raise the trainer's max_epochs"

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._savers = [each for each in trainer.checkpoint_callbacks if hasattr(each, "best_k_models")]
        self._folders = [Path(saver.dirpath) for saver in self._savers] or [Path(trainer.default_root_dir)]
        # A model that is built from a checkpoint needs that file again whenever it is loaded.
        sources = [*_paths_in(dict(trainer.lightning_module.hparams)), trainer.ckpt_path]
        self._sources = {Path(path).resolve() for path in sources if path}

    def locks(self) -> tuple[list[Path], list[Path]]:
        return self._folders, []

    def data(self) -> identity.Sets:
        """The files that the data module's configuration names."""
        uses = {identity.TRAINING: "train_dataset_config", identity.VALIDATION: "val_dataset_config"}
        configs = {use: getattr(self._trainer.datamodule, name, None) for use, name in uses.items()}
        return {
            use: {p: identity.files_in(Path(p)) for p in _paths_in(each)} for use, each in configs.items()
        }

    def checkpoints(self) -> list[Path]:
        """The files whose names the trainer's `ModelCheckpoint`s could give."""
        found = {path for saver in self._savers for path in _saved_by(saver, saver.CHECKPOINT_NAME_LAST)}
        return sorted(found, key=lambda path: (path.lstat().st_mtime_ns, path.stem.startswith("last")))

    def read(self, path: Path) -> Saved:
        return self.described(
            path, files.load(path, partial(torch.load, map_location="cpu", weights_only=False))
        )

    def described(self, path: Path, checkpoint: Mapping[str, Any]) -> Saved:
        trainer, updates = self._trainer, checkpoint["global_step"]
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        epochs = loop.get("epoch_progress", {}).get("current", {}).get("processed", 0)
        finished = 0 <= (trainer.max_epochs or -1) <= epochs or 0 <= trainer.max_steps <= updates
        run = checkpoint.get("callbacks", {}).get("Accumulate", {}).get("run") or {}
        return Saved(path, updates, run.get("data"), finished)

    def journal(self) -> Path:
        return self._folders[0] / journal.NAME

    def make_room(self, earlier: files.EarlierRun, position: int | None) -> None:
        """Lightning would leave `last.ckpt` to an earlier run, and give this one's another name."""
        for path in self.checkpoints():
            if position is None or (path.resolve() not in self._sources and self._is_later(path, position)):
                self._keep(earlier, path)

    def _is_later(self, path: Path, position: int) -> bool:
        try:
            return not path.exists() or self.read(path).position > position
        except files.Damaged:
            return True

    def _keep(self, earlier: files.EarlierRun, path: Path) -> None:
        if path.resolve() in self._sources:
            earlier.copy(path)
        else:
            earlier.move(path)

    def forget_best(self, earlier: files.EarlierRun | None) -> None:
        """The validation data has changed. Rank 0 gives `earlier`, which keeps the best checkpoints."""
        trainer = self._trainer
        for saver in (each for each in self._savers if (each.monitor or "").startswith("val")):
            # A checkpoint of another callback's may have been saved just before this one found a new best.
            for path in {*map(Path, saver.best_k_models), *(_saved_by(saver) if saver.filename else ())}:
                if earlier and path.is_file():
                    self._keep(earlier, path)
            saver.best_k_models, saver.best_model_score, saver.kth_value = {}, None, _worst(saver.mode)
            saver.best_model_path = saver.kth_best_model_path = ""
        for stopper in (each for each in trainer.early_stopping_callbacks if each.monitor.startswith("val")):
            stopper.best_score, stopper.wait_count = _worst(stopper.mode), 0
        for config in trainer.lr_scheduler_configs:
            if config.reduce_on_plateau and config.monitor.startswith("val"):
                config.scheduler.best, config.scheduler.num_bad_epochs = config.scheduler.mode_worse, 0


def _worst(mode: str) -> Any:
    return torch.tensor(math.inf if mode == "min" else -math.inf)
