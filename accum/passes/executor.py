"""Keeps passes within memory: it measures before it allocates, and tries again if that was not enough."""

from __future__ import annotations

import gc
import logging
import math
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from ..backends.base import Device
from ..errors import AccumError, says_out_of_memory
from ..plan.limit import Cost, Limit
from .heap import Ceiling, Heap, keep_freed_pages
from .measuring import check_budget, cost_of, most_held, peak, room_of

log = logging.getLogger("accum")

T = TypeVar("T")
_TRIALS, _GROWTH = 3, 8
_RECORD = 1.25  # a real pass is measured if it is so many times as large as any that was measured before


class Executor:
    """For one model. `given` is the user's limit, and `setting` its name in messages.

    `readers` is how many processes this rank will fork to read its data.
    """

    def __init__(self, device: Device, given: float | str | None, setting: str, readers: int = 0) -> None:
        self.limit = Limit(given)
        self._device, self._setting, self._readers = device, setting, readers
        self._running: tuple[float, str] | None = None
        self._heap: Heap | None = None
        self._ceiling = Ceiling()
        self._peak = 0
        self._untended = 0.0  # the sizes of the passes since the heap was last looked at
        # For each kind of pass: the largest item, and the largest pass, that its trials stand for.
        self._covered: dict[Hashable, tuple[float, float]] = {}
        self._largest_measured = 0.0
        self._measured_on_host = True  # asking the device at each pass would go through all the weights
        self._watching = ExitStack()  # open while a real pass is measured
        self._guarding = ExitStack()  # open from a large pass on the host to the end of its `run`
        self._tell_of_spare: Callable[[], None] | None = None
        self.is_above_estimate = False
        """Whether the running pass takes more than its size says, because one like it had room to spare."""
        self.has_misjudged = False
        """Whether a pass that was expected to fit has run out of memory."""

    def size_up(
        self,
        trial: Callable[[float], float],
        first: float,
        needed: float,
        item: float = 0,
        kind: Hashable = None,
    ) -> None:
        """Under "auto", find the limit, unless it is known well enough for a pass of size `needed`.

        `trial(most)` runs a pass of about that size, forward and backward, leaves no trace of it, and
        returns its true size. The first is of size `first`. Where an item may cost more than in proportion
        to its size, the trials hold the largest at hand, and `item` is its size. Each `kind` of pass,
        such as a task's, has its own trials.
        """
        limit, device = self.limit, self._device
        if not limit.auto or not needed:
            return
        largest, covered = self._covered.get(kind, (0, 0))
        if item <= 1.5 * largest and needed <= covered:
            return
        if not self._covered:
            check_budget(device)
        most = first
        for turn in range(_TRIALS):  # the first also pays for all that is set up once
            cost = self.run(partial(self._try, trial, most))
            room = room_of(device, self._readers)
            limit.learn(cost, room, device.weight_bytes(), device.on_host, device.threads(), kind)
            self._largest_measured = max(self._largest_measured, cost.size)
            covered = limit.estimate if cost.elements else limit.best  # which is then measured too
            most = max(cost.size, min(_GROWTH * cost.size, limit.best / 2))
            if needed <= covered or (turn and most < 2 * cost.size):
                break
        self._measured_on_host = device.on_host
        if device.on_host:
            self._ceiling.place(room.bytes, device.threads())
            keep_freed_pages(room.bytes)
        self._covered[kind] = max(item, largest), covered if needed <= covered else math.inf

    def _try(self, trial: Callable[[float], float], most: float) -> Cost:
        self.peak()  # before the trial resets a GPU's mark
        self._largest_measured, largest = math.inf, self._largest_measured  # a trial is no real pass
        try:
            return cost_of(self._device, partial(trial, min(most, self.limit.fits)))
        finally:
            self._largest_measured = largest

    def peak(self) -> int:
        """The most bytes that this process has held where the model runs."""
        self._peak = max(self._peak, most_held(self._device))
        return self._peak

    def describe(self, unit: str) -> str:
        """The limit, for a run's opening line."""
        limit = self.limit
        if math.isinf(limit.estimate):
            return f"no limit of {unit} in a pass"
        about = "room for about" if limit.recovers else "at most"
        text = f"{about} {max(int(limit.estimate), 1)} {unit} in a pass"
        if limit.room:
            text += f" ({max(limit.room.bytes, 0) / 1e6:.0f} MB left of {limit.room.bound})"
        return text

    def starting(self, size: float, least: str = "", whole: bool = True) -> None:
        """A pass of this size begins, and is blamed for any lack of memory until the next or `finished()`.

        If it cannot be made smaller, `least` is the message for that. It is not `whole` if `size` is only
        that of the pieces in which its layers run.
        """
        self._watching.close()
        self._running, self.is_above_estimate, limit = (size, least), False, self.limit
        if whole and limit.room and size > _RECORD * self._largest_measured and not self._measured_on_host:
            self._watch(size)
        self._untended += size
        if self._untended >= limit.estimate / 2:  # passes far below the limit would only be slowed by it
            self._heap, self._untended = self._heap or Heap(), 0.0
            self._heap.between_passes()
        if self._measured_on_host and size >= limit.estimate / 2:
            self._guarding.enter_context(self._ceiling.guarding())

    def _watch(self, size: float) -> None:
        """Correct the limit by what this pass takes. Reading the allocator's mark does not wait for a GPU."""
        self.peak()
        added = self._watching.enter_context(self._device.peak())

        def correct() -> None:
            if self._running is not None and (taken := added()):  # else the pass has failed, or is unseen
                self._largest_measured = size
                self.limit.correct(size, taken)

        self._watching.callback(correct)

    def free_bytes(self, roughly: bool) -> float:
        """What the pass that is starting may take, whatever its size. `roughly` may be a few percent off."""
        if not self._device.on_host:
            return room_of(self._device, self._readers).bytes
        gaps = self._ceiling.gaps(may_stay=roughly)
        room = room_of(self._device, self._readers).bytes + gaps
        self._ceiling.place(room, self._device.threads(), gaps)
        self._guarding.enter_context(self._ceiling.guarding())
        return room

    def measure_spare(self, room: float, note: Callable[[float], None]) -> None:
        """Measure the pass that is starting, for which so many bytes are free.

        If it is then `trained`, `note` gets the size that would have fitted beside it.
        """
        self.peak()
        added = self._watching.enter_context(peak(self._device))
        self._tell_of_spare = lambda: note(self.limit.spare(room, added(), self._device.weight_bytes()))
        self._watching.callback(setattr, self, "_tell_of_spare", None)

    def trained(self, loss: Any = None) -> None:
        """The pass has gone on to the weights' gradient, unless it was left out for a `loss` not finite."""
        if self._tell_of_spare and (loss is None or math.isfinite(loss.item())):
            self._tell_of_spare()

    def finished(self) -> None:
        self._watching.close()
        self._running = None

    def _give_up_pass(self) -> tuple[float, str] | None:
        """Stop measuring the running pass, learn nothing from it, and return what `starting` was told."""
        running, self._running = self._running, None
        self._watching.close()
        return running

    def run(self, work: Callable[[], T], undo: Callable[[], object] = lambda: None) -> T:
        """`work()`, which plans by `limit`. When memory runs out: a lower limit, `undo()`, and again."""
        while True:
            self._give_up_pass()
            try:
                with self._guarding:
                    return work()
            except BaseException as error:
                running = self._give_up_pass()
                if running is None or not isinstance(error, Exception) or not says_out_of_memory(error):
                    raise
                size, least = running
                if least:
                    raise AccumError(least) from error
                if self.limit.off or size / 2 >= self.limit.fits:
                    raise
            # Outside the handler, so that the traceback no longer holds the failed pass's tensors.
            self.has_misjudged |= self.is_above_estimate or size <= self.limit.estimate
            if not self.is_above_estimate:  # such a pass is smaller next time, under the same limit
                self.limit.ran_out(size)
            log.warning(
                "accum: a pass of size %d ran out of memory; going on with %s %d.",
                size,
                self._setting,
                max(self.limit.estimate, 1),
            )
            undo()
            self.release()

    def release(self) -> None:
        """Free what a pass that has failed still holds."""
        self._device.release()  # after which the graph may be garbage
        gc.collect()
        self._device.release()
