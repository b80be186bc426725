"""Knows a run's data by its contents, so that a restart can tell what has changed, wherever the files lie.

Data of up to 256 MB is read whole. Of more, the small files are read whole, and of each large one its size
and blocks at even steps, so that the time does not grow with the data.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import files

TRAINING, VALIDATION = "training", "validation"
Sets = Mapping[str, Mapping[str, Sequence[Path]]]
"""By use, such as `TRAINING`, and then by the name that the user knows, the files of each set of frames."""
_MOST_READ, _BLOCK, _LEAST_BLOCKS = 256 << 20, 4096, 4
_NAMED = 5


class Change(NamedTuple):
    use: str
    name: str
    how: str
    """"has changed", "is new" or "is gone"."""


def files_in(path: Path) -> list[Path]:
    """The file, or all those under the folder but for hidden ones and LMDB's lock."""
    if not path.is_dir():
        return [path]
    found = (each for each in path.rglob("*") if each.is_file() and each.name != "lock.mdb")
    return sorted(each for each in found if not any(p.startswith(".") for p in each.relative_to(path).parts))


def _share(sizes: list[int]) -> int:
    """The bytes to read of each file at most, so that all together come to `_MOST_READ`."""
    left = _MOST_READ
    for done, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - done) > left:
            return max(left // (len(sizes) - done), _LEAST_BLOCKS * _BLOCK)
        left -= size
    return _MOST_READ


def _digest(paths: Sequence[Path], share: int) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with files.reading(path), path.open("rb", buffering=0) as file:
            size = path.stat().st_size
            digest.update(f"{path.name if len(paths) > 1 else ''} {size} ".encode(errors="replace"))
            length = 1 << 20 if size <= share else max(_BLOCK, share >> 10)
            if size <= share:
                starts: Sequence[int] = range(0, size, length)
            else:
                starts = [(size - length) * i // (share // length - 1) for i in range(share // length)]
            for start in starts:
                file.seek(start)
                digest.update(file.read(length))
    return digest.hexdigest()[:24]


class Identity:
    """Of the data as it is now. Each file is read at most once for each size of sample."""

    def __init__(self, sets: Sets) -> None:
        self._sets = sets
        self._digests: dict[int, dict[str, dict[str, str]]] = {}
        paths = {path for named in sets.values() for own in named.values() for path in own}
        with files.reading("The data"):
            self._own_share = _share([path.stat().st_size for path in paths])

    def _of(self, share: int) -> dict[str, dict[str, str]]:
        if share not in self._digests:
            self._digests[share] = {
                use: {name: _digest(paths, share) for name, paths in named.items()}
                for use, named in self._sets.items()
            }
        return self._digests[share]

    def state(self) -> dict[str, Any]:
        """What a checkpoint stores."""
        return {"share": self._own_share, "digests": self._of(self._own_share)}

    def changes(self, saved: Mapping[str, Any] | None) -> list[Change]:
        """Since `saved`, an earlier `state()`. A set that was only moved or renamed is no change."""
        if not saved:
            return []
        now, then, found = self._of(int(saved["share"])), saved["digests"], []
        for use in dict.fromkeys([*now, *then]):
            new, gone = (
                _unmatched(now.get(use, {}), then.get(use, {})),
                _unmatched(then.get(use, {}), now.get(use, {})),
            )
            old_names = {Path(name).name for name in gone}
            found += [
                Change(use, name, "has changed" if Path(name).name in old_names else "is new") for name in new
            ]
            new_names = {Path(name).name for name in new}
            found += [Change(use, name, "is gone") for name in gone if Path(name).name not in new_names]
        return found


def _unmatched(these: Mapping[str, str], those: Mapping[str, str]) -> list[str]:
    """The names among `these` whose contents `those` lack."""
    same = {name for name, digest in these.items() if those.get(name) == digest}
    left, names = Counter(digest for name, digest in those.items() if name not in same), []
    for name in (name for name in these if name not in same):
        left[these[name]] -= 1
        names += [name] * (left[these[name]] < 0)
    return names


def in_words(changes: Sequence[Change]) -> str:
    named = "; ".join(f"the {use} set {name} {how}" for use, name, how in changes[:_NAMED])
    return named + f"; and {len(changes) - _NAMED} more" * (len(changes) > _NAMED)


def affect_validation(changes: Sequence[Change]) -> bool:
    """Whether a best validation loss from before them has lost its meaning."""
    return any(change.use.endswith(VALIDATION) for change in changes)
