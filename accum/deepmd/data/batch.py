"""A batch that has been read as tensors, and the ways to take some of its frames or to join several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...backends.framework import Framework
from ...plan.graphs import Graph
from ...plan.passes import Part

Tensors = dict[str, Any]


class Frame(NamedTuple):
    """One frame of the data: which system it is from, and where it lies in that system."""

    system: int
    path: str
    number: int
    """The frame's index, counted from 0 through the system's sets."""
    atoms: int
    """The number of its atoms, with any padding that is stored."""


class LoadedBatch(NamedTuple):
    """One batch's inputs and labels, as the trainer's `get_data` returns them, and where they came from."""

    task: str
    inputs: dict[str, Any]
    labels: dict[str, Any]
    source: tuple[Frame, ...] = ()
    """The frames that it holds. It is empty if one of DeePMD-kit's loaders read them without naming them."""
    seed: int | None = None
    """The seed for whatever its pass draws at random."""
    merged: int = 1
    """The number of like batches of a window that it merges, which is 1 for an ordinary batch."""
    part: Part = Part(0)
    """Its place in the window, and this rank's part if ranks divide it."""
    relative_size: float = 1.0
    """Its frames over the mean frames of its system's batches. If it merges batches, that of each one."""
    graphs: tuple[Graph | None, ...] = ()
    """The neighbours of each frame, if a reader has looked for them."""
    members: tuple[LoadedBatch, ...] = ()
    """The batches that it stands for, if they differ in shape. Its own inputs are then padded."""

    @property
    def found(self) -> frozenset[str]:
        """The names of the labels that its frames have."""
        flags = {
            name.removeprefix("find_") for name, flag in self.labels.items() if name[:5] == "find_" and flag
        }
        return frozenset(flags & self.labels.keys())

    @property
    def is_ragged(self) -> bool:
        """Whether its atoms lie along one axis, with none for frames."""
        return self.inputs.get("n_node") is not None

    @property
    def frames(self) -> int:
        return int(self.inputs["n_node" if self.is_ragged else "atype"].shape[0])

    @property
    def width(self) -> int:
        """The number of atoms in each frame, padding included."""
        return int(self.inputs["atype"].shape[-1])

    @property
    def atoms(self) -> list[int]:
        """A list of each frame's number of atoms, padding included."""
        return self.inputs["n_node"].tolist() if self.is_ragged else [self.width] * self.frames

    def copy(self) -> LoadedBatch:
        """Return the batch with dicts of its own, since some losses write to them."""
        return self._replace(inputs=dict(self.inputs), labels=dict(self.labels))

    def cut(self, values: Mapping[str, Any], at: slice) -> Tensors:
        """Return the rows of `values`, which are inputs or labels, that belong to the frames `at`."""
        rows = {self.frames: at}
        if self.is_ragged:
            atoms = self.atoms
            rows[sum(atoms)] = slice(sum(atoms[: at.start]), sum(atoms[: at.stop]))
        return {k: v[rows[_rows(k, v)]] if _rows(k, v) in rows else v for k, v in values.items()}

    def describe(self, frame: int) -> str:
        """Name one of its frames, as the subject of a sentence in a message."""
        known = self.source[frame] if len(self.source) == self.frames else None
        where = f"Frame {known.number} of {known.path}" if known else "A frame"
        return f"{where}, of {self.atoms[frame]} atoms,"


class RankBatches(NamedTuple):
    """The batches of one window that this rank runs, whole or in part."""

    batches: list[LoadedBatch]
    task: str
    """The task of the window's last batch."""
    shared: bool = False
    """Whether any ranks divide a batch in it."""


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


def _rows(name: str, value: Any) -> int:
    return -1 if name.startswith("find_") or not len(getattr(value, "shape", ())) else value.shape[0]


def has_frames(name: str, value: Any, frames: int) -> bool:
    return _rows(name, value) == frames


def stack(framework: Framework, parts: Sequence[Tensors]) -> Tensors:
    """Join the inputs, labels or outputs of several batches into those of one, padded with atoms of type -1.

    A value that only some of them have is left out.
    """
    joined = {}
    for name, first in parts[0].items():
        if name.startswith("find_") or not is_tensor(first) or not first.shape:
            joined[name] = first
        elif not all(is_tensor(part.get(name)) for part in parts):
            joined[name] = None
        else:
            shape = [max(sizes) for sizes in zip(*(part[name].shape[1:] for part in parts), strict=True)]
            filling = -(name == "atype")
            joined[name] = framework.concat([framework.pad(part[name], shape, filling) for part in parts])
    return joined
