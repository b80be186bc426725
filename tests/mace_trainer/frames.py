"""Molecules mixed with periodic water, as extxyz. Labels that the generated systems lack are random."""

import ase
import ase.io
import numpy as np


def read(folder, rows, rng):
    symbols = np.array((folder / "type_map.raw").read_text().split())[np.loadtxt(folder / "type.raw", int)]
    arrays = {path.stem: np.load(path).astype(float) for path in (folder / "set.000").glob("*.npy")}
    for row in rows:
        box = {"cell": arrays["box"][row].reshape(3, 3), "pbc": True} if "box" in arrays else {}
        atoms = ase.Atoms(symbols, arrays["coord"][row].reshape(-1, 3), **box)
        atoms.arrays["REF_forces"] = arrays["force"][row].reshape(-1, 3)
        atoms.arrays["REF_charges"] = rng.normal(0, 0.1, len(atoms))
        atoms.arrays["REF_magmom"], atoms.arrays["REF_magforces"] = rng.normal(0, 0.3, (2, len(atoms), 3))
        atoms.info = {
            "REF_energy": (arrays["energy"][row] - arrays["energy"].mean()).item(),
            "REF_dipole": rng.normal(size=3),
            "polarizability": rng.normal(size=9),
            "config_weight": rng.uniform(0.5, 2),
        }
        if box:
            atoms.info |= {"REF_stress": rng.normal(0, 0.1, 9), "REF_virials": rng.normal(0, 30, 9)}
        yield atoms


def write_sets(source, folder):
    rng = np.random.default_rng(0)
    for name, molecules, water in (("train", range(4), [0, 1]), ("other", [4, 5], [2]), ("valid", [6], [3])):
        frames = [
            a for system in sorted((source / "molecules").iterdir()) for a in read(system, molecules, rng)
        ]
        frames += read(source / "water" / "data_0", water, rng)
        ase.io.write(folder / f"{name}.xyz", frames)
    return folder
