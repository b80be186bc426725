"""accum beside the hand-written loop and its peers: prints tables, and writes all figures as JSON."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import platform
from pathlib import Path
from typing import Any

import numpy as np
from harness import processes
from harness.figures import quartiles, table
from loops.losses import PAIRS
from tqdm import tqdm

NAMES = {"torch": "PyTorch", "paddle": "Paddle"}
TARGETS = {
    ("torch", 1): {"tiny": 1.05, "many": 1.00, "wide": 1.00},
    ("torch", 2): {"tiny": 1.15, "many": 0.95, "wide": 0.95},
    ("paddle", 1): {"tiny": 1.00, "many": 0.95, "wide": 0.85},
    ("paddle", 2): {"tiny": 1.10, "many": 0.90, "wide": 0.90},
}
PEERS = ("floor", "Accelerate", "Fabric", "grad_clip", "accum, overlap")


def measure(what: str, framework: str, ranks: int, options: list[str]) -> Any:
    # With this threshold, what is freed leaves the resident set.
    variables = {"MALLOC_MMAP_THRESHOLD_": "65536"} if what == "memory" else {}
    script = processes.BENCHMARKS / "loops" / "measure.py"
    return processes.measured([script, what, framework, *options], ranks, framework, **variables)[0]


def ratios(builds: list[dict[str, list[float]]], top: str, bottom: str) -> Any:
    """The paired ratios of two contenders' times, from every build that has both."""
    pairs = [np.divide(times[top], times[bottom]) for times in builds if top in times and bottom in times]
    return np.concatenate(pairs)


def report(results: list[dict[str, Any]]) -> None:
    rows: dict[str, list[list[str]]] = {
        what: [] for what in ("speed", "peers", "scaling", "memory", "losses", "paths", "syncs", "profile")
    }
    scales: list[str] = []
    phases: list[str] = []
    shapes: list[str] = []
    for entry in results:
        framework, ranks, result = entry["framework"], entry["ranks"], entry["result"]
        name = f"{NAMES[framework]}, {ranks} rank{'s' * (ranks > 1)}"
        if entry["what"] == "speed":
            for shape, times in result["times"].items():
                figures, target = ratios(times, "accum", "by hand"), TARGETS[framework, ranks][shape]
                verdict = f"{target:.2f} {'met' if round(np.median(figures), 2) <= target else 'MISSED'}"
                noise = quartiles(ratios(times, "accum, noise_scale", "accum"))
                by_hand = np.median([build["by hand"] for build in times])
                rows["speed"].append(
                    [name, shape, f"{by_hand * 1e3:.2f}", quartiles(figures), verdict, noise]
                )
                phases = list(result["profile"][shape])
                rows["profile"].append(
                    [name, shape, *(f"{s:.0%}" for s in result["profile"][shape].values())]
                )
                rows["peers"].append(
                    [
                        name,
                        shape,
                        *(quartiles(ratios(times, "accum", p)) if p in times[0] else "" for p in PEERS),
                    ]
                )
            if "host synchronisations" in result:
                rows["syncs"].append([name, *map(str, result["host synchronisations"].values())])
        elif entry["what"] == "paths":
            shapes = list(result)
            for path in list(result[shapes[0]][0])[1:]:
                rows["paths"].append(
                    [name, path, *(quartiles(ratios(result[s], path, "accum")) for s in shapes)]
                )
        elif entry["what"] == "losses":
            rows["losses"].append([name, *(quartiles(ratios([result], *pair)) for pair in PAIRS.values())])
        else:
            scales = list(result)
            timed = entry["what"] == "scaling"
            rows[entry["what"]].append(
                [
                    name,
                    *(
                        f"{np.median(ratios([result], s, 'base')) if timed else result[s]:.1f}"
                        for s in scales
                    ),
                ]
            )
    header = ["", "model", "by hand (ms)", "accum / by hand", "target", "noise_scale on / off"]
    table("Time a window: median of paired ratios (quartiles)", header, rows["speed"])
    table("accum's time over that of each other contender", ["", "model", *PEERS], rows["peers"])
    table("Where accum's window goes", ["", "model", *phases], rows["profile"])
    table("Host synchronisations", ["", "inside a window", "at the boundary"], rows["syncs"])
    table("accum's time a window, over the base model's", ["", *scales], rows["scaling"])
    table(
        "Peak memory in gradients (weights, gradient and Adam's moments are 4)", ["", *scales], rows["memory"]
    )
    table("Time without each private fast path, over the time with it", ["", "path", *shapes], rows["paths"])
    table("Terms over one weight, and pieces over a loop split by hand", ["", *PAIRS], rows["losses"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--frameworks", nargs="+", choices=list(NAMES), default=list(NAMES))
    parser.add_argument("--ranks", nargs="+", type=int, choices=[1, 2], default=[1, 2])
    parser.add_argument("--only", nargs="+", choices=["speed", "scaling", "memory", "losses", "paths"])
    parser.add_argument(
        "--shapes", nargs="+", choices=["tiny", "many", "wide"], default=["tiny", "many", "wide"]
    )
    parser.add_argument("--effort", type=float, default=1.0, help="a factor on the number of rounds")
    parser.add_argument("--output", type=Path, default=Path("runs/bench.json"))
    flags = parser.parse_args()
    options = ["--device", flags.device, "--effort", str(flags.effort)]

    jobs = []
    for what in flags.only or ["speed", "scaling", "memory", "losses", "paths"]:
        for framework in flags.frameworks:
            if not importlib.util.find_spec(framework):
                print(f"Leaving out {what} on {framework}, which is not installed.")
            elif what == "memory" and flags.device == "cuda":
                print(f"Leaving out memory on {framework}, which is measured on the CPU only.")
            else:
                alone = what == "losses" or (what, framework) == ("paths", "torch")
                jobs += [(what, framework, ranks) for ranks in ([1] if alone else flags.ranks)]
    results = [
        {
            "what": w,
            "framework": f,
            "ranks": r,
            "result": measure(w, f, r, [*options, "--shapes", *flags.shapes]),
        }
        for w, f, r in tqdm(jobs, unit="measurement", disable=None)
    ]
    report(results)
    flags.output.parent.mkdir(parents=True, exist_ok=True)
    machine = {"platform": platform.platform(), "cores": os.cpu_count(), "device": flags.device}
    flags.output.write_text(json.dumps({**machine, "results": results}, indent=1))
    print(f"\nWrote {flags.output}")


if __name__ == "__main__":
    main()
