"""DeePMD-kit's log, its installed version, and the file that names its newest checkpoint."""

from __future__ import annotations

import importlib.metadata
import logging
import re
from pathlib import Path

log = logging.getLogger("deepmd.accum")

POINTER = Path("checkpoint")
"""Names the newest checkpoint, for `dp freeze`."""


def installed_release() -> tuple[int, ...]:
    """DeePMD-kit's, without importing it. Empty if that is not known."""
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("deepmd-kit"))[:3]))
    except importlib.metadata.PackageNotFoundError:
        return ()
