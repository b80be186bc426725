"""Reads `lcurve.out`, and finds the journal that belongs to it."""

from __future__ import annotations

import re
from pathlib import Path

from .. import ConfigError
from ..runs import journal, plot
from ..runs.plot import Curve, Run

CURVE = "lcurve.out"


def journal_of(curve: Path) -> Path:
    return curve.with_name(journal.NAME if curve.name == CURVE else f"{curve.name}.{journal.NAME}")


def find_journal(curve: Path) -> Path | None:
    """Return a learning curve's journal. It was once named `accum.jsonl` whatever the curve's name."""
    own, shared = journal_of(curve), curve.with_name(journal.NAME)
    if own.is_file():
        return own
    if not (shared.is_file() and curve.is_file()) or curve.with_name(CURVE).exists():
        return None
    rows = {line.split()[0] for line in curve.read_text(errors="replace").splitlines() if line.strip()}
    # A kill may have come between the last line of the one and of the other.
    positions = [str(record["position"]) for record in journal.read(shared)]
    return shared if rows.issuperset(positions[:-1] or positions) else None


def _names(header: list[str]) -> list[str]:
    """Split a header into column names. A name ends with that of its task, which may have spaces in it."""
    names: list[str] = []
    for at, word in enumerate(header, 1):
        if not names or at == len(header) or re.search(r"._(val|trn)(_|$)", word):
            names.append(word)
        else:
            names[-1] += f" {word}"
    return names


def _is_cut(words: list[str], columns: int, before: str) -> bool:
    """Whether a last row without a newline was cut short. A whole one ends with two digits of an exponent."""
    ending = r"e[-+]\d\d+\s*$" if re.search(r"\de[-+]\d+\s*$", before) or "e" in words[-1] else r"\d$"
    return len(words) <= columns or not re.search(ending, words[-1])


def read_lcurve(path: Path) -> dict[str, Curve]:
    """Return the columns of a learning curve. Rows that a restart has redone give way to the new ones."""
    names: list[str] = []
    rows: list[tuple[int, dict[str, float]]] = []
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    for number, line in enumerate(lines, 1):
        words = line[line.find("#") + 1 :].split()  # dp's restart glues its header onto a cut-off row
        if "#" in line or not words:
            names = _names(words[1:]) if words[:1] == ["step"] else names
            continue
        if number == len(lines) and _is_cut(words, len(names), lines[-2:][0]):
            break
        try:
            position, values = int(words[0]), dict(zip(names, map(float, words[1:]), strict=True))
        except ValueError:
            raise ConfigError(f"{path}, line {number}: the row does not fit the header. Remove it.") from None
        while rows and rows[-1][0] >= position:
            rows.pop()
        rows.append((position, values))
    return {name: {at: values[name] for at, values in rows if name in values} for name in names}


def _curve_of(log: Path) -> Path:
    return log.with_name(log.name.removesuffix(journal.NAME).removesuffix(".") or CURVE)


def runs_in(where: str) -> list[str]:
    """List the runs in a folder, which may hold several, each with a `disp_file` of its own."""
    others = [str(_curve_of(log)) for log in sorted(Path(where).glob(f"*.{journal.NAME}"))]
    default = any((Path(where) / name).is_file() for name in (CURVE, journal.NAME))
    return [where] * (default or not others) + others


def read_run(where: str) -> Run:
    path = Path(where)
    lcurve = path / CURVE if path.is_dir() else _curve_of(path) if path.match("*accum.jsonl") else path
    columns = read_lcurve(lcurve) if lcurve.is_file() else {}
    return plot.run_of(where, columns, find_journal(lcurve), CURVE)
