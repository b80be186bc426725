"""Batches, their pieces, and the weight that each term of the loss needs for the pieces to add up.

A loss has terms that average over frames (energy), terms that average over atoms (force), and sometimes
terms that sum over frames. A piece enters the window with its share of the frames as weight. The other
terms are corrected through the `find_*` labels, by which DeePMD-kit multiplies each term's prefactor.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import ConfigError


class Batch(NamedTuple):
    task: str
    inputs: dict[str, Any]
    labels: dict[str, Any]

    @property
    def frames(self) -> int:
        counts = self.inputs.get("n_node")  # a ragged batch has no frame axis
        return int((self.inputs["atype"] if counts is None else counts).shape[0])

    @property
    def width(self) -> int:
        """Atoms a frame, padding included."""
        return int(self.inputs["atype"].shape[-1])


def has_frames(name: str, value: Any, frames: int) -> bool:
    return not name.startswith("find_") and len(getattr(value, "shape", ())) > 0 and value.shape[0] == frames


def cut(values: Mapping[str, Any], frames: int, start: int, stop: int) -> dict[str, Any]:
    return {k: v[start:stop] if has_frames(k, v, frames) else v for k, v in values.items()}


def frames_per_piece(width: int, max_atoms: int) -> int:
    return max(1, max_atoms // width)


def split(batch: Batch, max_atoms: int | None) -> Iterator[Batch]:
    """Pieces of whole frames. Each has dicts of its own, since some losses write to them."""
    frames = batch.frames
    size = frames if max_atoms is None else frames_per_piece(batch.width, max_atoms)
    if size >= frames:
        yield Batch(batch.task, dict(batch.inputs), dict(batch.labels))
        return
    for start in range(0, frames, size):
        inputs, labels = (cut(part, frames, start, start + size) for part in (batch.inputs, batch.labels))
        yield Batch(batch.task, inputs, labels)


class _Flag:
    """A `find_*` label times a factor, for `pt`.

    Its labels are float32, so there `prefactor * label` rounds the prefactor. The pieces add up to the
    unsplit batch only if they round it in the same way, and apply the factor afterwards.
    """

    __array_ufunc__ = None  # have NumPy's numbers defer to __rmul__

    def __init__(self, label: Any, factor: float) -> None:
        self.label, self.factor = label, factor

    def __bool__(self) -> bool:
        return bool(self.label)

    def __mul__(self, other: Any) -> _Flag:
        if isinstance(other, _Flag):
            return _Flag(self.label * other.label, self.factor * other.factor)
        return _Flag(self.label * other, self.factor)

    def __rmul__(self, prefactor: Any) -> float:
        return float(prefactor * self.label) * self.factor


class Terms(NamedTuple):
    """How one loss averages. Whatever is not named here averages over frames."""

    per_atom: tuple[str, ...] = ()
    """`find_*` labels of the terms that average over atoms."""
    under_force: tuple[str, ...] = ()
    """Of the terms that average over frames but are also multiplied by `find_force`."""
    summed: tuple[str, ...] = ()
    """Of the terms that sum over frames."""
    all_summed: bool = False
    masked: bool = True
    """Whether padding and excluded types are left out of the count of atoms."""

    def weigh(self, backend: str, labels: dict[str, Any], per_atom: float, summed: float) -> float:
        """Correct the terms in `labels`, and return the factor for the loss as a whole."""
        for names, factor in (
            (self.per_atom, per_atom),
            (self.under_force, 1 / (per_atom or 1)),
            (self.summed, summed),
        ):
            for name in names:
                if name in labels and factor != 1:
                    labels[name] = (
                        _Flag(labels[name], factor) if backend == "pt" else float(labels[name]) * factor
                    )
        return summed if self.all_summed else 1.0


def terms_of(backend: str, kind: str, loss_func: str | None, label: str = "") -> Terms:
    """The terms of the loss of type `kind`, or an error if pieces of it do not add up."""
    if kind in ("ener", "ener_hess") and backend == "pd":
        per_atom = ("find_force", "find_atom_ener", "find_atom_pref")
        return Terms(per_atom, summed=("find_energy",) if loss_func == "mae" else (), masked=False)
    if kind in ("ener", "ener_hess"):
        return Terms(("find_force", "find_atom_ener"), under_force=("find_drdq",))
    if kind == "dos":
        return Terms(("find_atom_dos",))
    if kind == "tensor":
        return Terms((f"find_atom_{label}",))
    if kind == "property" and loss_func != "rmse":
        return Terms(all_summed=loss_func != "mape")
    name = f"{kind!r} with loss_func 'rmse'" if kind == "property" else repr(kind)
    raise ConfigError(
        f'The loss {name} cannot be weighted frame by frame, which max_atoms and "weight": "frames" need. '
        "Drop them, and use a smaller batch_size with acc_freq."
    )


def count_atoms(types: Any, terms: Terms, excluded: Sequence[int]) -> int:
    """The atoms that the per-atom terms average over, from the host array of atom types."""
    if not terms.masked:
        return int(types.size)
    return int((types >= 0).sum() - sum((types == t).sum() for t in set(excluded)))
