"""Writing that a kill cannot spoil, that names its failures, and that keeps what it would destroy."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .. import AccumError



@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AccumError(
            f"{path} cannot be written: {error.strerror or error}. Check the disk's space, quota and "
            "permissions, then go on with --resume."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write to. What is there at the end takes the place of `path`, in one move."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            scratch.unlink(missing_ok=True)
            yield scratch
            if not scratch.is_symlink():
                with scratch.open("rb+") as file:
                    os.fsync(file.fileno())
            scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


def link(name: Path, target: Path) -> None:
    with replacing(name) as scratch:
        if os.name == "nt":  # where links need a privilege
            shutil.copyfile(target, scratch)
        else:
            scratch.symlink_to(os.path.relpath(target.resolve(), name.parent.resolve()))


def publish(checkpoint: Path, prefix: Path | str, pointer: Path | None) -> None:
    """Make `checkpoint` the one that the bare prefix and the `pointer` file name."""
    link(Path(f"{prefix}{checkpoint.suffix}"), checkpoint)
    if pointer is not None:
        with replacing(pointer) as scratch:
            scratch.write_text(str(checkpoint))


def numbered(prefix: Path, suffix: str) -> dict[int, Path]:
    """The files `PREFIX-N.SUFFIX`, by rising N."""
    start, found = f"{prefix.name}-", {}
    for path in prefix.parent.glob(f"*{suffix}"):
        number = path.stem.removeprefix(start)
        if path.name.startswith(start) and number.isdecimal() and not path.is_symlink():
            found[int(number)] = path
    return dict(sorted(found.items()))


class Attic:
    """Keeps files in a new folder beside them."""

    def __init__(self) -> None:
        self._folders: dict[Path, Path] = {}
        self.kept: list[Path] = []

    def place(self, path: Path) -> Path:
        """Where `path` is to be kept."""
        if path.parent not in self._folders:
            for number in itertools.count(1):
                folder = path.parent / f"earlier-run-{number}"
                with writing(folder), suppress(FileExistsError):
                    folder.mkdir()
                    break
            self._folders[path.parent] = folder
        self.kept.append(self._folders[path.parent] / path.name)
        return self.kept[-1]

    def move(self, path: Path) -> Path:
        with writing(place := self.place(path)):
            return path.rename(place)

    def copy(self, path: Path) -> Path:
        with replacing(place := self.place(path)) as scratch:
            shutil.copy2(path, scratch)
        return place
