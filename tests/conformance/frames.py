"""Generated periodic frames of hydrogen and oxygen, labelled by a pair potential."""

import numpy as np
import substances

SYMBOLS = ["H", "O"]


def frame(atoms, spacing, seed):
    """So many atoms on a rattled cubic lattice."""
    rng, across = np.random.default_rng(seed), int(np.ceil(atoms ** (1 / 3)))
    sites = np.stack(np.unravel_index(np.arange(atoms), [across] * 3), 1)
    positions, side = spacing * sites + rng.uniform(-0.25, 0.25, (atoms, 3)), spacing * across
    energy, forces = substances.labels(positions, side)
    return {
        "positions": positions,
        "side": side,
        "types": np.arange(atoms) % 2,
        "energy": energy,
        "forces": forces,
    }


def small(mixed_sizes=True, seed=0):
    """Four frames of different densities, with 48 atoms in all."""
    sizes = (12, 5, 22, 9) if mixed_sizes else (12,) * 4
    return [frame(atoms, 1.6 + 0.15 * at, seed + at) for at, atoms in enumerate(sizes)]


def sparse_then_dense():
    """At a cutoff of 5 Å the first has about 6 neighbours an atom, and the second 90."""
    return [frame(343, 4.2, 0), frame(343, 1.8, 1)]


def write_xyz(path, frames):
    lines = []
    for each in frames:
        cell = " ".join(map(str, (each["side"] * np.eye(3)).ravel()))
        properties = "Properties=species:S:1:pos:R:3:forces:R:3"
        lines += [len(each["types"]), f'Lattice="{cell}" {properties} energy={each["energy"]} pbc="T T T"']
        for kind, *rows in zip(each["types"], each["positions"], each["forces"], strict=True):
            lines.append(" ".join([SYMBOLS[kind], *map(str, np.concatenate(rows))]))
    path.write_text("\n".join(map(str, lines)) + "\n")
