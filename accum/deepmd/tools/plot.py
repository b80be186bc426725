"""Draws the errors of lcurve.out and the records of accum.jsonl, for some runs, in one picture."""

from __future__ import annotations

import argparse
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from ... import ConfigError
from ..run import journal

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
    """By the column's name in lcurve.out or the key in accum.jsonl, the value at each position."""
    unit: str | None


def _names(header: list[str]) -> list[str]:
    """A task's name ends a column's, and may have spaces in it."""
    names: list[str] = []
    for at, word in enumerate(header, 1):
        if not names or at == len(header) or re.search(r"._(val|trn)(_|$)", word):
            names.append(word)
        else:
            names[-1] += f" {word}"
    return names


def read_lcurve(path: Path) -> dict[str, Curve]:
    """The columns of a learning curve. Rows that a restart has redone give way to the new ones."""
    names: list[str] = []
    rows: list[tuple[int, dict[str, float]]] = []
    *lines, _ = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")  # less a cut-off last row
    for number, line in enumerate(lines, 1):
        words = line[line.find("#") + 1 :].split()  # dp's restart glues its header onto a cut-off row
        if "#" in line or not words:
            names = _names(words[1:]) if words[:1] == ["step"] else names
            continue
        try:
            position, values = int(words[0]), dict(zip(names, map(float, words[1:]), strict=True))
        except ValueError:
            raise ConfigError(f"{path}, line {number}: the row does not fit the header. Remove it.") from None
        while rows and rows[-1][0] >= position:
            rows.pop()
        rows.append((position, values))
    return {name: {at: values[name] for at, values in rows if name in values} for name in names}


def _curve_of(log: Path) -> Path:
    return log.with_name(log.name.removesuffix(journal.NAME).removesuffix(".") or journal.CURVE)


def runs_in(where: str) -> list[str]:
    """A folder may hold several runs, each with a `disp_file` of its own."""
    others = [str(_curve_of(log)) for log in sorted(Path(where).glob(f"*.{journal.NAME}"))]
    default = any((Path(where) / name).is_file() for name in (journal.CURVE, journal.NAME))
    return [where] * (default or not others) + others


def read_run(where: str) -> Run:
    path = Path(where)
    lcurve = (
        path / journal.CURVE if path.is_dir() else _curve_of(path) if path.match("*accum.jsonl") else path
    )
    columns = read_lcurve(lcurve) if lcurve.is_file() else {}
    records = journal.read(log) if (log := journal.find(lcurve)) else []
    for name in _JOURNAL_PANELS if records else ():
        columns[name] = {r["position"]: math.nan if r.get(name) is None else r[name] for r in records}
    columns = {name: curve for name, curve in columns.items() if not all(map(math.isnan, curve.values()))}
    if not columns:
        raise ConfigError(
            f"{where} has no rows in lcurve.out or {journal.NAME}. Name a training run's folder."
        )
    return Run(where, columns, records[-1]["step_unit"] if records else None)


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


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="accum plot", description=__doc__)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder, or its learning curve")
    parser.add_argument(
        "-o", "--output", default="accum.png", help="the picture to write (default: accum.png)"
    )
    flags = parser.parse_args(argv)
    figure = draw([read_run(run) for where in flags.runs for run in runs_in(where)])
    try:
        figure.savefig(flags.output, dpi=110)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{flags.output} cannot be written: {error}") from None
    print(f"Wrote {flags.output}")
    return 0
