"""The weight that each term of the loss needs for a window's batches to add up to one batch.

A loss has terms that average over frames (energy), terms that average over atoms (force), and sometimes
terms that sum over frames. A batch enters the window with its frames as weight. The other terms are
corrected through the `find_*` labels, by which DeePMD-kit multiplies each term's prefactor. Unlike one real
batch of them all, that also works where the batches differ in their labels or in being periodic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


class Terms(NamedTuple):
    """How one loss averages its terms. A term that is not named here averages over frames."""

    per_atom: tuple[str, ...] = ()
    """The `find_*` labels of the terms that average over atoms."""
    under_force: tuple[str, ...] = ()
    """The labels of the terms that average over frames but are also multiplied by `find_force`."""
    summed: tuple[str, ...] = ()
    """The labels of the terms that sum over frames."""
    all_summed: bool = False
    masked: bool = True
    """Whether padding and excluded types are left out of the count of atoms."""
    only_whole: bool = False
    """Whether it is no sum of terms that accum knows, so that it must see all the frames at once."""
    averages: bool = True
    """Whether the loss is known to be made of means and sums over frames."""

    @property
    def is_a_mean(self) -> bool:
        """Whether, on like batches together, it is the mean of its values on each."""
        return self.averages and not (self.all_summed or self.summed)

    def factors(self, per_atom: float, summed: float) -> dict[str, float]:
        """Return the factor by which each `find_*` label is to be multiplied."""
        return {
            **dict.fromkeys(self.per_atom, per_atom),
            **dict.fromkeys(self.under_force, 1 / (per_atom or 1)),
            **dict.fromkeys(self.summed, summed),
        }


def terms_of(kind: str, loss_func: str | None, label: str = "") -> Terms:
    """Return how the loss of type `kind` averages its terms."""
    if kind in ("ener", "ener_hess"):
        return Terms(("find_force", "find_atom_ener"), under_force=("find_drdq",))
    if kind == "dos":
        return Terms(("find_atom_dos",))
    if kind == "tensor":
        return Terms((f"find_atom_{label}",))
    if kind == "property" and loss_func != "rmse":
        return Terms(all_summed=loss_func != "mape")
    return Terms(only_whole=True, averages=kind in ("ener_spin", "DeNSLoss", "DenoiseLoss"))


def count_atoms(types: Any, terms: Terms, excluded: Sequence[int]) -> int:
    """Count the atoms that the per-atom terms average over, from the host array of atom types."""
    if not terms.masked:
        return int(types.size)
    return int((types >= 0).sum() - sum((types == t).sum() for t in set(excluded)))
