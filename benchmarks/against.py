"""This checkout beside another commit, in each trainer: the weights, the time and the memory.

    python benchmarks/against.py --against COMMIT [--only WORD ...] [--count] [--rounds 1]

The two take turns, on generated water in float64. Time is the CPU time of the updates after the first three,
the readers' included. Memory is the peak of the process and its readers together. Ratios are this checkout's
over the commit's. The exit status is 1 if any weights differ by more than 1e-10.
"""

from __future__ import annotations

import argparse
import compileall
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import processes, trainers, watch
from harness.figures import extremes, largest_difference, table
from harness.trainers import Job

WARM_UP, TOLERANCE = 3, 1e-10
JOBS = [
    Job("se_e2_a", "pt", updates=WARM_UP + 20),
    Job("DPA-3", "pt", updates=WARM_UP + 4),
    Job("se_e2_a", "pd", updates=WARM_UP + 12),
    Job("DPA-3", "pd", updates=WARM_UP + 3),
    Job("MACE", updates=WARM_UP + 4),
    Job("NequIP", updates=WARM_UP + 4),
]
CUTS = {"fits": None, "cut": 96}  # half a frame, so that both the batch and its frames are cut
PACKED = {"training": {"acc_freq": 8, "accum": {"pack": True, "step_unit": "update"}}}
COUNTED = {
    "a packed DeePMD-kit update": Job("se_e2_a", batch=1, molecules=True, changes=PACKED, updates=6),
    "a MACE update": Job("MACE", batch=1),
    "a NequIP update": Job("NequIP", batch=1),
}


def watched(job: Job, data: Path, checkout: Path, *flags: str, **variables: str) -> tuple[watch.Record, int]:
    with processes.scratch() as folder:
        through = [*watch.COMMAND, "--updates", job.updates, *flags]
        finished = trainers.run(job, data, folder, through, path=[checkout], with_children=True, **variables)
        record = watch.Record.read(folder)
    if Path(record.accum).parents[1] != checkout:
        raise processes.Failed(f"The run imported {record.accum}, which is not in {checkout}.")
    return record, finished.peak_with_children


def compare(job: Job, data: Path, checkouts: list[Path], rounds: int) -> tuple[float, list[str]]:
    """The largest difference in a weight, and the cells for time and memory."""
    apart, figures = [], {checkout: [] for checkout in checkouts}
    for turn in range(rounds):
        weights = []
        for checkout in checkouts[:: -1 if turn % 2 else 1]:
            record, peak = watched(job, data, checkout)
            figures[checkout].append((np.diff(record.cpu_with_children[WARM_UP:]).mean(), peak))
            weights.append(record.weights)
        apart.append(largest_difference(*weights))
    ours, theirs = map(np.array, figures.values())
    (seconds, peak), ratios = np.median(theirs, axis=0), (ours / theirs).T
    time, memory = (extremes(each) if rounds > 1 else f"{each[0]:.2f}" for each in ratios)
    return np.max(apart), [f"{1000 * seconds:.0f}", time, f"{peak / 1e6:.0f}", memory]


def counts(data: Path, checkouts: list[Path]) -> Iterator[list[object]]:
    for part in ("accum", "accum/deepmd", "accum/mace", "accum/nequip", "accum/lightning"):
        files = ((checkout / part).rglob("*.py") for checkout in checkouts)
        yield [f"Lines of {part}/", *(sum(path.read_text().count("\n") for path in each) for each in files)]
    for name, job in COUNTED.items():
        # Without readers, so that the modules that read are seen too.
        records = (watched(job, data, each, "--modules", NUM_WORKERS="0")[0] for each in checkouts)
        yield [f"Modules that run in {name}", *(len(record.modules) for record in records)]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--against", required=True, metavar="COMMIT")
    parser.add_argument(
        "--only",
        nargs="*",
        metavar="WORD",
        help="only the rows whose names hold one of these, such as mace or pd,dpa-3,cut; with no word, none",
    )
    parser.add_argument("--count", action="store_true", help="also count lines, and the modules of an update")
    parser.add_argument("--rounds", type=int, default=1, help="of the two runs in turn")
    flags = parser.parse_args()
    jobs = {f"{job.name}, {cut}": replace(job, max_atoms=CUTS[cut]) for job in JOBS for cut in CUTS}
    if flags.only is not None:
        wanted = [word.lower().split(",") for word in flags.only]
        chosen = [[name for name in jobs if all(part in name.lower() for part in parts)] for parts in wanted]
        if not all(chosen):
            parser.error(f"No row matches {flags.only[chosen.index([])]}. The rows are: {'; '.join(jobs)}.")
        jobs = {name: job for name, job in jobs.items() if any(name in names for names in chosen)}
    differences = []

    def rows() -> Iterator[list[str]]:
        for name, job in jobs.items():
            apart, cells = compare(job, data, checkouts, flags.rounds)
            differences.append(apart)
            yield [name, f"{apart:.0e}", *cells]

    with processes.scratch() as data, processes.scratch() as other:
        checkouts = [processes.ROOT, processes.unpack_commit(flags.against, other)]
        for checkout in checkouts:  # or the first run would compile its modules, in time and memory
            compileall.compile_dir(checkout / "accum", quiet=1)
        trainers.generate(data)
        header = ["Work", "Weights", "Its update (ms)", "CPU time", "Its peak (MB)", "Peak memory"]
        table(f"This checkout over {flags.against}", header, rows())
        if flags.count:
            table("Size", ["", "This checkout", flags.against], counts(data, checkouts))
    return not all(apart <= TOLERANCE for apart in differences)


if __name__ == "__main__":
    sys.exit(main())
