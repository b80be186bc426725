"""MACE on one rank and two, alone and through accum, with 16 frames of mixed size in an update.

python benchmarks/mace_ranks.py DATA     # DATA holds train.xyz and valid.xyz, with REF_energy and REF_forces
"""

from __future__ import annotations

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import ase.io

BATCH = 16
STOCK, ACCUM = ["-m", "mace.cli.run_train"], ["-m", "accum", "mace"]
# name: ranks, command
RUNS = {
    "MACE, one rank": (1, [*STOCK, f"--batch_size={BATCH}"]),
    "accum, one rank": (1, [*ACCUM, f"--global_batch_size={BATCH}"]),
    "MACE, two ranks": (2, [*STOCK, f"--batch_size={BATCH // 2}"]),
    "accum, two ranks": (2, [*ACCUM, f"--global_batch_size={BATCH}"]),
}


def launcher(ranks: int) -> list[str]:
    if ranks == 1:
        return [sys.executable]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        where = ["--master_addr=127.0.0.1", f"--master_port={probe.getsockname()[1]}"]
    return [sys.executable, "-m", "torch.distributed.run", *where, f"--nproc_per_node={ranks}"]


def measure(ranks: int, command: list[str]) -> float:
    """The mean seconds of an update by MACE's own record. TorchScript compiles in the first epoch."""
    parallel = ["--distributed", "--launcher=torchrun"] * (ranks > 1)
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*launcher(ranks), *command, *parallel], cwd=folder, env=env, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        (results,) = Path(folder).glob("results/*_train.txt")
        records = map(json.loads, results.read_text().splitlines())
        return statistics.mean(each["time"] for each in records if each["mode"] == "opt" and each["epoch"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--hidden_irreps", default="16x0e")
    parser.add_argument("--frames", type=int, default=6 * BATCH, help=f"a multiple of {BATCH}")
    parser.add_argument("--epochs", type=int, default=3, help="at least 2")
    parser.add_argument("--repeats", type=int, default=3, help="of all runs in turn; the quickest counts")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--name=bench", "--E0s=average", "--plot=False", "--r_max=4.0"]
        flags += [f"--hidden_irreps={args.hidden_irreps}", f"--max_num_epochs={args.epochs}"]
        for name, count in (("train", args.frames), ("valid", 2)):
            frames = ase.io.read(args.data / f"{name}.xyz", ":")
            ase.io.write(path := Path(folder) / f"{name}.xyz", frames[:: len(frames) // count][:count])
            flags.append(f"--{name}_file={path}")
        turns = [
            {name: measure(ranks, [*command, *flags]) for name, (ranks, command) in RUNS.items()}
            for _ in range(args.repeats)
        ]
    times = {name: min(turn[name] for turn in turns) for name in RUNS}
    print("| Run | ms an update | Times as fast as accum on one rank |")
    print("| --- | --- | --- |")
    for name, seconds in times.items():
        print(f"| {name} | {1000 * seconds:.0f} | {times['accum, one rank'] / seconds:.2f} |")


if __name__ == "__main__":
    main()
