"""While MACE reads the data and builds the model, nothing is written, and a failure is bad input."""

from __future__ import annotations

import io
import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import IO, Any

from .. import AccumError, ConfigError
from ..errors import says_out_of_memory
from ..runs import files
from . import patches


class Preparation:
    """`batch_flag` is what the user calls the batch size."""

    def __init__(self, batch_flag: str) -> None:
        self._batch_flag, self._over = batch_flag, False
        self._held, self._writes = ExitStack(), list[Callable[[], object]]()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around MACE's `run`."""
        try:
            with self._held as held:
                held.enter_context(patches.SETUP_LOGGER.wrap(self._log))
                held.enter_context(patches.OPEN.replace(self._open))
                yield
        except Exception as error:
            if self._over or isinstance(error, AccumError) or says_out_of_memory(error):
                raise
            logging.debug("MACE's traceback:", exc_info=True)
            places = [
                f.name for f in traceback.extract_tb(error.__traceback__) if "mace" in Path(f.filename).parts
            ]
            cause = " ".join(str(error).split()).replace("--batch_size", self._batch_flag)
            raise ConfigError(
                f"MACE cannot set this run up: {cause:.600} ({type(error).__name__} in {places[-1]}). "
                "Check the flags and the data; --log_level DEBUG shows the traceback."
            ) from error

    def end(self, writes: bool = True) -> None:
        """The flags and the data are good. Write what was held back."""
        self._over = True
        self._held.close()
        while self._writes and writes:
            self._writes.pop(0)()

    def _log(self, stock: Callable[..., None], directory: str, **options: Any) -> None:
        root, early = logging.getLogger(), BufferingHandler(capacity=1 << 30)
        stock(directory=None, **options)
        root.addHandler(early)
        records = early.buffer
        self._held.callback(root.removeHandler, early)

        def open_files() -> None:
            before = list(root.handlers)
            with files.writing(directory):
                stock(directory=directory, **options)
            for handler in [each for each in root.handlers if each not in before]:
                if not isinstance(handler, logging.FileHandler):  # the console's, a second time
                    root.removeHandler(handler)
                    continue
                for record in records:
                    if record.levelno >= handler.level:
                        handler.handle(record)

        self._writes.append(open_files)

    @contextmanager
    def _open(self, path: str, mode: str = "r", **options: Any) -> Iterator[IO[Any]]:
        """MACE lists the frames that it sets aside for validation."""
        if mode != "w":
            with open(path, mode, **options) as file:
                yield file
            return
        yield (text := io.StringIO())

        def write() -> None:
            with files.writing(path):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).write_text(text.getvalue(), **options)

        self._writes.append(write)
