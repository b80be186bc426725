"""A batch that has been read, and its pieces."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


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


def has_frames(name: str, value: Any, frames: int) -> bool:
    return not name.startswith("find_") and len(getattr(value, "shape", ())) > 0 and value.shape[0] == frames


def cut(values: Mapping[str, Any], frames: int, start: int, stop: int) -> dict[str, Any]:
    return {k: v[start:stop] if has_frames(k, v, frames) else v for k, v in values.items()}


def frames_per_piece(width: int, max_atoms: int) -> int:
    return max(1, max_atoms // width)


def split(batch: Batch, max_atoms: int | None) -> Iterator[Batch]:
    """Pieces of whole frames. Each has dicts of its own, since some losses write to them."""
    frames = batch.frames
    size = frames if max_atoms is None else frames_per_piece(batch.width, max_atoms)
    if size >= frames:
        yield batch._replace(inputs=dict(batch.inputs), labels=dict(batch.labels))
        return
    for start in range(0, frames, size):
        inputs, labels = (cut(part, frames, start, start + size) for part in (batch.inputs, batch.labels))
        yield Batch(
            batch.task, inputs, labels, batch.source[start : start + size], None if start else batch.seed
        )
