"""How soon accum reaches the validation force error of `dp` at its best, on PyTorch.

    python benchmarks/time_to_error.py DATA [--only solvent ...] [--length 1] [--device cuda --jobs 1]

Each program trains each recipe of its grid for the same time, with a whole schedule. The even validation
frames choose its best. That one is trained with three seeds, for that time and for half of it, and the odd
frames give the errors that are reported. Finished runs are kept in --record, and the same command goes on
from them: delete it to measure anew.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from harness import processes
from harness.figures import extremes, table
from harness.timed_training import MODELS, WARM_UP, Recipe, Run, systems, train

SECONDS = {"solvent": 30, "lithium": 15, "water": 30}
SEEDS, SHARES, FRAMES = (1, 2, 3), (0.5, 1.0), (1, 2, 4)
GRIDS = {
    program: [own, *(Recipe(program, (frames,), rate) for frames in FRAMES for rate in (6e-3, 1.8e-2))]
    for program, own in (("dp", Recipe("dp", (1,), 1e-3)), ("accum", Recipe("accum", FRAMES, 1.2e-2)))
}


class Runner:
    def __init__(self, flags: argparse.Namespace, scratch: Path) -> None:
        self._flags, self._scratch = flags, scratch
        flags.record.parent.mkdir(parents=True, exist_ok=True)
        flags.record.touch()
        self._known = dict(map(json.loads, flags.record.read_text().splitlines()))
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["deepmd.pt.entrypoints.main", "torch._dynamo"])
        self._pool = ProcessPoolExecutor(flags.jobs, context, max_tasks_per_child=1)

    def results(self, runs: list[Run], validate: bool = True) -> list[dict[str, Any]]:
        keys, started = [json.dumps([self._flags.device, *run]) for run in runs], {}
        for key, run in zip(keys, runs, strict=True):
            if key not in self._known:
                own = (
                    systems(self._flags.data, self._scratch, run.data, part) for part in ("train", "valid")
                )
                started[key] = self._pool.submit(train, run, next(own), next(own) if validate else [])
        for key, future in started.items():
            self._known[key] = future.result()
            with self._flags.record.open("a") as file:
                file.write(json.dumps([key, self._known[key]]) + "\n")
        return [self._known[key] for key in keys]


class Outcome(NamedTuple):
    grid: dict[Recipe, dict[str, Any]]
    best: dict[str, Recipe]
    curves: dict[str, Any]
    """Of each program's best: the seconds and the error, for each seed and share of the time."""
    noise_scale: float
    overhead: float
    """What accum's update costs beside its frames, in frames."""


