"""Shows how far a long command has come."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

_DELAY = 3.0  # seconds before anything is shown, so that a short command prints only what the trainer does
_SECONDS_IN_A_LOG = 30.0


def bar(unit: str, items: Iterable[Any] | None = None, total: int | None = None, shown: bool = True) -> Any:
    """A bar on stderr. If that is a file, as in a batch job, it is drawn twice a minute."""
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else _SECONDS_IN_A_LOG
    return tqdm(
        items, "accum", total, unit=unit, delay=_DELAY, mininterval=interval, miniters=1, disable=not shown
    )
