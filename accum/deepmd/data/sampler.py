"""The run's one sequence of batches. Batch n is a function of the seed, the data and n, and reads nothing.

A batch draws its task, then one of that task's pools of frames, and takes the next frames of that pool's
shuffle. So it needs to know how often that pool was drawn before. `_Draws` finds that without making the
earlier draws.
"""

from __future__ import annotations

import bisect
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .batch import Frame

_BLOCK = 1 << 16
Key = tuple[object, ...]
Numbers = NDArray[np.integer[Any]]


class BatchSpec(NamedTuple):
    """The frames of a batch that has not been read. Any subset of them can be read in its place."""

    task: str
    training: bool
    """Whether the frames are of the training data, or of the validation data."""
    frames: tuple[Frame, ...]
    seed: int
    """The seed for whatever its pass draws at random."""


class FramePool:
    """A set of frames, such as a system, that are all sampled once before any is sampled again.

    Each pass over it shuffles each of `runs`, lays them end to end, and cuts each stretch `(frames, batch
    size)` of the result into batches. The last batch of a stretch may be short.
    """

    def __init__(self, runs: Sequence[range | Numbers], stretches: Sequence[tuple[int, int]]) -> None:
        self.runs, self.stretches = runs, stretches
        self._frames_before = [0, *accumulate(frames for frames, _ in stretches)]
        self._batches_before = [0, *accumulate(-(-frames // size) for frames, size in stretches)]
        self.frames, self.batches = self._frames_before[-1], self._batches_before[-1]

    def cut(self, batch: int) -> slice:
        """Return where that batch lies among the shuffled frames."""
        at = bisect.bisect_right(self._batches_before, batch) - 1
        size = self.stretches[at][1]
        start = self._frames_before[at] + (batch - self._batches_before[at]) * size
        return slice(start, min(start + size, self._frames_before[at + 1]))


class Source(ABC):
    """One task's training or validation data, divided into pools of frames."""

    names: list[str]
    pools: list[FramePool]
    shares: Sequence[float]
    """The relative chance that a batch is drawn from each pool."""
    epoch: int
    """The number of batches in which every pool that is sampled can be expected to have had a pass."""
    draws = 1
    """The number of draws that are joined into one batch."""
    forkable = True
    """Whether another process may read it."""

    @abstractmethod
    def describe(self, pool: int, numbers: list[int]) -> list[Frame]: ...

    @abstractmethod
    def mean_frames(self, frame: Frame | None, atoms: int, stock_ranks: int = 0) -> float | None:
        """Return the mean number of frames in the batches of a batch's system, or None if it is unknown.

        `frame` is one of the batch's frames, if the loader names them, and `atoms` is the size of its
        largest. `stock_ranks` is given if DeePMD-kit's own loaders, on that many ranks, made the batch.
        """

    @abstractmethod
    def read(self, frames: Sequence[Frame]) -> dict[str, Any]:
        """Read the frames as one batch of NumPy arrays, in the form that the trainer's loader has."""


def _words(*key: object) -> NDArray[np.uint32]:
    text = "\0".join(map(str, key)).encode(errors="replace")
    return np.frombuffer(hashlib.blake2b(text, digest_size=16).digest(), "<u4")


class _Generators:
    """Gives a random generator that is seeded by a key.

    It is a `RandomState`, because NumPy keeps those streams the same in every release.
    """

    def __init__(self) -> None:
        self._generator = np.random.RandomState(0)

    def __call__(self, *key: object) -> np.random.RandomState:
        self._generator.seed(_words(*key))  # far quicker than making one
        return self._generator


class _Draws:
    """A sequence of independent draws among options, in which any draw can be looked up.

    The counts of a block of draws are drawn at once, and the block is those counts in shuffled order.
    """

    def __init__(self, shares: Sequence[float], generators: _Generators, key: Key) -> None:
        weights = np.asarray(shares, np.float64)
        self._options = np.flatnonzero(weights)
        self._chances = weights[self._options] / weights.sum()
        self._generators, self._key = generators, key
        self._block, self._counts = -1, np.zeros(len(self._options), np.int64)  # to the block's end

    def at(self, number: int) -> tuple[int, int]:
        """Return the option that this draw gives, and how many draws before it gave the same."""
        if len(self._options) == 1:
            return int(self._options[0]), number
        block, offset = divmod(number, _BLOCK)
        if block != self._block:
            self._move_to(block)
        return int(self._drawn[offset]), int(self._earlier[offset])

    def _move_to(self, block: int) -> None:
        if block < self._block:
            self._block, self._counts[:] = -1, 0
        while self._block < block:
            self._block += 1
            generator = self._generators(*self._key, self._block)
            counts = generator.multinomial(_BLOCK, self._chances)
            self._counts += counts
        self._drawn = generator.permutation(np.repeat(self._options, counts))
        self._earlier = np.empty(_BLOCK, np.int64)
        in_sorted_order = np.arange(_BLOCK) + np.repeat(self._counts - np.cumsum(counts), counts)
        self._earlier[np.argsort(self._drawn, kind="stable")] = in_sorted_order


class _Shuffle:
    """The order of a pool's frames and batches in one pass over it."""

    def __init__(self, pool: FramePool, number: int, generator: np.random.RandomState) -> None:
        self.number, self._frame_pool = number, pool
        self._frame_numbers, start = np.empty(pool.frames, np.uint32), 0
        for run in pool.runs:
            part = self._frame_numbers[start : start + len(run)]
            part[:] = np.arange(run.start, run.stop, dtype=np.uint32) if isinstance(run, range) else run
            generator.shuffle(part)
            start += len(run)
        self._turns: Numbers | None = None
        if len(pool.stretches) > 1:
            self._turns = np.arange(pool.batches, dtype=np.uint32)
            generator.shuffle(self._turns)

    def batch(self, turn: int) -> list[int]:
        return self._frame_numbers[
            self._frame_pool.cut(turn if self._turns is None else int(self._turns[turn]))
        ].tolist()


class Sampler:
    """Chooses the frames of any batch of a run. It is quickest when it is asked for rising numbers.

    `purpose` tells apart the sequences of one seed, such as those for training and for validation.
    """

    def __init__(
        self, sources: Mapping[str, Source], seed: int, purpose: str, shares: Sequence[float] = (1,)
    ) -> None:
        self._sources, self._tasks = sources, list(sources)
        self._key, self._training, self._generators = (seed, purpose), purpose != "validation", _Generators()
        self._task_draws = _Draws(shares, self._generators, (*self._key, "tasks"))
        self._pool_draws = {  # the order of frames depends on each word of these keys
            task: _Draws(source.shares, self._generators, (*self._key, "decks", task))
            for task, source in sources.items()
        }
        self._passes: dict[tuple[str, int], _Shuffle] = {}

    def spec(self, number: int) -> BatchSpec:
        """Return the run's batch of that number."""
        task, turn = self._task_draws.at(number)
        return self.of_task(self._tasks[task], turn)

    def of_task(self, task: str, turn: int) -> BatchSpec:
        """Return the batch of that number among the batches of `task`."""
        draws, frames = self._sources[task].draws, []
        for draw in range(turn * draws, (turn + 1) * draws):
            frames += self.of_pool(task, *self._pool_draws[task].at(draw))
        return BatchSpec(task, self._training, tuple(frames), int(_words(*self._key, "noise", task, turn)[0]))

    def of_pool(self, task: str, index: int, turn: int) -> list[Frame]:
        """Return the frames of the batch of that number among the batches of one pool."""
        source = self._sources[task]
        number, turn = divmod(turn, source.pools[index].batches)
        if (task, index) not in self._passes or self._passes[task, index].number != number:
            self._passes.pop((task, index), None)  # before the next is made, which may be large
            generator = self._generators(*self._key, "pass", task, index, number)
            self._passes[task, index] = _Shuffle(source.pools[index], number, generator)
        return source.describe(index, self._passes[task, index].batch(turn))


def fingerprint(sources: Mapping[str, Source], shares: Sequence[float]) -> str:
    """Return a hash of the systems' names, and of all but the seed that decides the order of frames."""
    facts: list[object] = [f"{share:.9g}" for share in shares]
    for task, source in sources.items():
        facts += [task, source.draws, *source.names, *(f"{share:.9g}" for share in source.shares)]
        facts += [count for pool in source.pools for stretch in pool.stretches for count in stretch]
    return _words(*facts).tobytes().hex()
