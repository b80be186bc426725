"""What a GPU would charge for, with accum and for the trainer alone, counted on the pretended GPU.

    python benchmarks/kernels.py [--only packed fits whole large statistics] [--models MACE ...] [--places]

Counts are kernels / waits of the host / uploads: the median of the updates after the first three. They do not
depend on the machine's speed. tests/gpu/pretended_cuda says what they prove.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from harness import processes, trainers, watch
from harness.figures import largest_difference, table
from harness.trainers import Job

MODELS = ("se_e2_a", "DPA-3", "MACE", "NequIP")
WARM_UP, UPDATES = 3, 6
COUNTS = ("kernels", "waits", "uploads")
# Only their number matters, and their names need be no elements'.
TYPES = ["O", "H", *(f"X{number}" for number in range(116))]
Row = tuple[str, str, str, str, bool]
"""The work, the figures alone and with accum, the target, and whether that is met."""


class Counted(NamedTuple):
    report: dict[str, Any]
    weights: Any

    def each_update(self, name: str) -> int:
        return round(np.median([step[name] for step in self.report["steps"][WARM_UP - 1 :]]))

    def __str__(self) -> str:
        return " / ".join(f"{self.each_update(name):,}" for name in COUNTS)


class Benchmark:
    """Each public method yields the rows of one target."""

    def __init__(self, data: Path, models: list[str], places: bool) -> None:
        self._data, self._places = data, places
        self._jobs = [Job(model, batch=1, updates=UPDATES, device="cuda") for model in models]
        self._known: dict[str, Counted] = {}

    def _count(self, job: Job, memory: float = 12 << 30) -> Counted:
        if (key := repr((job, memory))) not in self._known:
            pretended = trainers.pretended("--memory", int(memory), "--report", "counts.json")
            through = [*pretended, *watch.COMMAND, "--updates", UPDATES if job.updates > 1 else 1]
            with processes.scratch() as folder:
                trainers.run(job, self._data, folder, through, path=[processes.ROOT / "tests"])
                report = json.loads((folder / "counts.json").read_text())
                self._known[key] = Counted(report, watch.Record.read(folder).weights)
            if self._places and report["steps"]:
                places = Counter(report["steps"][-1]["places"]).most_common()
                print(f"{job.name}{', alone' * job.alone} waits at {places}", file=sys.stderr)
        return self._known[key]

    def _alone(self, job: Job) -> Counted:
        return self._count(replace(job, alone=True))

    def packed(self) -> Iterator[Row]:
        job = Job("se_e2_a", batch=1, updates=UPDATES, device="cuda", molecules=True)
        alone = self._alone(job)
        ours = self._count(replace(job, updates=8 * UPDATES, changes={"training": {"acc_freq": 8}}))
        ratio = ours.each_update("kernels") / alone.each_update("kernels")
        work = f"{job.name}, `acc_freq: 8` on molecules"
        yield work, str(alone), f"{ours}: {ratio:.2f} times", "Under 1.3 times the kernels", ratio < 1.3

    def fits(self) -> Iterator[Row]:
        for job in self._jobs:
            alone, ours = self._alone(job), self._count(job)
            ratio = ours.each_update("kernels") / alone.each_update("kernels")
            met = ratio <= 1.05 and ours.each_update("waits") <= alone.each_update("waits") + 1
            target = "At most 1.05 times the kernels, and one more wait"
            yield f"{job.name}, unchanged", str(alone), f"{ours}: {ratio:.2f} times", target, met

    def whole(self) -> Iterator[Row]:
        """A frame that is cut takes about three times the kernels."""
        for job in self._jobs:
            alone = self._alone(job)
            ours = self._count(job, alone.report["peak_memory"] / 0.85)
            is_whole = ours.each_update("kernels") < 1.5 * alone.each_update("kernels")
            yield (
                f"{job.name}, a frame that needs 85% of the device",
                str(alone),
                str(ours),
                "Whole",
                is_whole,
            )

    def large(self) -> Iterator[Row]:
        for job in (replace(job, copies=2) for job in self._jobs):
            alone, work = self._alone(job), f"{job.name}, a frame that needs 4 times the device"
            try:
                ours = self._count(job, alone.report["peak_memory"] / 4)
            except processes.Failed as failure:
                print(failure, file=sys.stderr)
                yield work, str(alone), "Fails", "The same weights", False
            else:
                apart = largest_difference(alone.weights, ours.weights)
                yield (
                    work,
                    str(alone),
                    f"{ours}; weights {apart:.0e} apart",
                    "The same weights",
                    apart <= 1e-10,
                )

    def statistics(self) -> Iterator[Row]:
        descriptor = {"type": "se_atten_v2", "sel": 48, "rcut": 4.0, "rcut_smth": 0.5, "attn_layer": 0}
        model = {"type_map": TYPES, "descriptor": descriptor | {"neuron": [8, 16]}, "data_stat_nbatch": 10}
        job = Job("se_e2_a", batch=1, epoch=10, updates=1, device="cuda", changes={"model": model})
        alone, ours = (each.report["setup"] for each in (self._alone(job), self._count(job)))
        cells = (" / ".join(f"{counts[name]:,}" for name in COUNTS) for counts in (alone, ours))
        met = all(ours[name] <= 1.5 * alone[name] for name in ("kernels", "waits"))
        work = "DeePMD-kit's start-up, with 118 types and the statistics of ten frames"
        yield work, *cells, "At most 1.5 times the kernels and the waits", met


def main() -> None:
    names = [name for name in vars(Benchmark) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=MODELS, help="for fits, whole and large"
    )
    parser.add_argument("--places", action="store_true", help="also list the lines at which each run waits")
    flags = parser.parse_args()

    def rows(benchmark: Benchmark) -> Iterator[list[str]]:
        for name in flags.only:
            for *cells, met in getattr(benchmark, name)():
                yield [*cells, "met" if met else "MISSED"]

    with processes.scratch() as data:
        benchmark = Benchmark(trainers.generate(data), flags.models, flags.places)
        table("Kernels / waits / uploads", ["Work", "Alone", "With accum", "Target", ""], rows(benchmark))


if __name__ == "__main__":
    main()
