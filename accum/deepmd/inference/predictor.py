"""Gives a DeePMD-kit model's outputs for any number of frames of any size, as arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...passes.runner import Runner
from ...runs import progress
from ..internals import log
from .potential import Array, Arrays, Frames, ModelPotential, Request

_SEARCHED_AT_ONCE = 4096  # atoms, unless a pass holds more
# Of the cutoff: how far atoms may move before their neighbours are counted again. That cannot raise their
# density by more than the limit leaves room for.
_SLACK = 0.1


def arrays_of(coord: Array, atype: Array, **others: Array | None) -> Arrays:
    """DeePMD-kit's inputs in the shapes that `Frames` holds. Those that are None are left out."""
    width = np.shape(atype)[-1]
    coord = np.reshape(coord, [-1, width, 3])
    count = len(coord)
    arrays = {"coord": coord, "atype": np.broadcast_to(atype, [count, width]).copy()}
    shapes = {"box": [count, 3, 3], "fparam": [count, -1], "aparam": [count, width, -1], "spin": coord.shape}
    for name, value in others.items():
        if name == "charge_spin" and value is not None:  # one pair may stand for all the frames
            arrays[name] = np.broadcast_to(np.reshape(value, [-1, 2]), [count, 2]).astype(float)
        elif value is not None:
            arrays[name] = np.reshape(value, shapes[name])
    return arrays


class Predictor:
    """`setting` is what the user calls `max_atoms`. With `one_fparam`, a pass takes one frame's `fparam`."""

    def __init__(
        self,
        potential: ModelPotential,
        max_atoms: int | str | None,
        setting: str,
        shows_progress: bool,
        one_fparam: bool = False,
    ) -> None:
        self.potential, self._shows_progress, self._one_fparam = potential, shows_progress, one_fparam
        self._runner = Runner(potential, max_atoms, setting=setting, say=log.info, announces=True)
        self._fitted: Arrays | None = None

    def predict(
        self, arrays: Arrays, names: Sequence[str], stock: Callable[[Arrays], Sequence[Array]]
    ) -> list[Array | None]:
        """Each output with a row for each frame, or None if the model has no such output.

        `names` and `stock` are as in `Request`.
        """
        request = Request(names, stock, is_one_frame=len(arrays["atype"]) == 1)
        found = self._of_one(request, arrays) if request.is_one_frame else self._of_many(request, arrays)
        return [found.get(name) for name in names]

    def _of_many(self, request: Request, arrays: Arrays) -> Arrays:
        (count, width), done, parts = arrays["atype"].shape, 0, []
        with progress.bar("frame", total=count, shown=self._shows_progress) as bar:
            while done < count:
                best = self._runner.executor.limit.best
                step = max(int(max(_SEARCHED_AT_ONCE, best if math.isfinite(best) else 0)) // width, 1)
                step = 1 if self._one_fparam and "fparam" in arrays else min(step, count - done)
                some = {name: values[done : done + step] for name, values in arrays.items()}
                parts.append(self._run(request, some, self.potential.prepare(request, some)))
                done += step
                bar.update(step)
        shared = (name for name in request.names if all(name in part for part in parts))
        return {name: np.concatenate([part[name] for part in parts]) for name in shared}

    def _of_one(self, request: Request, arrays: Arrays) -> Arrays:
        """A step of dynamics that is near to one that fitted goes straight to DeePMD-kit's own code."""
        if self._fitted and self._is_near(arrays, self._fitted):
            return self._run(request, arrays, None)
        frames = self.potential.prepare(request, arrays)
        found, self._fitted = self._run(request, arrays, frames), None
        if frames and self._runner.is_expected_to_fit(self.potential.stock_form(frames)):
            self._fitted = {name: values.copy() for name, values in arrays.items()}
        return found

    def _run(self, request: Request, arrays: Arrays, frames: Frames | None) -> Arrays:
        """Without `frames`, as when they cannot be searched, DeePMD-kit runs them by itself."""
        if frames is None:
            found = dict(zip(request.names, request.stock(arrays), strict=True))
        else:
            found = {k: self.potential.framework.numpy(v) for k, v in self._runner.predict(frames).items()}
        return {name: value.reshape(len(arrays["atype"]), -1) for name, value in found.items()}

    def _is_near(self, now: Arrays, before: Arrays) -> bool:
        if now.keys() != before.keys() or not np.array_equal(now["atype"], before["atype"]):
            return False
        moves = (np.linalg.norm(now[k] - before[k], axis=-1).max() for k in ("coord", "box") if k in now)
        return all(move <= _SLACK * self.potential.reach.rcut for move in moves)
