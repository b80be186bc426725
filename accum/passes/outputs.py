"""What a piece's forward pass returns, and a guess at how many rows the other pieces' will have."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Sized
from typing import Any

from ..backends.base import Tensor
from ..errors import UsageError

Outputs = dict[Hashable, Tensor]
"""By position or key. Those that are None are left out."""


class Form:
    """A tensor, or a tuple or dict of tensors and Nones, as the first piece returned it."""

    def __init__(self, is_tensor: Callable[[object], bool]) -> None:
        self._is_tensor = is_tensor
        self._first: tuple[type, dict[Hashable, Any]] | None = None

    def take_apart(self, value: Any) -> Outputs:
        if isinstance(value, Mapping | tuple | list):
            items = dict(value if isinstance(value, Mapping) else enumerate(value))
        else:
            items = {None: value}
        for key, item in items.items():
            if not (self._is_tensor(item) and len(item.shape)) and (item is not None or key is None):
                what = "a tensor without an axis" if self._is_tensor(item) else f"a {type(item).__name__}"
                raise UsageError(
                    f"forward returned {what}{'' if key is None else f' at {key!r}'}. Return a tensor with a "
                    "row for each sample, or a tuple or dict of such tensors and Nones."
                )
        shapes = {key: None if item is None else list(item.shape[1:]) for key, item in items.items()}
        self._first = self._first or (type(value), shapes)
        if shapes != self._first[1]:
            raise UsageError(
                f"The pieces' outputs cannot be joined along axis 0: after that axis, one has the shapes "
                f"{list(self._first[1].values())} and another {list(shapes.values())}. Return the same "
                "outputs for every piece, padded to one width."
            )
        return {key: item for key, item in items.items() if item is not None}

    def put_together(self, outputs: Outputs) -> Any:
        assert self._first is not None
        kind, keys = self._first
        if issubclass(kind, Mapping):
            return {key: outputs.get(key) for key in keys}
        if not issubclass(kind, tuple | list):
            return outputs[None]
        return getattr(kind, "_make", kind)([outputs.get(key) for key in keys])


def _sizes(value: Any, path: tuple[Hashable, ...]) -> Iterator[tuple[Hashable, int]]:
    if isinstance(value, slice):
        yield path, (value.stop or 0) - (value.start or 0)
    elif hasattr(value, "shape"):
        yield from ((path, int(rows)) for rows in value.shape[:1])
    elif isinstance(value, int) and path:
        yield path, value
    elif isinstance(value, Mapping | tuple | list) and len(path) < 2:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        inner = [pair for key, item in items for pair in _sizes(item, (*path, key))]
        yield from inner
        yield (*path, "len"), len(value)
        yield (*path, "sum"), sum(size for _, size in inner)
    elif isinstance(value, Sized):
        yield path, len(value)


def sizes_of(pieces: Sequence[Any]) -> dict[Hashable, list[int]]:
    """Each measure of size that all the pieces show, such as a tensor's leading dimension."""
    each = [dict(_sizes(piece, ())) for piece in pieces]
    shared = {key: [sizes[key] for sizes in each] for key in each[0] if all(key in sizes for sizes in each)}
    return {**{key: sizes for key, sizes in shared.items() if sizes[0] > 0}, "alike": [1] * len(pieces)}


def in_proportion(sizes: list[int], first: int) -> list[int]:
    return [first * size // sizes[0] for size in sizes]


def guess_rows(measures: dict[Hashable, list[int]], first: int, learnt: Hashable) -> list[int]:
    """The rows of an output in every piece, from those in the first. `learnt` fitted the batch before."""
    fitting = [sizes for sizes in measures.values() if first % sizes[0] == 0]
    return in_proportion(measures.get(learnt) or max(fitting, key=lambda sizes: sizes[0]), first)
