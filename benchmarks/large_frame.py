"""One large frame of water with its layers in pieces, beside the trainer alone.

python benchmarks/large_frame.py mace|dpa3|dpa3-dynamic DATA    # DATA holds data_0 of DeePMD-kit's water

Each run is the trainer's own command, in a process of its own on one thread. Memory is the process's peak
above what it held when its optimizer was made. Time is the CPU time of its last update. With --device cuda,
they are the peak of the GPU's allocator, and the time on the clock.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ATOMS = 192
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


def water(data: Path, copies: int) -> dict[str, np.ndarray]:
    """The first frame, doubled along each axis in turn until it has so many copies."""
    frame = {
        name: np.load(data / f"data_0/set.000/{name}.npy")[0].astype(float).reshape(-1, 3)
        for name in ("coord", "box", "force")
    }
    for doubling in range(copies.bit_length() - 1):
        frame["coord"] = np.concatenate([frame["coord"], frame["coord"] + frame["box"][doubling % 3]])
        frame["box"][doubling % 3] *= 2
    frame["force"] = np.tile(frame["force"], (copies, 1))
    frame["types"] = np.tile(np.loadtxt(data / "data_0/type.raw", int), copies)
    return frame | {"energy": np.array(-100.0 * copies)}


def for_mace(frame: dict, folder: Path, updates: int, max_atoms: str | None, _: str) -> list[str]:
    import ase.io

    atoms = ase.Atoms(np.array([8, 1])[frame["types"]], frame["coord"], cell=frame["box"], pbc=True)
    atoms.info = {"REF_energy": float(frame["energy"]), "REF_stress": np.zeros(6)}
    atoms.arrays["REF_forces"] = frame["force"]
    ase.io.write(folder / "train.xyz", [atoms] * updates)
    ase.io.write(folder / "valid.xyz", atoms[:: len(atoms) // 8])
    command = ["accum", "mace", f"--max_atoms={max_atoms}"] if max_atoms else ["mace.cli.run_train"]
    return [*command, *MACE.split(), f"--device={os.environ['DEVICE']}"]


def for_dpa3(frame: dict, folder: Path, updates: int, max_atoms: str | None, model: str) -> list[str]:
    (folder / "water/set.000").mkdir(parents=True)
    np.savetxt(folder / "water/type.raw", frame["types"], "%d")
    for name in ("coord", "box", "force", "energy"):
        np.save(folder / f"water/set.000/{name}.npy", frame[name].reshape(1, -1))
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


def watch(updates: int, module: str, *arguments: str) -> None:
    """Runs a trainer, and ends it with result.npz after so many updates."""
    import psutil
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    times, held, make = [], [], torch.optim.Optimizer.__init__
    on_gpu = os.environ["DEVICE"] == "cuda"

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() if on_gpu else time.process_time()

    def made(*args: object) -> None:
        make(*args)
        ctypes.CDLL(None).malloc_trim(0)
        held.append(torch.cuda.memory_allocated() if on_gpu else psutil.Process().memory_info().rss)
        times[:] = [now()]

    def stepped(optimizer: torch.optim.Optimizer, *_: object) -> None:
        times.append(now())
        if len(times) > updates:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            added = (torch.cuda.max_memory_allocated() if on_gpu else peak) - held[0]
            weights = torch.cat(
                [p.detach().cpu().ravel() for group in optimizer.param_groups for p in group["params"]]
            )
            np.savez("result.npz", added=added / 1e6, seconds=times[-1] - times[-2], weights=weights)
            os._exit(0)

    torch.optim.Optimizer.__init__ = made
    register_optimizer_step_post_hook(stepped)
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")


def measure(model: str, frame: dict, updates: int, max_atoms: str | None) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as name:
        command = (for_mace if model == "mace" else for_dpa3)(frame, Path(name), updates, max_atoms, model)
        threads = dict.fromkeys(("OMP_NUM_THREADS", "DP_INTRA_OP_PARALLELISM_THREADS"), "1")
        done = subprocess.run(
            [sys.executable, Path(__file__).resolve(), "watch", str(updates), *command],
            cwd=name,
            env={**os.environ, **threads, "NUM_WORKERS": "0"},
            capture_output=True,
            text=True,
        )
        if not (Path(name) / "result.npz").exists():
            raise SystemExit(done.stdout + done.stderr)
        return dict(np.load(Path(name) / "result.npz"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["mace", "dpa3", "dpa3-dynamic"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--max_atoms", nargs="+", default=["32"])
    sizes = [0, *(ATOMS << doublings for doublings in range(8))]
    parser.add_argument("--both", type=int, choices=sizes, default=384, help="atoms, for both trainers")
    parser.add_argument("--large", type=int, choices=sizes, default=3072, help="atoms, for accum alone")
    parser.add_argument("--updates", type=int, default=3, help="TorchScript optimises during the first two")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    os.environ["DEVICE"] = args.device  # which DeePMD-kit reads
    print("| Run | Atoms | Added, MB | MB an atom | Update, s | ms an atom | Memory | Time | Weights |")
    print("| --- " * 9 + "|")
    runs = [(args.both, args.updates, limit) for limit in (None, *args.max_atoms) if args.both]
    runs += [(args.large, 1, limit) for limit in args.max_atoms if args.large]
    stock = None
    for atoms, updates, limit in runs:
        found = measure(args.model, water(args.data, atoms // ATOMS), updates, limit)
        stock = stock if limit else found
        added, seconds, versus = found["added"], found["seconds"], "| |"
        if limit and atoms == args.both:
            versus = f"1/{stock['added'] / added:.1f} | {seconds / stock['seconds']:.2f} | "
            versus += f"{np.abs(found['weights'] - stock['weights']).max():.0e}"
        name = f"`max_atoms` {limit}" if limit else "The trainer alone"
        figures = f"{added:.0f} | {added / atoms:.2f} | {seconds:.2f} | {1000 * seconds / atoms:.2f}"
        print(f"| {name} | {atoms} | {figures} | {versus} |", flush=True)


if __name__ == "__main__":
    watch(int(sys.argv[2]), *sys.argv[3:]) if sys.argv[1:2] == ["watch"] else main()
