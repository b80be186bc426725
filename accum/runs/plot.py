"""Draws the trainer's errors and the records of accum.jsonl, for some runs, in one picture."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import ConfigError
from . import journal

Curve = dict[int, float]
_JOURNAL_PANELS = {
    "loss": "loss",
    "lr": "learning rate",
    "grad_norm": "gradient norm before clipping",
    "clipped": "share of updates clipped",
    "noise_scale": "gradient noise scale",
    "peak_memory": "peak memory",
}
# By the start of a panel's title. DeePMD-kit and MACE work in eV and Å, and NequIP in the data's own units.
_UNITS = {
    r"peak memory": "MB",
    r"gradient noise scale": "units of weight",
    r"(rmse|mae)_(e|ae|v|virials)(_|$)": "eV/atom",
    r"(rmse|mae)_(f|fr|pf)(_|$)": "eV/Å",
    r"(rmse|mae)_stress": "eV/Å³",
    r"\w*(energy|forces|stress)_(rmse|mae)": "units of the data",
}
_AXES = {"frames": "frames", "time": "seconds", "updates": "updates"}
"""For each choice of --x, the key in accum.jsonl."""


class Run(NamedTuple):
    name: str
    columns: dict[str, Curve]
    """By the error's name or the key in accum.jsonl, the value at each position."""
    axes: dict[str, Curve]
    """By the choice of --x, the place of each position. It lacks those that the run has not recorded."""


def _axes(positions: list[int], records: list[dict[str, Any]]) -> dict[str, Curve]:
    """A row of errors may lie between two records, or after the last, where the trainer went on alone."""
    known, axes = [0, *(record["position"] for record in records)], {}
    beyond = np.maximum(np.array(positions) - known[-1], 0)  # a trainer alone counts in updates
    for axis, key in _AXES.items():
        values: list[Any] = [0, *(record.get(key) for record in records)]
        if None not in values and (axis == "updates" or (records and not beyond.any())):
            axes[axis] = dict(
                zip(positions, (np.interp(positions, known, values) + beyond).tolist(), strict=True)
            )
    return axes


def run_of(name: str, errors: dict[str, Curve], log: Path | None, errors_file: str) -> Run:
    """From the trainer's own errors and the journal `log`."""
    columns, records = dict(errors), journal.read(log) if log else []
    for key in _JOURNAL_PANELS if records else ():
        columns[key] = {r["position"]: math.nan if r.get(key) is None else r[key] for r in records}
    if records:
        columns["peak_memory"] = {at: held / 1e6 for at, held in columns["peak_memory"].items()}
    for record in records:  # of a trainer that keeps no file of errors
        for key, error in record.get("errors", {}).items():
            columns.setdefault(key, {})[record["position"]] = error
    columns = {key: curve for key, curve in columns.items() if not all(map(math.isnan, curve.values()))}
    if not columns:
        raise ConfigError(
            f"{name} has no rows in {errors_file} or {journal.NAME}. Name a training run's folder."
        )
    return Run(name, columns, _axes(sorted({at for curve in columns.values() for at in curve}), records))


def _panel(column: str) -> str:
    return _JOURNAL_PANELS.get(column) or re.sub(r"_(val|trn)(?=_|$)", "", column, count=1)


def _choose_axis(runs: list[Run], asked: str | None) -> str:
    axis = asked or "frames"
    if not (lacking := [run.name for run in runs if axis not in run.axes]):
        return axis
    cause = f"{journal.NAME} does not have the {_AXES[axis]} of all of {lacking[0]}"
    if asked or any("updates" not in run.axes for run in runs):
        raise ConfigError(
            f"{cause}, as when the trainer alone or an older accum has made it. Use --x updates, or train it "
            "with accum."
        )
    print(f"Drawing against updates, which favours larger batches: {cause}.")
    return "updates"


def draw(runs: list[Run], x: str | None = None) -> Any:
    x = _choose_axis(runs, x)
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
    legend = {}
    for i, run in enumerate(runs):
        for column, curve in run.columns.items():
            faint = "_trn" in column and column.replace("_trn", "_val") in run.columns
            style = (
                {"linestyle": "--", "alpha": 0.45} if faint else {"marker": "." if len(curve) < 30 else ""}
            )
            (line,) = axes[_panel(column)].plot(
                [run.axes[x][at] for at in curve], list(curve.values()), color=f"C{i % 10}", **style
            )
            legend[f"{run.name} (training)" if faint else run.name] = line
    for title, axis in axes.items():
        if title == _JOURNAL_PANELS["clipped"]:
            axis.set_ylim(-0.05, 1.05)
        elif title == _JOURNAL_PANELS["peak_memory"]:
            axis.set_ylim(0, 1.1 * axis.dataLim.ymax)
        elif any(y > 0 for line in axis.lines for y in line.get_ydata()):
            axis.set_yscale("log")
        axis.set_xlabel(_AXES[x])
        axis.set_ylabel(next((unit for start, unit in _UNITS.items() if re.match(start, title)), ""))
        axis.grid(alpha=0.3)
    names = figure.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=min(len(legend), across + 1)
    )
    for text in (*names.get_texts(), *(axis.title for axis in axes.values())):
        text.set_parse_math(False)  # a folder's or a task's name may hold dollar signs
    return figure


def main(argv: list[str], read: Callable[[str], list[Run]]) -> int:
    """`read` gives the runs that a name on the command line stands for."""
    parser = argparse.ArgumentParser(prog="accum plot", description=__doc__)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder, or its learning curve")
    parser.add_argument(
        "-o", "--output", default="accum.png", help="the picture to write (default: accum.png)"
    )
    parser.add_argument(
        "--x", choices=_AXES, help="the horizontal axis (default: frames, if every run has them)"
    )
    flags = parser.parse_args(argv)
    figure = draw([run for where in flags.runs for run in read(where)], flags.x)
    try:
        figure.savefig(flags.output, dpi=110)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{flags.output} cannot be written: {error}") from None
    print(f"Wrote {flags.output}")
    return 0
