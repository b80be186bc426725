"""One large frame of water with its layers in pieces, beside the trainer alone.

python benchmarks/large_frame.py mace|nequip|dpa3|dpa3-dynamic DATA    # DATA holds DeePMD-kit's water
python benchmarks/large_frame.py plot runs    # time against memory, from the results that those left there

Each run is the trainer's own command, in a process of its own on one thread. Memory is the process's peak
above what it held when its optimizer was made. Time is the median CPU time of its last three updates, but for
the first. On several ranks, and with --device cuda, it is the time on the clock. On a GPU, memory is the
allocator's peak.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import inputs, processes, trainers, watch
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


class Run(NamedTuple):
    model: str
    atoms: int
    updates: int
    max_atoms: str | None = None
    """None is the trainer alone."""
    budget: int | None = None
    """The bytes for ACCUM_MAX_MEMORY."""
    ranks: int | None = None
    """Set for the runs that compare numbers of ranks."""


class Measured(NamedTuple):
    before: int
    added: float
    """In megabytes."""
    seconds: float
    weights: np.ndarray


def for_mace(frame: dict, folder: Path, run: Run) -> list[str]:
    import ase.io

    updates, max_atoms = run.updates, run.max_atoms
    (atoms,) = inputs.water_atoms(frame)
    atoms.info["REF_stress"] = np.zeros(6)
    ase.io.write(folder / "train.xyz", [atoms] * updates)
    ase.io.write(folder / "valid.xyz", atoms[:: len(atoms) // 8])
    command = [*inputs.MACE_WITH_ACCUM, f"--max_atoms={max_atoms}"] if max_atoms else inputs.MACE_ALONE
    if (run.ranks or 1) > 1:
        command += ["--global_batch_size=1", "--distributed", "--launcher=torchrun"]
    return [*command, *MACE.split(), f"--device={os.environ['DEVICE']}"]


def for_nequip(frame: dict, folder: Path, run: Run) -> list[str]:
    """Lightning gives every rank a frame, so each update also has one of a few atoms."""
    import ase.io

    (atoms,), ranks = inputs.water_atoms(frame), run.ranks or 1
    ase.io.write(folder / "train.xyz", [atoms, atoms[:: len(atoms) // 8]])
    ase.io.write(folder / "valid.xyz", atoms[:: len(atoms) // 8])
    max_atoms = int(run.max_atoms) if (run.max_atoms or "").isdecimal() else None
    job = trainers.Job(
        "NequIP", alone=not run.max_atoms, max_atoms=max_atoms, batch=2 // ranks, device=os.environ["DEVICE"]
    )
    config = trainers.nequip_config(job, folder, run.updates)
    config["training_module"]["model"] |= {"num_layers": 3, "num_features": 32, "radial_mlp_width": 128}
    config["trainer"] |= {"devices": ranks, "limit_val_batches": 0, "enable_checkpointing": False}
    del config["trainer"]["callbacks"][0]
    (folder / "config.yaml").write_text(json.dumps(config))
    return ["nequip.scripts.train", "-cp", str(folder), "-cn", "config"]


def for_dpa3(frame: dict, folder: Path, run: Run) -> list[str]:
    model, updates, max_atoms = run.model, run.updates, run.max_atoms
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
        training["accum"] |= {"global_acc_freq": 1, "step_unit": "update"}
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


def measure(run: Run, data: Path) -> Measured:
    device, frame = os.environ["DEVICE"], inputs.large_water(data, run.atoms // WATER_ATOMS)
    budget = {"ACCUM_MAX_MEMORY": f"{run.budget >> 20}M"} if run.budget else {}
    with processes.scratch() as folder:
        command = {"mace": for_mace, "nequip": for_nequip}.get(run.model, for_dpa3)(frame, folder, run)
        watching = [
            *processes.launcher(run.ranks or 1),
            *watch.COMMAND,
            "--updates",
            run.updates,
            "--device",
            device,
        ]
        processes.run([*watching, *command], folder, limit=3600, NUM_WORKERS="0", **budget)
        found = watch.Record.read(folder)
    times = np.diff(found.wall if device == "cuda" or run.ranks else found.cpu)
    added, seconds = (
        (found.training_peak - found.before_training) / 1e6,
        np.median(times[run.updates > 1 :][-3:]),
    )
    return Measured(int(found.before_training), added, float(seconds), found.weights)


def rows(args: argparse.Namespace) -> Iterator[list[object]]:
    def row(name: str, run: Run, found: Measured, other: Measured | None = None) -> list[object]:
        figures = [f"{found.added:.0f}", f"{found.added / run.atoms:.2f}", f"{found.seconds:.2f}"]
        figures.append(f"{1000 * found.seconds / run.atoms:.2f}")
        if other is None:
            return [name, run.atoms, *figures, "", "", ""]
        ratios = f"1/{other.added / found.added:.1f}", f"{found.seconds / other.seconds:.2f}"
        return [name, run.atoms, *figures, *ratios, f"{largest_difference(found.weights, other.weights):.0e}"]

    if args.both:
        run = Run(args.model, args.both, args.updates)
        yield row("The trainer alone", run, alone := measure(run, args.data))
        runs = {f"`max_atoms` {limit}": run._replace(max_atoms=limit) for limit in args.max_atoms}
        for share in args.rooms:
            budget = alone.before + int(share * alone.added * 1e6)
            runs[f"Room for {share:.0%}"] = run._replace(max_atoms="auto", budget=budget)
        curve = [(1.0, 1.0)]
        for name, each in runs.items():
            yield row(name, each, found := measure(each, args.data), alone)
            allowed = (each.budget - alone.before) / 1e6 if each.budget else found.added
            curve.append((allowed / alone.added, found.seconds / alone.seconds))
        args.out.mkdir(exist_ok=True)
        (args.out / f"large_frame_{args.model}.json").write_text(json.dumps(sorted(curve)))
    for atoms, limit in itertools.product(filter(None, args.large), args.max_atoms):
        run = Run(args.model, atoms, 1, limit)
        yield row(f"`max_atoms` {limit}", run, measure(run, args.data))
    if args.shared:
        run = Run(args.model, args.shared, max(args.updates - 1, 2), args.max_atoms[0], ranks=1)
        yield row("One rank", run, one := measure(run, args.data))
        yield row("Two ranks, over one", run, measure(run._replace(ranks=2), args.data), one)


def plot(folder: Path) -> None:
    from matplotlib.figure import Figure

    axis = (figure := Figure(figsize=(6, 3.6), layout="constrained")).subplots()
    for model, name in {"dpa3": "DPA-3", "mace": "MACE", "nequip": "NequIP"}.items():
        allowed, times = np.transpose(json.loads((folder / f"large_frame_{model}.json").read_text()))
        axis.plot(100 * allowed, times, marker="o", label=name)
    axis.set(
        xlabel="memory allowed (% of what the trainer alone adds)", ylabel="time, over the trainer's own"
    )
    axis.grid(alpha=0.3)
    axis.legend()
    figure.savefig(folder / "time_and_memory.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["mace", "nequip", "dpa3", "dpa3-dynamic", "plot"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--max_atoms", nargs="+", default=["32"])
    sizes = [0, *(WATER_ATOMS << doublings for doublings in range(8))]
    parser.add_argument("--both", type=int, choices=sizes, default=384, help="atoms, for both trainers")
    parser.add_argument(
        "--large", type=int, nargs="*", choices=sizes, default=[3072], help="atoms, for accum alone"
    )
    parser.add_argument("--shared", type=int, choices=sizes, default=768, help="atoms, on one rank and two")
    parser.add_argument("--rooms", type=float, nargs="*", default=[0.5, 0.8], help="shares of the trainer's")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder of the results for plot")
    parser.add_argument("--updates", type=int, default=7, help="only the last three are timed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    if args.model == "plot":
        return plot(args.data)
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
