"""Peak memory and time of MACE on 16 frames of water: stock's one batch against accum's single frames.

python benchmarks/mace_memory.py DATA     # DATA holds data_0 of DeePMD-kit's water example
"""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path

import ase.io
from harness import inputs, processes
from harness.figures import table

FRAMES, ATOMS = 16, 192
STOCK, ACCUM = inputs.MACE_ALONE, inputs.MACE_WITH_ACCUM
# name: command, frames a batch, more flags
RUNS = {
    "stock, 1 frame": (STOCK, 1, []),
    "stock, 16 frames": (STOCK, FRAMES, []),
    f"accum, 16 frames, `--max_atoms {ATOMS}`": (ACCUM, FRAMES, [f"--max_atoms={ATOMS}"]),
    "accum, 1 frame, which fits": (ACCUM, 1, []),
}


def write_frames(system: Path, folder: Path) -> None:
    frames = inputs.water_atoms(inputs.first_frames(inputs.read_system(system), FRAMES + 1))
    ase.io.write(folder / "train.xyz", frames[:FRAMES])
    ase.io.write(folder / "valid.xyz", frames[FRAMES:])


def measure(command: list[str], flags: list[str], data: Path) -> tuple[float, float]:
    """The process's peak memory in MiB, and the median seconds of an update, by MACE's own record."""
    files = [f"--train_file={data / 'train.xyz'}", f"--valid_file={data / 'valid.xyz'}"]
    common = ["--name=water", "--E0s=average", "--plot=False"]
    with processes.scratch() as folder:
        peak = processes.run([sys.executable, "-m", *command, *common, *files, *flags], folder).peak
        times = [record["time"] for record in inputs.mace_updates(folder)]
    return peak / 2**20, statistics.median(times[1:])  # TorchScript compiles during the first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--hidden_irreps", default="16x0e")
    parser.add_argument("--r_max", default="4.0")
    parser.add_argument("--epochs", type=int, default=6, help="of the runs with 16 frames; at least 2")
    args = parser.parse_args()
    model = [f"--hidden_irreps={args.hidden_irreps}", f"--r_max={args.r_max}"]
    rows = {}
    with processes.scratch() as folder:
        write_frames(args.data / "data_0", folder)
        for name, (command, frames, more) in RUNS.items():
            size = [f"--batch_size={frames}", f"--max_num_epochs={args.epochs if frames > 1 else 2}"]
            peak, seconds = measure(command, [*model, *size, *more], folder)
            rows[name] = peak, seconds / frames
    (one, _), (whole, stock_time), *_ = rows.values()
    header = [
        "Run",
        "Peak, MiB",
        "Added to one frame, as a share of stock's",
        "ms a frame",
        "Over stock's 16",
    ]
    cells = (
        [
            name,
            f"{peak:.0f}",
            f"{(peak - one) / (whole - one):.3f}",
            f"{1000 * time:.0f}",
            f"{time / stock_time:.2f}",
        ]
        for name, (peak, time) in rows.items()
    )
    table(None, header, cells)


if __name__ == "__main__":
    main()