def measure(runner: Runner, data: str, model: str, seconds: float) -> Outcome:
    """The programs take turns, since the machine's speed drifts."""
    frames = 32 if data == "water" else 128
    short = [Run(data, model, Recipe(p, (n,), 1e-3), WARM_UP + frames // n) for n in FRAMES for p in GRIDS]
    timed = zip(short, runner.results(short, validate=False), strict=True)
    cost = {(run.recipe.program, *run.recipe.frames): found["seconds"] / run.updates for run, found in timed}

    def run_of(recipe: Recipe, share: float = 1.0, seed: int = SEEDS[0]) -> Run:
        each = np.mean([cost[recipe.program, count] for count in recipe.frames])
        return Run(data, model, recipe, max(round(share * seconds / each), 2 * WARM_UP), seed)

    recipes = [recipe for pair in zip(*GRIDS.values(), strict=True) for recipe in pair]
    grid = dict(zip(recipes, runner.results([*map(run_of, recipes)]), strict=True))
    best = {p: min(own, key=lambda recipe: grid[recipe]["errors"][0]) for p, own in GRIDS.items()}
    found = runner.results(
        [run_of(best[p], share, seed) for seed in SEEDS for share in SHARES for p in GRIDS]
    )
    points = np.array([(each["seconds"], each["errors"][1]) for each in found])
    points = points.reshape(len(SEEDS), len(SHARES), len(GRIDS), 2)
    curves = {program: points[:, :, at] for at, program in enumerate(GRIDS)}
    pilot = run_of(Recipe("accum", (2,), best["accum"].rate))._replace(noise_scale=True)
    noise_scale = runner.results([pilot], validate=False)[0]["noise_scale"] or np.nan
    frame = (cost["accum", 4] - cost["accum", 1]) / 3
    return Outcome(grid, best, curves, noise_scale, max(cost["accum", 1] / frame - 1, 0))


def time_ratios(curves: dict[str, Any]) -> Any:
    """For each seed, the time in which accum reaches `dp`'s last error, over `dp`'s.

    Error is taken as a power of time, with the mean exponent of all the curves.
    """
    logs = {program: np.log(points) for program, points in curves.items()}
    longer, lower = np.mean([each[:, -1] - each[:, 0] for each in logs.values()], axis=(0, 1))
    later, higher = (logs["accum"].mean(axis=1) - logs["dp"][:, -1]).T
    return np.exp(later - higher * longer / lower)


def report(outcomes: dict[str, Outcome]) -> None:
    rows = []
    for name, (_, best, curves, *_) in outcomes.items():
        rows.append([name])
        for program, points in curves.items():
            seconds, errors = points[:, -1].T
            rows[-1] += [str(best[program]), f"{extremes(errors, 0)} in {np.median(seconds):.0f} s"]
        rows[-1].append(extremes(time_ratios(curves), 2))
    header = ["Data and model", "`dp`'s best", "Error", "accum's best", "Error", "Time to `dp`'s error"]
    table("Force RMSE in meV/Å: the median of the seeds, and their range", header, rows)
    rows = [
        [
            f"{recipe.program}: {recipe}",
            *(f"{each.grid[recipe]['errors'][0]:.0f}" for each in outcomes.values()),
        ]
        for grid in GRIDS.values()
        for recipe in grid
    ]
    table("The grids, on the frames that choose", ["Recipe", *outcomes], rows)
    rows = [
        [
            name,
            *(f"{value:.1f}" for value in (noise, overhead, np.sqrt(noise * overhead))),
            str(best["accum"]),
        ]
        for name, (_, best, _, noise, overhead) in outcomes.items()
    ]
    table(
        "The rule for acc_freq",
        ["Data and model", "Noise scale", "Overhead", "The rule", "The grid's best"],
        rows,
    )


def draw(outcomes: dict[str, Outcome], path: Path) -> None:
    from matplotlib.figure import Figure

    across = len(outcomes) // len(MODELS)
    figure = Figure(figsize=(3.6 * across, 5.6), layout="constrained")
    axes = figure.subplots(len(MODELS), across, squeeze=False)
    for axis, (name, (_, best, curves, *_)) in zip(axes.T.ravel(), outcomes.items(), strict=True):
        for colour, (program, points) in enumerate(curves.items()):
            lines = axis.plot(*points.T, ".-", color=f"C{colour}", alpha=0.7)
            lines[0].set_label(f"{program}: {best[program]}".replace("`", ""))
        axis.set(title=name, xlabel="seconds of a whole run", ylabel="force RMSE (meV/Å)", xlim=0)
        axis.grid(alpha=0.3)
        axis.legend(fontsize="small", loc="lower left")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda name: Path(name).resolve())
    parser.add_argument("--only", nargs="+", choices=SECONDS, default=SECONDS)
    parser.add_argument("--length", type=float, default=1.0, help="a factor on the time of a run")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--record", type=Path, default=Path("runs/time_to_error.jsonl"))
    flags = parser.parse_args()
    os.environ.update(processes.ONE_THREAD, DEVICE=flags.device, PYTHONWARNINGS="ignore")
    with processes.scratch() as scratch:
        runner = Runner(flags, scratch)
        outcomes = {
            f"{data.title()}, {model}": measure(runner, data, model, flags.length * SECONDS[data])
            for data in flags.only
            for model in MODELS
        }
    report(outcomes)
    draw(outcomes, flags.record.with_suffix(".png"))


if __name__ == "__main__":
    main()
