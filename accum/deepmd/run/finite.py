"""Finds NaN and infinity in a model, and the frames that they come from."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ... import NonFiniteError
from ...backends.framework import Framework
from ..data.batch import Frame, LoadedBatch, has_frames
from ..data.sampler import Sampler, Source
from ..input.settings import Settings
from ..internals import log
from ..trainers import Trainer

KEY = "training.accum.nonfinite"
_SEARCH_SECONDS = 60.0
_NAMED = 3


def _array(framework: Framework, value: Any) -> Any:
    """Return `value` as a NumPy array, or None if it is no array of real numbers."""
    array = framework.numpy(value) if isinstance(value, framework.lib.Tensor) else value
    return array if isinstance(array, np.ndarray) and array.dtype.kind == "f" else None


def first_bad(framework: Framework, state: Mapping[str, Any]) -> str | None:
    """Return the name of the first value that is not finite."""
    for name, value in state.items():
        if (array := _array(framework, value)) is not None and not np.isfinite(array).all():
            return name
    return None


def _describe(frame: Frame, name: str) -> str:
    return f"{name} of frame {frame.number} in {frame.path}"


def in_batch(framework: Framework, batch: LoadedBatch) -> Iterator[str]:
    """Describe each array of a batch that is not finite, with its frame if that is known."""
    for name, value in {**batch.inputs, **batch.labels}.items():
        if (array := _array(framework, value)) is None or (good := np.isfinite(array)).all():
            continue
        if len(batch.source) == batch.frames and has_frames(name, array, batch.frames):
            rows = np.flatnonzero(~good.reshape(batch.frames, -1).all(axis=1))
            yield from (_describe(batch.source[row], name) for row in rows)
        elif batch.source:
            numbers = [frame.number for frame in batch.source]
            yield f"{name} of one of the frames {numbers} in {batch.source[0].path}"
        else:
            yield f'{name} of a frame that stock\'s loader does not name (data_order "global" does)'


def _in_sources(framework: Framework, sources: Iterable[Source], seed: int) -> list[str]:
    """Reads the frames in the order in which the statistics took them, until it finds one."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    pools = [
        (source, sampler, index, pool.batches)
        for source in sources
        for sampler in [Sampler({"": source}, seed, "statistics")]
        for index, pool in enumerate(source.pools)
    ]
    for turn in itertools.count():
        if not (pools := [pool for pool in pools if turn < pool[-1]]) or time.monotonic() > deadline:
            break
        frames = [(s, frame) for s, sampler, index, _ in pools for frame in sampler.of_pool("", index, turn)]
        names = [(frame, first_bad(framework, source.read([frame]))) for source, frame in frames]
        if found := [_describe(frame, name) for frame, name in names if name]:
            return found
    return []


def sentence(found: Iterable[str]) -> str:
    """Return a sentence that names the first few of `found`, or nothing if there are none."""
    names = list(dict.fromkeys(found))
    more = f"; and {len(names) - _NAMED} more" * (len(names) > _NAMED)
    return f" Not finite in the data: {'; '.join(names[:_NAMED])}{more}." if names else ""


def bad_start(what: str, framework: Framework, sources: Iterable[Source], seed: int) -> NonFiniteError:
    """Return the error for statistics or a model that are not finite, with the frames behind that."""
    found = sentence(_in_sources(framework, sources, seed))
    advice = (
        " The initial statistics take such frames in, so no setting can leave them out. Mend or remove them"
        if found
        else " Check the data, and any checkpoint that the run starts from"
    )
    return NonFiniteError(f"{what}.{found}{advice}, and delete training.stat_file if there is one.")


def check_start(trainer: Trainer) -> None:
    """Raise `NonFiniteError` if the model is not finite before training. Every rank calls it."""
    held = itertools.chain(trainer.inner.named_parameters(), trainer.inner.named_buffers())
    own = {name: value.to_local() if hasattr(value, "to_local") else value for name, value in held}
    if name := next(filter(None, trainer.framework.gather(first_bad(trainer.framework, own))), None):
        sources = [source for (_, training), source in (trainer.data.sources() or {}).items() if training]
        what = f"The model's {name} is not finite before training"
        raise bad_start(what, trainer.framework, sources, trainer.origin.seed)


class NonFiniteFrames:
    """Names the frames behind what `nonfinite` skips, drops or stops for."""

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._trainer, self._mode = trainer, settings.nonfinite
        self._lenient = settings.nonfinite in ("skip", "drop")
        self._named: dict[str, None] = {}
        self.failure = ""
        """Why the run must stop after this window."""

    def _warn(self, text: str, found: Iterable[str]) -> None:
        if new := [each for each in found if each not in self._named]:
            self._named.update(dict.fromkeys(new))
            log.warning("accum: %s%s", text, sentence(new))

    def _in(self, window: Iterable[LoadedBatch]) -> list[str]:
        return [found for batch in window for found in in_batch(self._trainer.framework, batch)]

    def _of_all_ranks(self, found: list[str]) -> str:
        return sentence(itertools.chain(*self._trainer.framework.gather(found)))

    def trained(self, window: Iterable[LoadedBatch], applied: bool) -> None:
        if not applied or self._mode == "drop":
            self._warn(f'{KEY} "{self._mode}" leaves out training data.', self._in(window))

    def reworded(self, error: NonFiniteError, window: Iterable[LoadedBatch], position: int) -> NonFiniteError:
        """Return the engine's error in the input's terms. Every rank calls it."""
        found = self._of_all_ranks(self._in(window))
        if self._lenient:
            return NonFiniteError(f"{error}{found}")
        return NonFiniteError(
            f"The gradient of the window at {position} is not finite. No weight has changed.{found} "
            + (f'Mend or remove such frames, or set {KEY} to "drop".' if found else "")
            + ("" if found else f'Its data are finite, so lower the rate, or set {KEY} to "skip".')
        )

    def no_update(self, windows: int) -> NonFiniteError:
        """Return the error for a run that skipped all its windows. Every rank calls it."""
        return NonFiniteError(
            f"All {windows} windows were skipped, so nothing was trained and no final model was saved."
            f"{self._of_all_ranks(list(self._named))} Check the data and the rate."
        )

    def admits(self, batch: LoadedBatch, errors: Mapping[str, float]) -> bool:
        """Whether a batch that is not trained on counts in the displayed errors."""
        found = self._in([batch])
        if not found and not np.isnan(errors.get("rmse", 0.0)):
            return True
        found = found or ["the model's prediction for a validation batch"]
        if self._lenient:
            self._warn("a batch is left out of the validation errors.", found)
        else:
            self.failure = (
                f"A validation batch has errors that are not finite.{sentence(found)} Mend or remove such "
                f'frames, or set {KEY} to "skip". The run was saved, and --resume goes on with it.'
            )
        return False
