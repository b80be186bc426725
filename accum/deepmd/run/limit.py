"""`max_atoms`, and how "auto" finds it."""

from __future__ import annotations

from typing import Any

from ... import AccumError
from ..input.settings import Settings
from ..internals import log
from ..trainers import Trainer


class Limit:
    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._trainer, self._given = trainer, settings.max_atoms
        self.auto = settings.max_atoms == "auto"
        self.found: int | None = None
        """What "auto" has come to, once memory has run out."""
        self.running: tuple[int, int] | None = None
        """The frames and the width of the pass that is under way, or was last."""

    @property
    def atoms(self) -> int | None:
        return self._given if isinstance(self._given, int) else self.found

    def restore(self, found: Any) -> None:
        if self.auto and found:
            self.found = int(found)
            log.info("accum: going on with max_atoms %d, as found before the checkpoint.", self.found)

    def share(self) -> None:
        """Take the least that any rank has found. Every rank calls it."""
        if self.auto and self._trainer.ranks > 1:
            self.found = min(filter(None, self._trainer.framework.gather(self.found)), default=None)

    def shrink(self, error: Exception) -> bool:
        """Halve the passes if `error` calls for it."""
        running, self.running = self.running, None
        if running is None or self._given is None or not self._trainer.framework.is_out_of_memory(error):
            return False
        frames, width = running
        if frames == 1:
            raise AccumError(
                f"One frame of {width} atoms does not fit in memory, and a frame cannot be split. "
                "Use a smaller model or cutoff, or a device with more memory."
            ) from error
        if self.auto:
            self.found = (frames + 1) // 2 * width
            log.warning("accum: out of memory on %d frames; going on with max_atoms %d.", frames, self.found)
        return self.auto
