"""The files that a run writes, and whether it can."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ... import ConfigError
from ...runs import files
from ..trainers import Package


def _of_ema(path: Path) -> Path:
    return path.with_stem(f"{path.stem}_ema")


class Outputs:
    """The paths that a run writes, from the sections `training` and `validating` of its input."""

    def __init__(
        self, package: Package, training: Mapping[str, Any], validating: Mapping[str, Any] | None
    ) -> None:
        training = {name: value for name, value in training.items() if name not in package.lacks}
        self._training, self._validating, self.suffix = training, validating or {}, package.suffix
        self.prefix = Path(training.get("save_ckpt", "model.ckpt"))
        if not self.prefix.name:
            raise ConfigError("training.save_ckpt names no file. Give a prefix such as model.ckpt.")
        self.prefixes = [self.prefix, _of_ema(self.prefix)]
        self.averages = bool(training.get("enable_ema"))
        self.folder = Path(training.get("save_dir") or self.prefix.parent)
        self.curve = Path(training.get("disp_file", "lcurve.out"))
        self.displays = bool(training.get("disp_training", True))
        table = Path(self._validating.get("full_val_file") or "val.log")
        flows = {"full_validation": table, "ema_full_validation": _of_ema(table)}
        self.tables = [path for flow, path in flows.items() if self._validating.get(flow)]
        """The logs of full validation."""

    def link(self, prefix: Path) -> Path:
        return Path(f"{prefix}{self.suffix}")

    def checkpoints(self, prefix: Path) -> dict[int, Path]:
        return files.numbered(self.folder / prefix.name, self.suffix)

    def number_of(self, path: Path | str | None) -> int | None:
        """Return the number of the run's own checkpoint that `path` is or links to, if there is one."""
        own = self.checkpoints(self.prefix).items() if path and Path(path).exists() else ()
        return next((number for number, each in own if each.samefile(path or "")), None)

    def check(self, flags: Mapping[str, Any]) -> None:
        """Raise `ConfigError` if an output cannot be written. `flags` are those of the command line."""
        made = {  # their folders are made if need be
            "training.save_ckpt": self.link(self.prefix),
            "training.save_dir": self._training.get("save_dir") and self.folder / self.link(self.prefix).name,
            "--log-path": flags.get("log_path"),
        }
        profiles = self._training.get("profiling") and self._training.get("profiling_file")
        others = {
            "training.disp_file": self.displays and self.curve,
            "training.profiling_file": profiles,
            "validating.full_val_file": self.tables and self.tables[0],
            "--output": flags.get("output"),
        }
        folders = [Path(path).absolute() for path in made.values() if path]
        folders.append(Path(self._validating.get("save_best_dir") or ".").absolute() / "best")
        for key, path in {**made, **others}.items():
            if path and (fault := _fault(Path(path), folders)):
                raise ConfigError(f"{key}: {path} cannot be written, since {fault}")


def _fault(path: Path, made: list[Path]) -> str:
    if os.path.isdir(path):
        return "it is a folder. Name a file."
    if os.path.exists(path):
        return "" if os.access(path, os.W_OK) else "it is read-only. Change that, or name another file."
    nearest = next(folder for folder in path.absolute().parents if os.path.exists(folder))
    if not nearest.is_dir():
        return f"{nearest} is not a folder. Check the path."
    if not os.access(nearest, os.W_OK | os.X_OK):
        return f"{nearest} is read-only. Change that, or name another folder."
    if not path.parent.exists() and not any(path.absolute().parent in other.parents for other in made):
        return f"the folder {path.parent} does not exist. Make it first."
    return ""
