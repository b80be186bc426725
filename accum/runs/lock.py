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


def of(log: Path) -> Path:
    return log.resolve().with_name(f".{log.name}.lock")


@contextmanager
def holding(folders: Iterable[Path], logs: Iterable[Path] = ()) -> Iterator[None]:
    """Only rank 0 calls it. A log is locked by itself, since runs may share a folder for their logs."""
    from filelock import FileLock, Timeout

    locks = {folder.resolve() / NAME: folder for folder in folders}
    locks |= {of(log): log for log in logs if not log.is_char_device()}
    with ExitStack() as stack:
        for path, place in locks.items():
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
