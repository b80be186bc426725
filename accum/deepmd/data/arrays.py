"""Finds the `.npy` files of a system that cannot be read."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np


def faults(system: Path, counting: bool = False) -> Iterator[str]:
    """Yield a message for each array of a system that cannot be read, from the headers alone.

    With `counting`, it also reports arrays with too few frames, which a run may not need.
    """
    for folder in sorted(system.glob("set.*")):
        shapes = {}
        for path in sorted(folder.glob("*.npy")):
            try:
                shapes[path] = np.lib.format.open_memmap(path, "r").shape
            except OSError as error:
                yield f"{path} cannot be read: {error.strerror or error}. Check the file."
            except (EOFError, ValueError) as error:
                if "Python objects" not in str(error):  # whole, and nothing that DeePMD-kit reads
                    yield f"{path} is cut short or is no array ({path.stat().st_size} bytes). Write it again."
        frames = shapes.get(folder / "coord.npy", ())
        for path, shape in shapes.items() if counting and len(frames) > 1 else ():
            if shape[:1] < frames[:1]:
                yield f"{path} has the shape {shape}, but coord.npy has {frames[0]} frames. Write it again."
