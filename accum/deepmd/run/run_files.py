"""Where a run of DeePMD-kit has its files, and which of them a start would overwrite."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...runs import files, identity
from ...runs.folder import RunFiles, Saved
from .. import curves
from ..input.outputs import Outputs
from ..input.settings import length_of
from ..internals import POINTER
from ..trainers import Variant
from . import checkpoints, finite

_ROW = re.compile(rb"\s*(\d+)\s")


class DeepmdFiles(RunFiles):
    """`training` is that section of the input, with its defaults."""

    how_to_train_on = "Raise numb_steps"

    def __init__(
        self, variant: Variant, outputs: Outputs, training: Mapping[str, Any], step_unit: str
    ) -> None:
        self._variant, self.outputs, self._training, self._step_unit = variant, outputs, training, step_unit
        self.restart: str | None = None
        self.weights: str | None = None
        """These two are the checkpoints that the trainer was built from, to go on or only for the weights."""
        self._to_delete: list[Path] = []

    def locks(self) -> tuple[list[Path], list[Path]]:
        outputs = self.outputs
        return [outputs.prefix.parent, outputs.folder], [outputs.curve] * outputs.displays

    def data(self) -> identity.Sets:
        tasks = self._training.get("data_dict") or {"": self._training}
        return {
            f"{task} {use}".strip(): dict(self._systems(section.get(f"{use}_data") or {}))
            for task, section in tasks.items()
            for use in (identity.TRAINING, identity.VALIDATION)
        }

    def _systems(self, section: Mapping[str, Any]) -> Iterator[tuple[str, list[Path]]]:
        from deepmd.utils.data_system import process_systems

        given = section.get("systems") or []
        for name in [given] if isinstance(given, str) else given:
            if (path := Path(name.split("#")[0])).is_file() or self._variant.setup.is_database(name):
                yield str(path), identity.files_in(path)
            elif path.is_dir():
                for system in map(Path, process_systems(name, section.get("rglob_patterns"))):
                    found = [*system.glob("type*.raw"), *system.glob("nopbc"), *system.glob("set.*/*.npy")]
                    yield str(system), sorted(found)

    def checkpoints(self) -> list[Path]:
        bare = self.outputs.link(self.outputs.prefix)
        copied = [bare] * (
            bare.is_file() and not bare.is_symlink()
        )  # a copy of a run has a file for the link
        return [*copied, *self.outputs.checkpoints(self.outputs.prefix).values()]

    def read(self, path: Path) -> Saved:
        """Its content is the whole checkpoint."""
        framework = self._variant.framework
        checkpoint = checkpoints.read(framework, path)
        if "optimizer" not in checkpoint:
            raise files.Damaged(f"{path} has no optimizer's state.")
        if name := finite.first_bad(framework, checkpoint["model"]):
            raise files.Damaged(f"In {path}, {name} is not finite.")
        own, number = checkpoints.own_part(checkpoint, path, self._step_unit), self.outputs.number_of(path)
        position = own.get("position", number) or 0
        return Saved(
            path, position, own.get("contents"), self._is_finished(own, position, number), checkpoint
        )

    def _is_finished(self, own: Mapping[str, Any], position: int, number: int | None) -> bool:
        """Whether the run has ended and its last save is whole. A kill may come between that save's files."""
        outputs, end = self.outputs, self._training.get("numb_steps")
        is_short = position < end if end is not None else own.get("done") != length_of(self._training)
        if is_short or own.get("bias_due"):
            return False
        return number is None or all(
            outputs.link(prefix).is_file()
            and number == max(newest := outputs.checkpoints(prefix), default=None)
            and (not outputs.link(prefix).is_symlink() or outputs.link(prefix).samefile(newest[number]))
            for prefix in outputs.prefixes[: 1 + outputs.averages]
        )

    def journal(self) -> Path | None:
        return curves.journal_of(self.outputs.curve) if self.outputs.displays else None

    def make_room(self, earlier: files.EarlierRun, position: int | None) -> None:
        def stays(line: bytes, is_whole: bool) -> bool:
            row = _ROW.match(line)
            return position is not None and (int(row[1]) <= position if row else is_whole)

        outputs, own = self.outputs, self.outputs.number_of(self.restart)
        with files.writing(outputs.folder):
            outputs.prefix.parent.mkdir(parents=True, exist_ok=True)
            for prefix in outputs.prefixes:
                self._clear_checkpoints(earlier, prefix, own)
            old, new = curves.find_journal(outputs.curve), curves.journal_of(outputs.curve)
            if outputs.displays and old and old != new and position is not None:  # the name that it once had
                with files.replacing(new) as scratch:
                    scratch.write_bytes(old.read_bytes())
            for table in [*[outputs.curve] * outputs.displays, *outputs.tables]:
                earlier.cut(table, stays)

    def has_saved(self, position: int) -> None:
        """Delete the checkpoint that the run started from, which has a copy, now that the run has its own."""
        for path in self._to_delete:
            if not path.stem.endswith(f"-{position}"):
                path.unlink(missing_ok=True)
        self._to_delete = []

    def _is_source(self, path: Path) -> bool:
        source = self.restart or self.weights
        return bool(source) and Path(source or "").exists() and path.samefile(source or "")

    def _clear_checkpoints(self, earlier: files.EarlierRun, prefix: Path, own: int | None) -> None:
        """Move checkpoints aside, but for those up to `own`, which are this run's past."""
        outputs, link = self.outputs, self.outputs.link(prefix)
        files.remove_scratch(outputs.folder, f"{prefix.name}-")
        every = outputs.checkpoints(prefix)
        past = [path for number, path in every.items() if own is not None and number <= own]
        others = [path for path in every.values() if path not in past]
        pointer = POINTER if prefix == outputs.prefix else None
        if link.is_file() and not link.is_symlink():
            earlier.copy(link) if past or self._is_source(link) else earlier.move(link)
        # The same command must work again if it is killed before its first save.
        sources = [path for path in others if self._is_source(path)]
        self._to_delete += sources
        # The oldest first, so that a kill in between leaves --resume the newest.
        kept = [earlier.copy(path) if path in sources else earlier.move(path) for path in others]
        if kept and not (beside := kept[-1].with_name(link.name)).exists():
            files.link(beside, kept[-1])
        if stays := (past or sources):
            files.publish(stays[-1], prefix, pointer)
        elif kept:
            if link.is_symlink() and not link.exists():
                link.unlink()
            if pointer and pointer.is_file() and Path(pointer.read_text().strip()) in others:
                pointer.unlink()
