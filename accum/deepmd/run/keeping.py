"""Moves what a run would overwrite or delete out of its way. Only rank 0 does."""

from __future__ import annotations

import glob
import re
from pathlib import Path

from ...runs import files
from .. import curves
from ..input.outputs import Outputs
from ..internals import POINTER, log
from ..trainers import Origin

_ROW = re.compile(rb'\s*(\d+)\s|.*"position": (\d+)\D')


class FolderCleaner:
    """Moves an earlier run's files aside, for a run that goes on from `position` or, with None, starts
    afresh.
    """

    def __init__(self, outputs: Outputs, origin: Origin, position: int | None) -> None:
        self._outputs, self._origin, self._attic, self._position = outputs, origin, origin.attic, position
        self._sources: list[Path] = []

    def make_room(self) -> None:
        outputs = self._outputs
        own = outputs.number_of(self._origin.restart)
        for prefix in outputs.prefixes:
            self._clear_checkpoints(prefix, own)
        if outputs.displays:
            old, new = curves.find_journal(outputs.curve), curves.journal_of(outputs.curve)
            if old not in (None, new) and self._position is not None:  # under the name that it once had
                with files.replacing(new) as scratch:
                    scratch.write_bytes(old.read_bytes() if old else b"")
            self._cut(outputs.curve)
            self._cut(new)
        for table in outputs.tables:
            self._cut(table)
        if notice := self._attic.notice(fresh=self._position is None):
            log.warning(notice)

    def saved(self, position: int) -> None:
        """Delete the checkpoint that the run started from, which has a copy, now that the run has its own."""
        for path in self._sources:
            if not path.stem.endswith(f"-{position}"):
                path.unlink(missing_ok=True)
        self._sources = []

    def _is_source(self, path: Path) -> bool:
        source = self._origin.restart or self._origin.weights
        return bool(source) and Path(source or "").exists() and path.samefile(source or "")

    def _clear_checkpoints(self, prefix: Path, own: int | None) -> None:
        """Move checkpoints aside, but for those up to `own`, which are this run's past."""
        outputs, link = self._outputs, self._outputs.link(prefix)
        for scratch in outputs.folder.glob(f".{glob.escape(prefix.name)}-*.partial"):  # of a killed save
            scratch.unlink(missing_ok=True)
        every = outputs.checkpoints(prefix)
        past = [path for number, path in every.items() if own is not None and number <= own]
        others = [path for path in every.values() if path not in past]
        pointer = POINTER if prefix == outputs.prefix else None
        if link.is_file() and not link.is_symlink():
            self._attic.copy(link) if past or self._is_source(link) else self._attic.move(link)
        # The same command must work again if it is killed before its first save.
        sources = [path for path in others if self._is_source(path)]
        self._sources += sources
        # The oldest first, so that a kill in between leaves --resume the newest.
        kept = [self._attic.copy(path) if path in sources else self._attic.move(path) for path in others]
        if kept and not (beside := kept[-1].with_name(link.name)).exists():
            files.link(beside, kept[-1])
        if stays := (past or sources):
            files.publish(stays[-1], prefix, pointer)
        elif kept:
            if link.is_symlink() and not link.exists():
                link.unlink()
            if pointer and pointer.is_file() and Path(pointer.read_text().strip()) in others:
                pointer.unlink()

    def _cut(self, path: Path) -> None:
        """Leave a log with its rows up to the position."""

        def stays(line: bytes, whole: bool) -> bool:
            row = _ROW.match(line)
            return self._position is not None and (int(row[1] or row[2]) <= self._position if row else whole)

        self._attic.cut(path, stays)
