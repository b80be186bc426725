"""Trained models on large frames of water: accum's commands and calculator, beside the trainer's own.

python benchmarks/inference.py [commands] [calculators] [dynamics] [large] [--small]

Each model is in float64, and is trained for one update first. Each figure is from a process of its own on one
thread, and every time is CPU time. --small checks the script: it takes narrow models and a few hundred atoms.
"""

from __future__ import annotations

import argparse
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import inputs, processes, trainers
from harness.figures import largest_difference, paired, table
from harness.inputs import WATER_ATOMS, Arrays

PARTS = ("commands", "calculators", "dynamics", "large")
FILES = {"MACE": "water.model", "NequIP": "saved/last.ckpt"}
Row = list[object]


def water(data: Path, copies: tuple[int, int, int]) -> Arrays:
    """One frame, repeated along each axis and then shaken."""
    one, count = inputs.large_water(data / "water", 1), int(np.prod(copies))
    box, shifts = one["box"].reshape(3, 3), np.indices(copies).reshape(3, -1).T
    coord = (one["coord"].reshape(-1, 3) + (shifts @ box)[:, None]).reshape(1, -1)
    return {
        "coord": coord + np.random.default_rng(0).normal(0, 0.01, coord.shape),
        "box": (box * np.array(copies)[:, None]).reshape(1, -1),
        "force": np.tile(one["force"], count),
        "energy": one["energy"] * count,
        "types": np.tile(one["types"], count),
    }


class Bench:
    def __init__(self, flags: argparse.Namespace, root: Path) -> None:
        self.flags, self.root, self.data = flags, root, trainers.generate(root / "data")

    def trained(self, model: str, wide: bool = True) -> tuple[Path, Path]:
        """The Python that runs this model, and its file."""
        job = trainers.Job(model, batch=1, updates=1, max_atoms=32, wide=wide and not self.flags.small)
        if not (folder := self.root / f"{model}-{job.wide}").exists():
            folder.mkdir()
            trainers.run(job, self.data, folder, ["-m"], NUM_WORKERS="0")
        return job.python, folder / FILES.get(model, "model.ckpt.pt")

    def commands(self) -> Iterator[Row]:
        frame = water(self.data, (2, 1, 1) if self.flags.small else (3, 3, 1))
        system = inputs.write_system(self.root / "system", frame)
        (system / "type_map.raw").write_text("O\nH\n")
        for model in (name for name in self.flags.models if name != "NequIP"):
            python, path = self.trained(model)
            if model == "MACE":
                trainers.write_xyz(self.root / "frame.xyz", frame)
                flags = ["--configs", self.root / "frame.xyz", "--model", path, "--output", "result.xyz"]
                yield self.compare(model, python, ["mace.cli.eval_configs", *flags], ["mace-eval", *flags])
                continue
            for words in (
                ["test", "-m", path, "-d", "result"],
                ["model-devi", "-m", path, self.other(path), "-o", "result"],
                ["change-bias", path, "-o", "changed.pt"],
                ["eval-desc", "-m", path, "-o", "result"],
                *([["neighbor-stat", "-r", 6, "-t", "O", "H"]] if model == "se_e2_a" else []),
            ):
                words = ["--pt", *words, "-s", system]
                yield self.compare(model, python, ["deepmd", *words], words)

    def other(self, checkpoint: Path) -> Path:
        """A second member for a committee."""
        import torch

        saved = torch.load(checkpoint, weights_only=True)
        for name, value in saved["model"].items():
            if "fitting_net" in name and name.endswith("matrix"):
                value *= 1.1
        torch.save(saved, other := checkpoint.with_name("other.pt"))
        return other

    def compare(self, model: str, python: Path, theirs: list[object], ours: list[object]) -> Row:
        runs, results = [], []
        for command, budget in ((theirs, ""), (["accum", *ours], self.flags.budget)):
            with processes.scratch() as folder:
                runs.append(processes.run([python, "-m", *command], folder, ACCUM_MAX_MEMORY=budget))
                results.append(written(folder, runs[-1].output))
        figures = [f"{run.peak / 2**20:.0f}" for run in runs] + [f"{run.cpu_seconds:.1f}" for run in runs]
        ratio, apart = runs[1].cpu_seconds / runs[0].cpu_seconds, largest_difference(*results)
        return [f"`{ours[ours[0] == '--pt']}`", model, *figures, f"{ratio:.2f}", f"{apart:.0e}"]

    def child(
        self, model: str, work: str, copies: tuple[int, int, int], limit: object, wide: bool = True
    ) -> Any:
        python, path = self.trained(model, wide)
        with processes.scratch() as folder:
            np.savez(folder / "frame.npz", **water(self.data, copies))
            arguments = [Path(__file__).resolve(), "--one", work, model, path, limit, self.flags.steps]
            processes.run([python, *arguments], folder, limit=3600)
            return dict(np.load(folder / "result.npz"))

    def calculators(self) -> Iterator[Row]:
        copies = (2, 1, 1) if self.flags.small else (2, 2, 2)
        for model in (name for name in self.flags.models if name != "se_e2_a"):
            theirs, ours = (
                self.child(model, "step", copies, limit) for limit in ("alone", self.flags.max_atoms)
            )
            added, seconds = ([each[name] for each in (theirs, ours)] for name in ("added", "seconds"))
            yield [
                model,
                WATER_ATOMS * np.prod(copies),
                *(f"{each / 1e6:.0f}" for each in added),
                f"1/{added[0] / added[1]:.1f}",
                *(f"{each:.2f}" for each in seconds),
                f"{seconds[1] / seconds[0]:.2f}",
                f"{largest_difference(theirs['results'], ours['results']):.0e}",
            ]

    def dynamics(self) -> Iterator[Row]:
        for model in self.flags.models:
            found = self.child(model, "dynamics", (1, 1, 1), "auto", wide=False)
            theirs, ours = found["times"]
            figures = [
                f"{1000 * np.median(theirs):.1f}",
                paired(ours, theirs),
                f"{ours.sum() / theirs.sum():.3f}",
            ]
            yield [model, *figures, f"{found['growth'] / 1e6:.1f}", f"{found['apart']:.0e}"]

    def large(self) -> Iterator[Row]:
        copies = (2, 2, 1) if self.flags.small else (8, 4, 4)
        if "MACE" in self.flags.models:
            found = self.child("MACE", "step", copies, 4 * self.flags.max_atoms, wide=False)
            atoms, added, seconds = WATER_ATOMS * np.prod(copies), found["added"], found["seconds"]
            yield [
                atoms,
                f"{added / 1e6:.0f}",
                f"{added / atoms / 1e3:.0f}",
                f"{seconds:.1f}",
                f"{1000 * seconds / atoms:.2f}",
            ]


