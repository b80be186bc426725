"""Pools the errors that DeePMD-kit's losses report, as if the pieces had been one batch."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

_PER_ATOM = re.compile(r"_(f|fr|pf|ae)$|local|^l2_(pref_)?force|^l2_atom_ener")


class Record(NamedTuple):
    """The errors of one batch, or of a part of one, with the weights by which they are pooled."""

    task: str
    weight: float
    atom_weight: float
    errors: dict[str, Any]

    def on_host(self) -> Record:
        values = {name: float(v.item() if hasattr(v, "item") else v) for name, v in self.errors.items()}
        return self._replace(errors=values)


def pool(records: Iterable[Record], task: str) -> dict[str, float]:
    """Return the mean errors of `task`, from records on the host. NaN, a missing label, stays only if all
    are.
    """
    sums: dict[str, list[float]] = {}
    for record in records:
        for name, value in record.errors.items() if record.task == task else ():
            entry = sums.setdefault(name, [0.0, 0.0])
            if name == "rmse" or not math.isnan(value):  # the total has no label to miss
                weight = record.atom_weight if _PER_ATOM.search(name) else record.weight
                entry[0] += weight * (value * value if name.startswith("rmse") else value)
                entry[1] += weight
    means = {name: total / weight if weight else math.nan for name, (total, weight) in sums.items()}
    return {name: math.sqrt(m) if name.startswith("rmse") else m for name, m in means.items()}
