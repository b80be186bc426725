"""Writing that a kill cannot spoil, that names its failures, and that keeps what it would destroy."""

from __future__ import annotations

import io
import itertools
import os
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import AccumError, ConfigError
from ..errors import says_out_of_memory


class Damaged(ConfigError):
    """A file whose bytes were all read, and are no checkpoint. Only such a one may be passed over."""


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be read: {error.strerror or error}. Nothing was changed. Check the disk and the "
            "permissions, then run the same command again."
        ) from error


def load(path: Path, parse: Callable[[Any], Any]) -> Any:
    """`parse` is given the bytes as a file, so that it cannot take a failure to read them for damage."""
    with reading(path):
        data = path.read_bytes()
        try:
            return parse(io.BytesIO(data))
        except OSError:
            raise
        except Exception as error:  # what a damaged pickle or archive raises has no one kind
            if says_out_of_memory(error) or isinstance(error, ImportError) or _is_whole_archive(data):
                cause = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
                raise ConfigError(
                    f"{path} does not load here ({cause}). Check the memory and the installed versions."
                ) from error
            raise Damaged(
                f"{path} does not load: it is cut short, damaged or no checkpoint ({len(data)} bytes)."
            ) from error


def _is_whole_archive(data: bytes) -> bool:
    with suppress(Exception), zipfile.ZipFile(io.BytesIO(data)) as archive:
        return archive.testzip() is None
    return False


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


def listed(folder: Path) -> list[Path]:
    """What is in it. Unlike `glob`, it does not take a folder that cannot be read for an empty one."""
    with reading(folder), suppress(FileNotFoundError, NotADirectoryError):
        return list(folder.iterdir())
    return []


def save(path: Path, write: Callable[[str], object]) -> None:
    """Have a framework's `write` make the file, in one move."""
    with replacing(path) as scratch:
        try:
            write(str(scratch))
        except RuntimeError as error:
            # PyTorch's writer drops the system's reason. One more write brings it out.
            with scratch.open("ab") as file:
                file.write(bytes(1 << 20))
            raise OSError(str(error).splitlines()[0]) from error


class WithSave:
    """Stands in for a framework's module, with another `save`."""

    def __init__(self, library: ModuleType, save: Callable[[Any, Any], None]) -> None:
        self._library, self.save = library, save

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)


def remove_scratch(folder: Path, prefix: str) -> None:
    """Delete what killed saves have left of files whose names begin with `prefix`."""
    for path in listed(folder):
        if path.name.startswith(f".{prefix}") and path.suffix == ".partial":
            path.unlink(missing_ok=True)


def numbered(prefix: Path, suffix: str) -> dict[int, Path]:
    """The files `PREFIX-N.SUFFIX`, by rising N."""
    start, found = f"{prefix.name}-", {}
    for path in (path for path in listed(prefix.parent) if path.suffix == suffix):
        number = path.stem.removeprefix(start)
        if path.name.startswith(start) and number.isdecimal() and not path.is_symlink():
            found[int(number)] = path
    return dict(sorted(found.items()))


class EarlierRun:
    """Keeps the files that a run would destroy, each in a new folder `earlier-run-N` beside it."""

    def __init__(self) -> None:
        self._folders: dict[Path, Path] = {}
        self.kept: list[Path] = []
        self.copies_logs = True
        """Whether `cut` keeps a copy of a log that loses rows."""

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

    def cut(self, log: Path, stays: Callable[[bytes, bool], bool]) -> None:
        """Leave a log with the lines that stay, and keep a copy if a whole one does not.

        `stays` is also told whether the line is known to be whole, by its newline.
        """
        if not log.is_file() or not (text := log.read_bytes()):
            return
        *lines, last = text.split(b"\n")
        stay = [line for line in lines if stays(line, True)]
        if self.copies_logs and (len(stay) < len(lines) or not stay):
            self.copy(log)
        if len(stay) < len(lines) or last:
            stay += [last] * bool(last and stays(last, False))
            with replacing(log.resolve()) as scratch:
                scratch.write_bytes(b"".join(line + b"\n" for line in stay))

    def notice(self, why: str, advice: str = "") -> str:
        """What to tell the user. It is empty if nothing was kept."""
        if not (names := [path.name for path in self.kept]):
            return ""
        folders = " and ".join(dict.fromkeys(str(path.parent) for path in self.kept))
        listing = f"{', '.join(names[:12])}{', ...' * (len(names) > 12)}"
        return f"accum: {why}, which is kept in {folders}: {listing}.{advice}"
