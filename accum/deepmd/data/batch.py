"""A batch that has been read, and its pieces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Tensors = dict[str, Any]


class Frame(NamedTuple):
    system: int
    path: str
    number: int
    """Counted from 0 through the system's sets."""
    atoms: int
    """With any padding that is stored."""


class Batch(NamedTuple):
    task: str
    inputs: dict[str, Any]
    labels: dict[str, Any]
    source: tuple[Frame, ...] = ()
    """Its frames, unless a loader of stock's read them and does not say which."""
    seed: int | None = None
    """For whatever its pass draws at random."""
    seeds: tuple[int, ...] = ()
    """If it joins several like batches of a window, the seed of each."""
    number: int = 0
    """Its place in the window."""
    place: int = 0
    sharers: int = 1
    """How many ranks divide its frames. This one has part number `place`."""

    @property
    def joins(self) -> int:
        return len(self.seeds) or 1

    @property
    def found(self) -> frozenset[str]:
        """The labels that it has."""
        return frozenset(name for name, flag in self.labels.items() if name.startswith("find_") and flag)

    def copy(self) -> Batch:
        """With dicts of its own, since some losses write to them."""
        return self._replace(inputs=dict(self.inputs), labels=dict(self.labels))

    def cut(self, start: int, stop: int) -> Batch:
        inputs, labels = (cut(part, self.frames, start, stop) for part in (self.inputs, self.labels))
        return Batch(self.task, inputs, labels, self.source[start:stop], self.seed)

    def some(self, start: int, stop: int) -> Batch:
        """Those of the batches that it joins."""
        if stop - start == self.joins:
            return self
        size, seeds = self.frames // self.joins, self.seeds[start:stop]
        return self.cut(start * size, stop * size)._replace(seed=seeds[0], seeds=seeds)

    @property
    def frames(self) -> int:
        counts = self.inputs.get("n_node")  # a ragged batch has no frame axis
        return int((self.inputs["atype"] if counts is None else counts).shape[0])

    @property
    def width(self) -> int:
        """Atoms a frame, padding included."""
        return int(self.inputs["atype"].shape[-1])


class Window(list[Batch]):
    """What this rank runs of one window."""

    task = ""
    """That of the window's last batch."""
    shared = False
    """Whether any ranks share a batch's frames in it."""

    @classmethod
    def of(cls, batches: list[Batch], task: str, shared: bool = False) -> Window:
        window = cls(batches)
        window.task, window.shared = task, shared
        return window


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


def has_frames(name: str, value: Any, frames: int) -> bool:
    return not name.startswith("find_") and len(getattr(value, "shape", ())) > 0 and value.shape[0] == frames


def cut(values: Mapping[str, Any], frames: int, start: int, stop: int) -> dict[str, Any]:
    return {k: v[start:stop] if has_frames(k, v, frames) else v for k, v in values.items()}


def stack(framework: Any, parts: Sequence[Tensors]) -> Tensors:
    """The inputs, or the labels, of several batches as those of one. Padding is atoms of type -1."""
    joined = {}
    for name, first in parts[0].items():
        if name.startswith("find_") or not is_tensor(first) or not first.shape:
            joined[name] = first
            continue
        shape = [max(sizes) for sizes in zip(*(part[name].shape[1:] for part in parts), strict=True)]
        joined[name] = framework.concat(
            [framework.pad(part[name], shape, -(name == "atype")) for part in parts]
        )
    return joined
