"""One large frame of water with its layers in pieces, beside the trainer alone.

python benchmarks/large_frame.py mace|dpa3|dpa3-dynamic DATA    # DATA holds data_0 of DeePMD-kit's water

Each run is the trainer's own command, in a process of its own on one thread. Memory is the process's peak
above what it held when its optimizer was made. Time is the CPU time of its last update. With --device cuda,
they are the peak of the GPU's allocator, and the time on the clock.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import inputs, processes, watch
from harness.figures import largest_difference, table
from harness.inputs import WATER_ATOMS

MACE = "--name=water --E0s=average --plot=False --hidden_irreps=32x0e+32x1o --r_max=5 --loss=stress"
MACE += (
    " --batch_size=1 --max_num_epochs=1 --scaling=no_scaling --train_file=train.xyz --valid_file=valid.xyz"
)
# Half as wide as DeePMD-kit's example, with fewer angles. The trainer alone still takes 9 GB for 384 atoms.
REPFLOW = {"n_dim": 64, "e_dim": 32, "a_dim": 16, "nlayers": 6, "axis_neuron": 4, "fix_stat_std": 0.3}
REPFLOW |= {"e_rcut": 6.0, "e_rcut_smth": 5.3, "e_sel": 120, "a_rcut": 3.5, "a_rcut_smth": 3.0, "a_sel": 20}
REPFLOW |= {
    "a_compress_rate": 1,
    "a_compress_e_rate": 2,
    "a_compress_use_split": True,
    "smooth_edge_update": True,
}


def for_mace(frame: dict, folder: Path, updates: int, max_atoms: str | None, _: str) -> list[str]:
    import ase.io

    (atoms,) = inputs.water_atoms(frame)
    atoms.info["REF_stress"] = np.zeros(6)
    ase.io.write(folder / "train.xyz", [atoms] * updates)
    ase.io.write(folder / "valid.xyz", atoms[:: len(atoms) // 8])
    command = [*inputs.MACE_WITH_ACCUM, f"--max_atoms={max_atoms}"] if max_atoms else inputs.MACE_ALONE
    return [*command, *MACE.split(), f"--device={os.environ['DEVICE']}"]


def for_dpa3(frame: dict, folder: Path, updates: int, max_atoms: str | None, model: str) -> list[str]:
    inputs.write_system(folder / "water", frame)
    common = {"precision": "float64", "seed": 1}
    repflow = REPFLOW | ({"use_dynamic_sel": True, "sel_reduce_factor": 1.0} if "dynamic" in model else {})
    training = {
        "training_data": {"systems": ["water"], "batch_size": 1},
        "numb_steps": updates + 1,
        "seed": 1,
    }
    if max_atoms:
        training["accum"] = {"max_atoms": int(max_atoms) if max_atoms.isdecimal() else max_atoms}
    config = {
        "model": {
            "type_map": ["O", "H"],
            "descriptor": {"type": "dpa3", "repflow": repflow, **common},
            "fitting_net": {"neuron": [240] * 3, **common},
            "data_stat_nbatch": 1,
        },
        "learning_rate": {"type": "exp", "start_lr": 1e-3, "stop_lr": 1e-4, "decay_steps": 1},
        "loss": {"type": "ener"},
        "training": training,
    }
    (folder / "input.json").write_text(json.dumps(config))
    return ["accum" if max_atoms else "deepmd", "--pt", "train", "input.json", "--skip-neighbor-stat"]


def measure(model: str, frame: dict, updates: int, max_atoms: str | None) -> tuple[float, float, np.ndarray]:
    """The megabytes added, the seconds of the last update, and the weights."""
    device = os.environ["DEVICE"]
    with processes.scratch() as folder:
        command = (for_mace if model == "mace" else for_dpa3)(frame, folder, updates, max_atoms, model)
        watching = [sys.executable, *watch.COMMAND, "--updates", updates, "--device", device]
        processes.run([*watching, *command], folder, limit=3600, NUM_WORKERS="0")
        found = watch.Record.read(folder)
    times = found.wall if device == "cuda" else found.cpu
    return (found.peak - found.before_training) / 1e6, times[-1] - times[-2], found.weights


def rows(args: argparse.Namespace) -> Iterator[list[object]]:
    runs = [(args.both, args.updates, limit) for limit in (None, *args.max_atoms) if args.both]
    runs += [(args.large, 1, limit) for limit in args.max_atoms if args.large]
    for atoms, updates, limit in runs:
        frame, versus = inputs.large_water(args.data, atoms // WATER_ATOMS), ["", "", ""]
        added, seconds, weights = measure(args.model, frame, updates, limit)
        if not limit:
            stock_added, stock_seconds, stock_weights = added, seconds, weights
        elif atoms == args.both:
            apart = largest_difference(weights, stock_weights)
            versus = [f"1/{stock_added / added:.1f}", f"{seconds / stock_seconds:.2f}", f"{apart:.0e}"]
        figures = [f"{added:.0f}", f"{added / atoms:.2f}", f"{seconds:.2f}", f"{1000 * seconds / atoms:.2f}"]
        yield [f"`max_atoms` {limit}" if limit else "The trainer alone", atoms, *figures, *versus]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["mace", "dpa3", "dpa3-dynamic"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--max_atoms", nargs="+", default=["32"])
    sizes = [0, *(WATER_ATOMS << doublings for doublings in range(8))]
    parser.add_argument("--both", type=int, choices=sizes, default=384, help="atoms, for both trainers")
    parser.add_argument("--large", type=int, choices=sizes, default=3072, help="atoms, for accum alone")
    parser.add_argument("--updates", type=int, default=3, help="TorchScript optimises during the first two")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    os.environ["DEVICE"] = args.device  # which DeePMD-kit reads
    header = [
        "Run",
        "Atoms",
        "Added, MB",
        "MB an atom",
        "Update, s",
        "ms an atom",
        "Memory",
        "Time",
        "Weights",
    ]
    table(None, header, rows(args))


if __name__ == "__main__":
    main()
