"""Tiny data sets, in DeePMD-kit's formats. Labels are random: only equality between runs is tested."""

from pathlib import Path

import numpy as np

ATOMS = 6
TYPES = np.array([0, 0, 1, 1, 1, 1])
_GRID = np.array([(x, y, z) for x in (0, 1.6) for y in (0, 1.6) for z in (0, 1.6)])


def frames(count=4, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {
        "energy": 1,
        "force": 3 * ATOMS,
        "virial": 9,
        "atom_ener": ATOMS,
        "dipole": 3,
        "atom_dipole": 3 * ATOMS,
        "dos": 3,
        "atom_dos": 3 * ATOMS,
        "gap": 2,
        "spin": 3 * ATOMS,
        "force_mag": 3 * ATOMS,
        "drdq": 3 * ATOMS * 2,
        "atom_population": 2 * ATOMS,
    }
    return {
        "coord": (_GRID[:ATOMS] + rng.normal(0, 0.2, (count, ATOMS, 3))).reshape(count, -1),
        "box": np.tile(np.eye(3).ravel() * 4.5, (count, 1)),
        "atom_pref": rng.uniform(size=(count, ATOMS)),
        **{name: rng.normal(size=(count, size)) for name, size in shapes.items()},
    }


def write(folder, values, types=TYPES):
    """`types` may have a row for each frame, with -1 for padding."""
    (folder / "set.000").mkdir(parents=True)
    (folder / "type_map.raw").write_text("A\nB\n")
    np.savetxt(folder / "type.raw", types if types.ndim == 1 else np.zeros(types.shape[1]), fmt="%d")
    if types.ndim == 2:
        np.save(folder / "set.000" / "real_atom_types.npy", types)
    for name, value in values.items():
        np.save(folder / "set.000" / f"{name}.npy", value)
    return str(folder)


def add_set(system, values):
    folder = Path(system) / f"set.{len(list(Path(system).glob('set.*'))):03d}"
    folder.mkdir()
    for name, value in values.items():
        np.save(folder / f"{name}.npy", value)
    return system


def hdf5(path, *folders):
    import h5py

    with h5py.File(path, "w") as file:
        for folder in map(Path, folders):
            file[f"{folder.name}/type.raw"] = np.loadtxt(folder / "type.raw", int)
            for array in folder.glob("set.*/*.npy"):
                file[str(array.relative_to(folder.parent))] = np.load(array)
    return str(path)


def padded(folder, sizes=(6, 3, 5, 2)):
    types = np.array([[t if i < n else -1 for i, t in enumerate([0, 1, 1, 0, 1, 1])] for n in sizes])
    return write(folder, frames(len(sizes)), types)


def lmdb(path, sizes=(6, 6, 6, 6), without_forces=(), **metadata):
    import lmdb
    import msgpack

    def array(value):
        return {"type": str(value.dtype), "shape": list(value.shape), "data": value.tobytes()}

    values = frames(len(sizes))
    with lmdb.open(str(path), map_size=1 << 22) as database, database.begin(write=True) as txn:
        for i, n in enumerate(sizes):
            frame = {
                "coords": array(values["coord"][i].reshape(-1, 3)[:n]),
                "forces": array(values["force"][i].reshape(-1, 3)[:n]),
                "cells": array(values["box"][i].reshape(3, 3)),
                "energies": array(values["energy"][i]),
                "gap": array(values["gap"][i]),
                "atom_types": array(TYPES[:n]),
                "atom_numbs": np.bincount(TYPES[:n], minlength=2).tolist(),
            }
            if i in without_forces:
                del frame["forces"]
            txn.put(f"{i:012d}".encode(), msgpack.packb(frame))
        meta = {
            "nframes": len(sizes),
            "frame_idx_fmt": "012d",
            "type_map": ["A", "B"],
            "frame_nlocs": list(sizes),
        }
        txn.put(b"__metadata__", msgpack.packb({**meta, **metadata, "system_info": {"natoms": [2, 4]}}))
    return str(path)
