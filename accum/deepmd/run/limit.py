"""`max_atoms`, and how "auto" finds it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ... import AccumError
from ..input.settings import Settings
from ..internals import log, replaced
from ..trainers import Trainer


class Limit:
    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._trainer, self._given = trainer, settings.max_atoms
        self.auto = settings.max_atoms == "auto"
        self.found: int | None = None
        """What "auto" has come to, once memory has run out."""
        self.running: tuple[int, int] | None = None
        """The frames and the width of the pass that is under way."""
        self._last = 1, 1  # and of the one before
        self._stepped = False

    @property
    def atoms(self) -> int | None:
        return self._given if isinstance(self._given, int) else self.found

    def restore(self, found: Any) -> None:
        if self.auto and found:
            self.found = int(found)
            log.info("accum: going on with max_atoms %d, as found before the checkpoint.", self.found)

    def share(self) -> None:
        """Take the least that any rank has found. Every rank calls it."""
        if self.auto:
            self.found = min(filter(None, self._trainer.framework.gather(self.found)), default=None)

    def finished(self) -> None:
        """The pass is over, so running out of memory from here on is not its doing."""
        self._last, self.running = self.running or self._last, None

    def _halve(self, frames: int, width: int, where: str) -> None:
        self.found = (frames + 1) // 2 * width
        log.warning("accum: out of memory %s; going on with max_atoms %d.", where, self.found)

    @contextmanager
    def guarding_the_update(self) -> Iterator[None]:
        """The run's first update allocates the optimizer's state. Under "auto" it gets a second try."""
        trainer = self._trainer
        if self._stepped or not self.auto or trainer.zero_stage:  # a sharded step has collectives
            yield
            return
        step, framework = trainer.optimizer.step, trainer.framework

        def careful_step(*args: Any, **kwargs: Any) -> Any:
            self._stepped, undo = (
                True,
                framework.before_step(trainer.optimizer, list(trainer.inner.parameters())),
            )
            for second_try in (False, True):
                try:
                    return step(*args, **kwargs)
                except Exception as error:
                    if not framework.is_out_of_memory(error):
                        raise
                    if second_try or not undo():
                        raise AccumError(
                            "The optimizer's state does not fit in memory, whatever max_atoms is. Use a "
                            "smaller model, zero_stage, or a device with more memory."
                        ) from error
                framework.free_memory()
                self._halve(*self._last, "in the update")

        with replaced(trainer.optimizer, step=careful_step):
            yield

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
            self._halve(frames, width, f"on {frames} frames")
        return self.auto
