"""Makes DeePMD-kit's own search for neighbours right for left-handed cells, as accum's search is."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .. import patches


def _absolute(signed: Callable[[Any], Any]) -> Callable[[Any], Any]:
    # DeePMD-kit may compile its search with TorchScript, which takes an argument without a type for a tensor.
    def to_face_distance(cell):  # type: ignore[no-untyped-def]
        return abs(signed(cell))

    return to_face_distance


@contextmanager
def of_either_handedness(backend: str) -> Iterator[None]:
    """Make the distances between a cell's faces positive, whatever the sign of its volume.

    DeePMD-kit counts the periodic images that it needs from those distances.
    """
    with ExitStack() as stack:
        for patch in filter(None, (patches.SHARED_FACE_DISTANCE, patches.FACE_DISTANCE.get(backend))):
            stack.enter_context(patch.replace(_absolute(patch.original())))
        yield
