"""MACE's file of results: its validation errors, and the journal that belongs to it."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ..runs import journal, plot
from ..runs.plot import Curve, Run

ENDING = "_train.txt"
_ERRORS = re.compile(r"rmse_(e_per_atom|f|stress|virials_per_atom|mu_per_atom|polarizability_per_atom|magf)")


def journal_of(results: Path) -> Path | None:
    """The first run in a folder has `accum.jsonl`, and any other one with its own name in front."""
    tag = results.name.removesuffix(ENDING)
    if (own := results.with_name(f"{tag}.{journal.NAME}")).is_file():
        return own
    shared = results.with_name(journal.NAME)
    with suppress(FileNotFoundError, NotADirectoryError, ValueError), shared.open("rb") as file:
        return shared if json.loads(file.readline()).get("run") == tag else None
    return None


def read_errors(results: Path) -> dict[str, Curve]:
    """By the number of updates before each validation."""
    columns: dict[str, Curve] = defaultdict(dict)
    updates = 0
    for line in results.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        with suppress(KeyError, TypeError, ValueError):  # a line that a kill cut short
            record = json.loads(line)
            updates += record["mode"] == "opt"
            head = "" if record.get("head", "Default") == "Default" else f"_{record['head']}"
            for name in filter(_ERRORS.fullmatch, record):
                columns[f"{name}_val{head}"][updates] = float(record[name])
    return {name: curve for name, curve in columns.items() if curve}


def runs_in(where: str) -> list[Run]:
    """`where` is a file of results, their folder, or the `--work_dir` above it."""
    path = Path(where)
    found = [*path.glob(f"*{ENDING}"), *path.glob(f"results/*{ENDING}")] if path.is_dir() else [path]
    found = sorted(each for each in found if each.name.endswith(ENDING) and each.is_file())
    return [
        plot.run_of(str(each) if len(found) > 1 else where, read_errors(each), journal_of(each), each.name)
        for each in found
    ]
