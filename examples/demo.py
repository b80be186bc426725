"""Trains DeePMD models of argon: one large frame in pieces, beside `dp`, and small ones on both backends.

The data are generated here: rattled fcc cells, labelled with the Lennard-Jones potential.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

EPSILON, SIGMA, LATTICE, CUTOFF = 0.0104, 3.40, 5.26, 5.0  # eV and Å
BACKENDS = ("pt", "pd")


def lennard_jones(positions: Any, side: float) -> tuple[float, Any]:
    """The energy and forces in a periodic cube, with the potential shifted to 0 at the cutoff."""
    images = round(CUTOFF / side)
    shifts = side * np.array(list(itertools.product(range(-images, images + 1), repeat=3)))
    vectors = positions[:, None, None] - positions[None, :, None]
    vectors = vectors - side * np.round(vectors / side) + shifts
    distances = np.linalg.norm(vectors, axis=-1)
    near = (distances > 0) & (distances < CUTOFF)
    distances = np.where(near, distances, CUTOFF)
    six, six_at_cutoff = (SIGMA / distances) ** 6, (SIGMA / CUTOFF) ** 6
    energy = 2 * EPSILON * (six * six - six - (six_at_cutoff**2 - six_at_cutoff)).sum()
    push = near * 24 * EPSILON * (2 * six * six - six) / distances**2
    return energy, (push[..., None] * vectors).sum(axis=(1, 2))


def write_system(folder: Path, frames: int, seed: int, cells: int = 1) -> None:
    """Each frame is a cube of `cells` cells a side."""
    rng = np.random.default_rng(seed)
    cell = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2
    cell = (np.indices([cells] * 3).reshape(3, -1).T[:, None] + cell).reshape(-1, 3) / cells
    sides = cells * LATTICE * rng.uniform(0.97, 1.03, frames)
    positions = [cell * side + rng.normal(0, 0.15, cell.shape) for side in sides]
    energies, forces = zip(*map(lennard_jones, positions, sides), strict=True)
    (folder / "set.000").mkdir(parents=True, exist_ok=True)
    (folder / "type.raw").write_text("0\n" * len(cell))
    boxes = [np.eye(3) * side for side in sides]
    for name, values in {"coord": positions, "box": boxes, "energy": energies, "force": forces}.items():
        np.save(folder / "set.000" / f"{name}.npy", np.reshape(values, (frames, -1)))


MODEL = {
    "type_map": ["Ar"],
    "descriptor": {
        "type": "se_e2_a", "sel": [20], "rcut_smth": 1.0, "rcut": CUTOFF,
        "neuron": [8, 16], "axis_neuron": 4, "type_one_side": True, "seed": 1,
    },
    "fitting_net": {"neuron": [16, 16], "seed": 1},
}  # fmt: skip
INPUT = {
    "model": MODEL,
    "learning_rate": {"type": "exp", "start_lr": 0.01, "stop_lr": 0.0005, "decay_steps": 80},
    "loss": {"type": "ener", "start_pref_e": 1, "limit_pref_e": 1, "start_pref_f": 100, "limit_pref_f": 100},
    "training": {
        "training_data": {"systems": ["../train"], "batch_size": 1},
        "validation_data": {"systems": ["../valid"], "batch_size": 32},
        "numb_steps": 2400,
        "acc_freq": 16,
        "accum": {"pack": True, "noise_scale": True},
        "gradient_max_norm": 5.0,
        "seed": 1,
        "disp_freq": 240,
    },
}  # fmt: skip


def start(module: str, backend: str, command: str, folder: Path) -> subprocess.Popen[str]:
    words = [sys.executable, "-m", module, f"--{backend}", command, "input.json", "--skip-neighbor-stat"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    with (folder / f"{command}.log").open("w") as log:
        return subprocess.Popen(
            words, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=log, text=True
        )


def on_both(command: str, out: Path) -> list[str]:
    """Run `accum --pt COMMAND` and `accum --pd COMMAND` side by side, and return what each printed."""
    running = [start("accum", backend, command, out / backend) for backend in BACKENDS]
    printed = [process.communicate()[0] for process in tqdm(running, desc=command, disable=None, leave=False)]
    for backend, process, text in zip(BACKENDS, running, printed, strict=True):
        if process.returncode:
            sys.exit(f"{text}accum --{backend} {command} failed; see {out / backend / command}.log")
    return printed


def one_large_frame(out: Path) -> None:
    """The same five updates by `dp`, and by accum in pieces of 100 atoms."""
    write_system(out / "large", 1, seed=2, cells=7)
    training = {"training_data": {"systems": ["../large"], "batch_size": 1}, "numb_steps": 5, "seed": 1}
    print(f"Training on one frame of {4 * 7**3} atoms in {out} ...\n", flush=True)
    for name, module, keys in (("dp", "deepmd", {}), ("accum", "accum", {"accum": {"max_atoms": 100}})):
        config = {**INPUT, "model": {**MODEL, "data_stat_nbatch": 1}, "training": training | keys}
        (out / name).mkdir(exist_ok=True)
        (out / name / "input.json").write_text(json.dumps(config, indent=2))
        _, status, usage = os.wait4(start(module, "pt", "train", out / name).pid, 0)
        if status:
            sys.exit(f"{name} failed; see {out / name}/train.log")
        how = "in pieces of 100 atoms" if keys else "whole"
        print(f"  {name:6}{how:24}{usage.ru_maxrss / 1024:6.0f} MiB at its peak", flush=True)
    import torch  # only now, since a child's peak starts at its parent's size

    whole, cut = (torch.load(out / name / "model.ckpt.pt")["model"] for name in ("dp", "accum"))
    gap = (
        torch.cat([(whole[k] - cut[k]).ravel() for k in whole if k.endswith(("matrix", "bias"))]).abs().max()
    )
    print(f"  Their weights differ by at most {gap:.0e}.\n")


def many_small_frames(out: Path) -> None:
    write_system(out / "train", 200, seed=0)
    write_system(out / "valid", 32, seed=1)
    for backend in BACKENDS:
        (out / backend).mkdir(exist_ok=True)
        (out / backend / "input.json").write_text(json.dumps(INPUT, indent=2))
    print("Training on cells of 4 atoms on both backends, 16 packed into an update ...", flush=True)
    on_both("train", out)
    curves = [np.genfromtxt(out / backend / "lcurve.out", names=True) for backend in BACKENDS]
    print("\nValidation force error (meV/Å)\n  frames  PyTorch   Paddle")
    for rows in zip(*curves, strict=True):
        print(f"{rows[0]['step']:8.0f}", *(f"{1e3 * row['rmse_f_val']:8.1f}" for row in rows))
    for backend, text in zip(BACKENDS, on_both("verify", out), strict=True):
        print(f"\naccum --{backend} verify input.json\n{text}", end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"))
    out = parser.parse_args().out
    one_large_frame(out)
    many_small_frames(out)


if __name__ == "__main__":
    main()
