"""Makes a trainer's model run its message-passing layers in pieces, by standing in for their methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from ..patches import replaced


class Layer(NamedTuple):
    """A method of one of the model's modules, and how to get its result from a few atoms at a time."""

    module: Any
    method: str
    in_pieces: Callable[..., Any]
    """Called with the atoms of a piece, the module's own method, and that method's arguments."""


@contextmanager
def cutting(layers: Sequence[Layer], atoms: int) -> Iterator[None]:
    """A forward pass inside it holds the inner tensors of so many `atoms`. Backward passes may follow it."""
    with ExitStack() as undo:
        for module, method, in_pieces in layers:
            undo.enter_context(replaced(module, method, partial(in_pieces, atoms, getattr(module, method))))
        yield
