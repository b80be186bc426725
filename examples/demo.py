"""Trains a DeePMD model of argon on both backends with 16 frames an update packed into few passes.

It then verifies the gradient, and times it with and without packing.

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
    shifts = side * np.array(list(itertools.product(range(-2, 3), repeat=3)))
    vectors = positions[:, None, None] - positions[None, :, None] + shifts
    distances = np.linalg.norm(vectors, axis=-1)
    near = (distances > 0) & (distances < CUTOFF)
    distances = np.where(near, distances, CUTOFF)
    six, six_at_cutoff = (SIGMA / distances) ** 6, (SIGMA / CUTOFF) ** 6
    energy = 2 * EPSILON * (six * six - six - (six_at_cutoff**2 - six_at_cutoff)).sum()
    push = near * 24 * EPSILON * (2 * six * six - six) / distances**2
    return energy, (push[..., None] * vectors).sum(axis=(1, 2))


def write_system(folder: Path, frames: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    cell = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2
    sides = LATTICE * rng.uniform(0.97, 1.03, frames)
    positions = [cell * side + rng.normal(0, 0.15, cell.shape) for side in sides]
    energies, forces = zip(*map(lennard_jones, positions, sides), strict=True)
    (folder / "set.000").mkdir(parents=True, exist_ok=True)
    (folder / "type.raw").write_text("0\n" * len(cell))
    boxes = [np.eye(3) * side for side in sides]
    for name, values in {"coord": positions, "box": boxes, "energy": energies, "force": forces}.items():
        np.save(folder / "set.000" / f"{name}.npy", np.reshape(values, (frames, -1)))


INPUT = {
    "model": {
        "type_map": ["Ar"],
        "descriptor": {
            "type": "se_e2_a", "sel": [20], "rcut_smth": 1.0, "rcut": CUTOFF,
            "neuron": [8, 16], "axis_neuron": 4, "type_one_side": True, "seed": 1,
        },
        "fitting_net": {"neuron": [16, 16], "seed": 1},
    },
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


def on_both(command: str, out: Path) -> list[str]:
    """Run `accum --pt COMMAND` and `accum --pd COMMAND` side by side, and return what each printed."""
    environment, running = {**os.environ, "OMP_NUM_THREADS": "1"}, []
    for backend in BACKENDS:
        words = [sys.executable, "-m", "accum", f"--{backend}", command, "input.json", "--skip-neighbor-stat"]
        with (out / backend / f"{command}.log").open("w") as log:
            options = {"cwd": out / backend, "env": environment, "stdout": subprocess.PIPE, "stderr": log}
            running.append(subprocess.Popen(words, text=True, **options))  # type: ignore[call-overload]
    printed = [process.communicate()[0] for process in tqdm(running, desc=command, disable=None, leave=False)]
    for backend, process, text in zip(BACKENDS, running, printed, strict=True):
        if process.returncode:
            sys.exit(f"{text}accum --{backend} {command} failed; see {out / backend / command}.log")
    return printed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"))
    out = parser.parse_args().out
    write_system(out / "train", 200, seed=0)
    write_system(out / "valid", 32, seed=1)
    for backend in BACKENDS:
        (out / backend).mkdir(exist_ok=True)
        (out / backend / "input.json").write_text(json.dumps(INPUT, indent=2))
    print(f"Training on both backends in {out}, at batch_size 1 and acc_freq 16, packed ...", flush=True)
    on_both("train", out)
    curves = [np.genfromtxt(out / backend / "lcurve.out", names=True) for backend in BACKENDS]
    print("\nValidation force error (meV/Å)\n  frames  PyTorch   Paddle")
    for rows in zip(*curves, strict=True):
        print(f"{rows[0]['step']:8.0f}", *(f"{1e3 * row['rmse_f_val']:8.1f}" for row in rows))
    for backend, text in zip(BACKENDS, on_both("verify", out), strict=True):
        print(f"\naccum --{backend} verify input.json\n{text}", end="")


if __name__ == "__main__":
    main()
