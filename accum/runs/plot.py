"""Draws the trainer's errors and the records of accum.jsonl, for some runs, in one picture."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .. import ConfigError
from . import journal

Curve = dict[int, float]
_JOURNAL_PANELS = {
    "loss": "loss",
    "lr": "learning rate",
    "grad_norm": "gradient norm before clipping",
    "clipped": "share of updates clipped",
    "noise_scale": "gradient noise scale",
}


class Run(NamedTuple):
    name: str
    columns: dict[str, Curve]
    """By the error's name or the key in accum.jsonl, the value at each position."""
    unit: str | None


def run_of(name: str, errors: dict[str, Curve], log: Path | None, errors_file: str) -> Run:
    """From the trainer's own errors and the journal `log`."""
    columns, records = dict(errors), journal.read(log) if log else []
    for key in _JOURNAL_PANELS if records else ():
        columns[key] = {r["position"]: math.nan if r.get(key) is None else r[key] for r in records}
    columns = {key: curve for key, curve in columns.items() if not all(map(math.isnan, curve.values()))}
    if not columns:
        raise ConfigError(
            f"{name} has no rows in {errors_file} or {journal.NAME}. Name a training run's folder."
        )
    return Run(name, columns, records[-1]["step_unit"] if records else None)


def _panel(column: str) -> str:
    return _JOURNAL_PANELS.get(column) or re.sub(r"_(val|trn)(?=_|$)", "", column, count=1)


def draw(runs: list[Run]) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("plot needs matplotlib. Install it with: pip install matplotlib") from None
    columns = list(dict.fromkeys(column for run in runs for column in run.columns))
    errors = [_panel(column) for column in columns if column not in _JOURNAL_PANELS]
    titles = list(dict.fromkeys(errors + [title for c, title in _JOURNAL_PANELS.items() if c in columns]))
    across = min(len(titles), 3 if len(titles) in (5, 6, 9) else 4)
    down = math.ceil(len(titles) / across)
    figure = Figure(figsize=(4 * across, 3 * down + 0.5), layout="constrained")
    axes: dict[str, Any] = {
        title: figure.add_subplot(down, across, i + 1, title=title) for i, title in enumerate(titles)
    }
    units = {run.unit for run in runs}
    unit = (
        {"micro_batch": "micro-batches", "update": "updates"}.get(units.pop() or "")
        if len(units) == 1
        else None
    )
    legend = {}
    for i, run in enumerate(runs):
        for column, curve in run.columns.items():
            faint = "_trn" in column and column.replace("_trn", "_val") in run.columns
            style = (
                {"linestyle": "--", "alpha": 0.45} if faint else {"marker": "." if len(curve) < 30 else ""}
            )
            (line,) = axes[_panel(column)].plot(
                list(curve), list(curve.values()), color=f"C{i % 10}", **style
            )
            legend[f"{run.name} (training)" if faint else run.name] = line
    for title, axis in axes.items():
        if title == _JOURNAL_PANELS["clipped"]:
            axis.set_ylim(-0.05, 1.05)
        elif any(y > 0 for line in axis.lines for y in line.get_ydata()):
            axis.set_yscale("log")
        axis.set_xlabel(unit or "position in numb_steps")
        axis.grid(alpha=0.3)
    figure.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=min(len(legend), across + 1)
    )
    return figure


def main(argv: list[str], read: Callable[[str], list[Run]]) -> int:
    """`read` gives the runs that a name on the command line stands for."""
    parser = argparse.ArgumentParser(prog="accum plot", description=__doc__)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder, or its learning curve")
    parser.add_argument(
        "-o", "--output", default="accum.png", help="the picture to write (default: accum.png)"
    )
    flags = parser.parse_args(argv)
    figure = draw([run for where in flags.runs for run in read(where)])
    try:
        figure.savefig(flags.output, dpi=110)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{flags.output} cannot be written: {error}") from None
    print(f"Wrote {flags.output}")
    return 0
