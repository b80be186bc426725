"""Joins like batches while they are still NumPy arrays, so that a packed window prepares only a few."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

Arrays = dict[str, Any]
_ORIGIN = ("sid", "fid")  # the numbers of the system and of the frames
_OF_THE_SYSTEM = ("natoms_vec", "default_mesh")


def _has_rows(name: str, value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and name not in (*_OF_THE_SYSTEM, *_ORIGIN)


def likeness(arrays: Arrays) -> Hashable:
    """Return a key that is equal for batches of one shape, with the same labels and atoms of each type."""
    counted = np.bincount(arrays["atype" if "atype" in arrays else "type"].ravel() + 1).tobytes()
    return counted, *(
        (
            name,
            value.shape
            if _has_rows(name, value)
            else np.asarray(value).tobytes()
            if value is not None
            else None,
        )
        for name, value in sorted(arrays.items())  # stock reads them in no fixed order
        if name not in _ORIGIN
    )


def merged(batches: Sequence[Arrays]) -> Arrays:
    """Concatenate batches of equal `likeness` into one. Its origin is the first one's."""
    return {
        name: np.concatenate([batch[name] for batch in batches]) if _has_rows(name, first) else first
        for name, first in batches[0].items()
    }
