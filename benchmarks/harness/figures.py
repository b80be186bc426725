"""Medians, ratios, and tables in Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np


def turns(names: Iterable[str], rounds: int) -> Iterator[str]:
    """Each name once a round, since the machine's speed drifts. The order is shuffled, alike on all ranks."""
    names, generator = list(names), np.random.default_rng(0)
    for _ in range(rounds):
        yield from generator.permutation(names).tolist()


def quartiles(values: Any) -> str:
    """The median, and the quartiles."""
    return "{:.2f} ({:.2f}-{:.2f})".format(*np.percentile(values, [50, 25, 75]))


def extremes(values: Any, digits: int = 2) -> str:
    """The median, and the range."""
    return f"{np.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def paired(top: Any, bottom: Any) -> str:
    """The median and the quartiles of the ratios of times that were taken in turn."""
    return quartiles(np.divide(top, bottom))


def largest_difference(one: Any, other: Any) -> float:
    return float(np.abs(one - other).max())


def table(title: str | None, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row as it comes, and nothing if there is none."""
    for number, row in enumerate(rows):
        if number == 0 and title:
            print(f"\n{title}\n")
        for cells in (header, ["---"] * len(header), row) if number == 0 else (row,):
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)
