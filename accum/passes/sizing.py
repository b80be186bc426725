"""How much of the limit each frame takes.

Memory follows atoms, edges and angles, in a proportion that differs from model to model. Whatever it is, a
frame with no more than x times the atoms, the edges and the angles of a measured sample takes no more than x
times its memory. So each sample gives a bound, and a frame is charged the lowest.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from ..plan import passes
from .cut_layers import cutting
from .executor import Executor
from .potential import B, Counts, Potential

Floats = NDArray[np.float64]
_FIRST_SAMPLE = 16  # atoms
_DENSER = 1.5  # frames whose densities differ by this factor get samples of their own


def _densities(counts: Counts, densest: bool = False) -> Floats:
    """For each frame: 1, then 1 more than its edges an atom, and likewise its angles.

    With `densest`, as if every atom had the most neighbours that any has.
    """
    densities = np.ones((len(counts.atoms), 3))
    densities[:, 1] += counts.edges / counts.atoms
    if counts.angles is not None:
        densities[:, 2] += counts.angles / counts.atoms
    if densest and counts.most_neighbours is not None:
        factor = np.maximum((counts.most_neighbours + 1) / densities[:, 1], 1)
        densities[:, 1:] *= factor[:, None] ** [1, 2 * (counts.angles is not None)]
    return densities


class Sizer(Generic[B]):
    """Sizes are in atoms: under "auto", in atoms that cost as much as the costliest that were measured.

    With `training`, a sample's pass includes the gradient of the weights.
    """

    def __init__(self, potential: Potential[B], executor: Executor, training: bool) -> None:
        self._potential, self._executor, self._training = potential, executor, training
        self._limit = executor.limit
        self._samples: dict[Hashable, dict[Hashable, Floats]] = defaultdict(dict)
        """By kind of batch and then by the limit's name for the sample, its densities."""

    def sizes(self, batch: B, whole: bool = False) -> Floats:
        """Of each frame. One that will be cut is sized by its densest atoms, which a piece may be made of.

        With `whole`, each has the size of its pass uncut.
        """
        counts, samples = self._potential.counts(batch), self._samples[self._potential.kind(batch)]
        if not samples:
            return counts.atoms.astype(float)
        sizes = counts.atoms * self._bound(_densities(counts), samples)
        if counts.extra_bytes is not None:
            sizes += self._limit.size_of(counts.extra_bytes)
        if sizes.max() > self._limit.fits and not whole:
            dense = counts.atoms * self._bound(_densities(counts, densest=True), samples)
            sizes = np.where(sizes > self._limit.fits, np.maximum(sizes, dense), sizes)
        return sizes

    def _bound(self, densities: Floats, samples: dict[Hashable, Floats]) -> Floats:
        bounds = [(densities / own).max(1) * self._limit.relative_cost(name) for name, own in samples.items()]
        return bounds[0] if len(bounds) == 1 else np.min(bounds, axis=0)

    def measure(self, batches: Sequence[B], paused: Callable[[], AbstractContextManager[Any]]) -> None:
        """Under "auto", take a sample if these batches may need to be cut, and none is like their frames.

        Inside `paused()`, gradients may be computed and are then dropped.
        """
        if not self._limit.auto:
            return
        by_kind: dict[Hashable, list[B]] = defaultdict(list)
        for batch in batches:
            by_kind[self._potential.kind(batch)].append(batch)
        for kind, own in by_kind.items():
            sizes = [self.sizes(batch) for batch in own]
            needed = float(sum(each.sum() for each in sizes))
            if self._samples[kind] and needed <= self._limit.best:
                continue
            at = max(range(len(own)), key=lambda at: sizes[at].max())
            batch, frame = own[at], int(sizes[at].argmax())
            densities = _densities(self._potential.counts(batch))[frame]
            name = kind, *(round(math.log(each, _DENSER)) for each in densities)
            trial = partial(self._trial, batch, frame, name, paused)
            self._executor.size_up(trial, _FIRST_SAMPLE, needed, kind=name)

    def _trial(
        self,
        batch: B,
        frame: int,
        name: Hashable,
        paused: Callable[[], AbstractContextManager[Any]],
        most: float,
    ) -> float:
        """One pass of about `most` atoms at that frame, which leaves no trace. Returns its atoms."""
        potential, framework = self._potential, self._potential.framework
        atoms, most = potential.counts(batch).atoms, max(int(most), 2)
        if atoms[frame] > most:
            sample = potential.sample(batch, frame, most)
        else:
            sample = potential.take(batch, next(at for at in passes.cut(atoms, most) if frame < at.stop))
        counts, rewind = potential.counts(sample), framework.random_state()
        total = int(counts.atoms.sum())
        # A trainer that can take no part of a frame gives the whole one.
        layers = potential.layers(sample) if total > 4 * most else ()
        size = most if layers else total
        whole = total > most and not layers
        self._executor.starting(size, too_large(potential, batch, frame, False) if whole else "")
        try:
            with paused(), potential.measuring():
                with cutting(layers, most):
                    outputs = potential.predict(sample).values()
                roots = [framework.double((v * v).sum()) for v in outputs if framework.has_graph(v)]
                if self._training and roots:
                    sum(roots[1:], roots[0]).backward()
        finally:
            rewind()
        self._samples[potential.kind(batch)][name] = counts.atoms @ _densities(counts) / total
        return size


def too_large(potential: Potential[B], batch: B, frame: int, is_cut: bool) -> str:
    """The message for a frame that runs out of memory in the smallest passes that there are."""
    how = "even in pieces" if is_cut else "and this model cannot be cut"
    return (
        f"{potential.describe(batch, frame)} does not fit in memory, {how}. Use a smaller model or cutoff, "
        "or a device with more memory."
    )
