"""One run at a time writes to a folder. The system frees the lock when its process ends, in whatever way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .. import ConfigError

NAME = ".accum.lock"


def in_use(place: Path) -> ConfigError:
    return ConfigError(
        f"{place.absolute()} is in use by another run, so nothing was changed. Wait for that run or stop it, "
        "or give this one a folder of its own."
    )


def paths(folders: Iterable[Path], single: Iterable[Path]) -> dict[Path, Path]:
    """The lock files, each with what it guards. A log has its own, since runs may share a folder for logs."""
    locks = {folder.resolve() / NAME: folder for folder in folders}
    return locks | {f.resolve().with_name(f".{f.name}.lock"): f for f in single if not f.is_char_device()}


@contextmanager
def holding(folders: Iterable[Path], single: Iterable[Path] = ()) -> Iterator[None]:
    """Hold those folders and single files, or raise `ConfigError`. Only rank 0 calls it."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        for path, place in paths(folders, single).items():
            try:
                stack.enter_context(FileLock(path, timeout=0))
            except Timeout:
                raise in_use(place) from None
            except OSError as error:
                raise ConfigError(
                    f"{path} cannot be locked: {error.strerror or error}. Run in a folder that you may write "
                    "to, on a file system with locks."
                ) from error
        yield