def written(folder: Path, output: str) -> np.ndarray:
    """Every number that a command has written, or for `neighbor-stat`, logged."""
    if (folder / "changed.pt").exists():
        import torch

        return torch.load(folder / "changed.pt")["model"]["model.Default.atomic_model.out_bias"].numpy()
    if arrays := sorted(folder.glob("result/*.npy")):
        return np.load(arrays[0])
    files = [path.read_text() for path in sorted(folder.glob("result*"))]
    text = "\n".join(files or re.findall(r"_nbor_\w+: (.*)", output))
    return np.array(re.findall(r"-?\d+\.?\d*(?:e[-+]\d+)?", re.sub(r"(?m)^#.*", "", text)), float)


# What follows runs in a child process, in the trainer's environment.


def calculator_of(model: str, path: str) -> Any:
    if model == "MACE":
        from mace.calculators import MACECalculator

        return MACECalculator(path)
    if model == "NequIP":
        from nequip.integrations.ase import NequIPCalculator

        return NequIPCalculator._from_saved_model(path, chemical_species_to_atom_type_map=True)
    from deepmd.calculator import DP

    return DP(path)


def one_step(calculator: Any, atoms: Any) -> dict[str, Any]:
    """The bytes that two steps add to the process, and the time and the results of the second."""
    for first in range(3):  # TorchScript optimises during the first calls
        calculator.get_forces(atoms[first::4][:150])
    before = processes.resident(trim=True)
    processes.reset_peak()
    for _ in range(2):
        atoms.positions += 0.001
        start, forces = time.process_time(), calculator.get_forces(atoms)
        seconds = time.process_time() - start
    results = np.concatenate([forces.ravel(), calculator.get_stress(atoms), [calculator.results["energy"]]])
    return {"added": processes.peak_resident() - before, "seconds": seconds, "results": results}


def dynamics(calculators: list[Any], atoms: Any, steps: int) -> dict[str, Any]:
    """The two calculators take their steps in turn. The growth is that of the second half."""
    from ase.md.verlet import VelocityVerlet

    runs, times = [], np.zeros((2, steps))
    for calculator in calculators:
        runs.append(VelocityVerlet(atoms.copy(), timestep=0.005))
        runs[-1].atoms.calc = calculator
        runs[-1].run(3)
    for step in range(steps):
        if step == steps // 2:
            halfway = processes.resident(trim=True)
        for which in (step % 2, 1 - step % 2):
            start = time.process_time()
            runs[which].step()
            times[which, step] = time.process_time() - start
    apart = largest_difference(*(run.atoms.positions for run in runs))
    return {"times": times, "growth": processes.resident(trim=True) - halfway, "apart": apart}


def child(work: str, model: str, path: str, limit: str, steps: str) -> None:
    from accum.ase import InPieces

    (atoms,), theirs = inputs.water_atoms(dict(np.load("frame.npz"))), calculator_of(model, path)
    ours = theirs if limit == "alone" else InPieces(theirs, limit if limit == "auto" else int(limit))
    np.savez(
        "result.npz",
        **(one_step(ours, atoms) if work == "step" else dynamics([theirs, ours], atoms, int(steps))),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS), help="by default, all")
    models = ["se_e2_a", "DPA-3", "MACE", "NequIP"]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--budget", default="1300M", help="ACCUM_MAX_MEMORY, for the commands")
    parser.add_argument("--max_atoms", type=int, default=64, help="for the calculators")
    parser.add_argument("--steps", type=int, default=200, help="of dynamics")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.one:
        return child(*flags.one)
    if unknown := set(flags.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is none of {', '.join(PARTS)}")
    tables = {
        "commands": (
            f"Commands, with ACCUM_MAX_MEMORY={flags.budget}",
            "Command|Model|Peak alone, MiB|With accum|Seconds alone|With accum|Time|Results",
        ),
        "calculators": (
            f"One step of a calculator, with `max_atoms` {flags.max_atoms}",
            "Model|Atoms|Added alone, MB|In pieces|Memory|Seconds alone|In pieces|Time|Results",
        ),
        "dynamics": (
            f"{flags.steps} steps of dynamics on {WATER_ATOMS} atoms, which fit",
            "Model|A step alone, ms|Time of a step|Time of all|Growth, MB|Positions",
        ),
        "large": (
            f"One step of a small MACE, with `max_atoms` {4 * flags.max_atoms}",
            "Atoms|Added, MB|kB an atom|Seconds|ms an atom",
        ),
    }
    with processes.scratch() as root:
        bench = Bench(flags, root)
        for part in flags.parts or PARTS:
            table(tables[part][0], tables[part][1].split("|"), getattr(bench, part)())


if __name__ == "__main__":
    main()
