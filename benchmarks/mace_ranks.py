"""MACE on one rank and two, alone and through accum, with 16 frames of mixed size in an update.

python benchmarks/mace_ranks.py DATA     # DATA holds train.xyz and valid.xyz, with REF_energy and REF_forces
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

import ase.io
from harness import inputs, processes
from harness.figures import table

BATCH = 16
STOCK, ACCUM = inputs.MACE_ALONE, inputs.MACE_WITH_ACCUM
# name: ranks, command
RUNS = {
    "MACE, one rank": (1, [*STOCK, f"--batch_size={BATCH}"]),
    "accum, one rank": (1, [*ACCUM, f"--global_batch_size={BATCH}"]),
    "MACE, two ranks": (2, [*STOCK, f"--batch_size={BATCH // 2}"]),
    "accum, two ranks": (2, [*ACCUM, f"--global_batch_size={BATCH}"]),
}


def measure(ranks: int, command: list[str]) -> float:
    """The mean seconds of an update by MACE's own record. TorchScript compiles in the first epoch."""
    parallel = ["--distributed", "--launcher=torchrun"] * (ranks > 1)
    with processes.scratch() as folder:
        processes.run([*processes.launcher(ranks), "-m", *command, *parallel], folder)
        return statistics.mean(each["time"] for each in inputs.mace_updates(folder) if each["epoch"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--hidden_irreps", default="16x0e")
    parser.add_argument("--frames", type=int, default=6 * BATCH, help=f"a multiple of {BATCH}")
    parser.add_argument("--epochs", type=int, default=3, help="at least 2")
    parser.add_argument("--repeats", type=int, default=3, help="of all runs in turn; the quickest counts")
    args = parser.parse_args()
    with processes.scratch() as folder:
        flags = ["--name=bench", "--E0s=average", "--plot=False", "--r_max=4.0"]
        flags += [f"--hidden_irreps={args.hidden_irreps}", f"--max_num_epochs={args.epochs}"]
        for name, count in (("train", args.frames), ("valid", 2)):
            frames = ase.io.read(args.data / f"{name}.xyz", ":")
            ase.io.write(path := folder / f"{name}.xyz", frames[:: len(frames) // count][:count])
            flags.append(f"--{name}_file={path}")
        turns = [
            {name: measure(ranks, [*command, *flags]) for name, (ranks, command) in RUNS.items()}
            for _ in range(args.repeats)
        ]
    times = {name: min(turn[name] for turn in turns) for name in RUNS}
    alone = times["accum, one rank"]
    rows = ([name, f"{1000 * seconds:.0f}", f"{alone / seconds:.2f}"] for name, seconds in times.items())
    table(None, ["Run", "ms an update", "Times as fast as accum on one rank"], rows)


if __name__ == "__main__":
    main()
