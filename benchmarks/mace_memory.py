"""Peak memory and time of MACE on 16 frames of water: stock's one batch against accum's single frames.

python benchmarks/mace_memory.py DATA     # DATA holds data_0 of DeePMD-kit's water example
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import ase
import ase.io
import numpy as np

FRAMES, ATOMS = 16, 192
STOCK, ACCUM = ["-m", "mace.cli.run_train"], ["-m", "accum", "mace"]
# name: command, frames a batch, more flags
RUNS = {
    "stock, 1 frame": (STOCK, 1, []),
    "stock, 16 frames": (STOCK, FRAMES, []),
    f"accum, 16 frames, `--max_atoms {ATOMS}`": (ACCUM, FRAMES, [f"--max_atoms={ATOMS}"]),
    "accum, 1 frame, which fits": (ACCUM, 1, []),
}


def write_frames(system: Path, folder: Path) -> None:
    symbols = np.array((system / "type_map.raw").read_text().split())[np.loadtxt(system / "type.raw", int)]
    coord, box, energy, force = (
        np.load(system / "set.000" / f"{name}.npy").astype(float)
        for name in ("coord", "box", "energy", "force")
    )
    frames = []
    for i in range(FRAMES + 1):
        atoms = ase.Atoms(symbols, coord[i].reshape(-1, 3), cell=box[i].reshape(3, 3), pbc=True)
        atoms.info["REF_energy"], atoms.arrays["REF_forces"] = energy[i].item(), force[i].reshape(-1, 3)
        frames.append(atoms)
    ase.io.write(folder / "train.xyz", frames[:FRAMES])
    ase.io.write(folder / "valid.xyz", frames[FRAMES:])


def measure(command: list[str], flags: list[str], data: Path) -> tuple[float, float]:
    """The process's peak memory in MiB, and the median seconds of an update, by MACE's own record."""
    files = [f"--train_file={data / 'train.xyz'}", f"--valid_file={data / 'valid.xyz'}"]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder) / "output.txt", "w+") as output:
        process = subprocess.Popen(
            [sys.executable, *command, "--name=water", "--E0s=average", "--plot=False", *files, *flags],
            cwd=folder,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=output,
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            output.seek(0)
            raise SystemExit(output.read())
        (results,) = Path(folder).glob("results/*_train.txt")
        records = map(json.loads, results.read_text().splitlines())
        times = [record["time"] for record in records if record["mode"] == "opt"]
    return usage.ru_maxrss / 1024, statistics.median(times[1:])  # TorchScript compiles during the first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--hidden_irreps", default="16x0e")
    parser.add_argument("--r_max", default="4.0")
    parser.add_argument("--epochs", type=int, default=6, help="of the runs with 16 frames; at least 2")
    args = parser.parse_args()
    model = [f"--hidden_irreps={args.hidden_irreps}", f"--r_max={args.r_max}"]
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        write_frames(args.data / "data_0", Path(folder))
        for name, (command, frames, more) in RUNS.items():
            size = [f"--batch_size={frames}", f"--max_num_epochs={args.epochs if frames > 1 else 2}"]
            peak, seconds = measure(command, [*model, *size, *more], Path(folder))
            rows[name] = peak, seconds / frames
    (one, _), (whole, stock_time), *_ = rows.values()
    print("| Run | Peak, MiB | Added to one frame, as a share of stock's | ms a frame | Over stock's 16 |")
    print("| --- | --- | --- | --- | --- |")
    for name, (peak, time) in rows.items():
        share = (peak - one) / (whole - one)
        print(f"| {name} | {peak:.0f} | {share:.3f} | {1000 * time:.0f} | {time / stock_time:.2f} |")


if __name__ == "__main__":
    main()
