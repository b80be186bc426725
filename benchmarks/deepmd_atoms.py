"""Frames that are joined, cut and shared, beside `dp`: whole training through the commands themselves.

    python benchmarks/deepmd_atoms.py [--inputs FOLDER] [--effort 1] [--against REVISION] [--only NAME...]

Each run is a process of its own on one thread, with the default readers. Time is the wall time between
updates, without the first. Memory is the process's peak above what it held with its trainer imported.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from harness import processes, watch
from harness.figures import extremes, largest_difference, table
from harness.inputs import (
    FITTING,
    SIZES,
    Arrays,
    Config,
    arguments,
    config_of,
    converted,
    first_frames,
    has_inputs,
    large_water,
    read_system,
    write_system,
)

SETS = {"solvent": (["C", "H", "O"], [16, 26, 12], 5.0), "lithium": (["Li"], [64], 6.0)}
PACKED = {"acc_freq": 16, "accum": {"pack": True, "max_atoms": "auto", "step_unit": "update"}}
UNPACKED = {"acc_freq": 4, "accum": {"pack": False}}


class Result(NamedTuple):
    seconds: float
    """An update."""
    added: float
    peak: float
    weights: Any


def train(program: str, backend: str, config: Config, ranks: int = 1, **env: Any) -> Result:
    # The optimizer would import torch._dynamo, which is no part of training.
    imports = f"deepmd.{backend}.entrypoints.main" + ",torch._dynamo" * (backend == "pt")
    command = [*processes.launcher(ranks), *watch.COMMAND, "--imports", imports, program, f"--{backend}"]
    with processes.scratch() as folder:
        (folder / "input.json").write_text(json.dumps(config))
        # dp's own statistics of the neighbours would set its peak, and are no part of training.
        processes.run([*command, "train", "input.json", "--skip-neighbor-stat"], folder, **env)
        found = watch.Record.read(folder)
    added = (found.peak - found.imported) / 1e6
    return Result(np.diff(found.wall[1:]).mean(), added, found.peak / 1e6, found.weights)


def changed(config: Config, **training: Any) -> Config:
    return {**config, "training": {**config["training"], **training}}


class Benchmark:
    """Each public method yields rows: the work, the figure, and the target."""

    def __init__(self, inputs: Path, effort: float, scratch: Path, against: str | None) -> None:
        self._inputs, self._data, self._scratch = inputs, inputs.parent / "data", scratch
        self._rounds, self._before = max(1, round(3 * effort)), {}
        if against:
            self._before = {"path": [processes.unpack_commit(against, scratch)]}

    def _ratio(self, top: Callable[[], float], bottom: Callable[[], float]) -> str:
        """The two take turns. The median, and the range."""
        return extremes([top() / bottom() for _ in range(self._rounds)])

    def _one_system(self, name: str, arrays: Arrays, batch_size: int, steps: int) -> Config:
        config = config_of(self._inputs, "water", batch_size, steps)
        system = write_system(self._scratch / name, arrays)
        del config["training"]["gradient_max_norm"]  # to which dp adds 1e-6
        config["training"]["training_data"]["systems"] = [str(system)]
        config["model"]["data_stat_nbatch"] = 1
        return config

    def _frame(self, atoms: int, steps: int, **keys: Any) -> Config:
        config = self._one_system(f"frame-{atoms}", large_water(self._data / "water", atoms // 192), 1, steps)
        config["model"]["descriptor"].update(sel=[46, 92], rcut=6.0)
        return changed(config, accum=keys) if keys else config

    def frame(self) -> Iterator[list[str]]:
        stock, cut = (
            train("deepmd", "pt", self._frame(1536, 3)),
            train("accum", "pt", self._frame(1536, 3, max_atoms=192)),
        )
        work = "1,536 atoms of water, `max_atoms: 192`"
        yield [
            f"{work}: added memory",
            f"{cut.added:.0f} MB, 1/{stock.added / cut.added:.1f} of `dp`'s",
            "1/10",
        ]
        yield [f"{work}: time", f"{cut.seconds:.2f} s, {cut.seconds / stock.seconds:.2f} of `dp`'s", "1"]
        yield [
            f"{work}: weights",
            f"{largest_difference(cut.weights, stock.weights):.0e} from `dp`'s",
            "1e-10",
        ]
        for atoms, steps, megabytes in ((12288, 3, "1,000"), (98304, 2, "4,000")):
            large = train("accum", "pt", self._frame(atoms, steps, max_atoms=192))
            yield [f"{atoms:,} atoms: added memory", f"{large.added:.0f} MB", megabytes]
            ratio = large.seconds / atoms / (cut.seconds / 1536)
            yield [f"{atoms:,} atoms: time an atom, over that of 1,536", f"{ratio:.2f}", "1.3"]

    def sharing(self) -> Iterator[list[str]]:
        config = self._frame(1536, 7, max_atoms=192, step_unit="update", global_acc_freq=1)
        ratio = self._ratio(*(lambda n=n: train("accum", "pt", config, n).seconds for n in (1, 2)))
        yield ["1,536 atoms on two ranks: times as fast as one", ratio, "1.6"]

    def _mixed(self, name: str, model: str, steps: int) -> Config:
        folder = converted(self._data, name, "train", self._scratch / name)
        types, sel, rcut = SETS[name]
        config = config_of(self._inputs, "combustion", 1, steps)
        config["training"]["training_data"]["systems"] = str(folder)
        kinds = {
            "se_e2_a": {"type": "se_e2_a", "sel": sel, "type_one_side": True},
            "DPA-1": {"type": "se_atten_v2", "sel": sum(sel), "attn_layer": 0},
        }
        descriptor = {**SIZES, "rcut": rcut, **kinds[model]}
        config["model"].update(type_map=types, descriptor=descriptor, fitting_net=FITTING, data_stat_nbatch=1)
        return config

    def _beside_dp(self, backend: str, config: Config, keys: Config, windows: int) -> str:
        ours, frames = changed(config, numb_steps=windows, **keys), keys["acc_freq"]
        return self._ratio(
            lambda: train("deepmd", backend, config).seconds * frames,
            lambda: train("accum", backend, ours).seconds,
        )

    def joining(self) -> Iterator[list[str]]:
        for name, backend, target in (
            ("solvent", "pt", "1.6"),
            ("lithium", "pt", "1.2"),
            ("lithium", "pd", "1.5"),
        ):
            for model in ("se_e2_a", "DPA-1"):
                ratio = self._beside_dp(backend, self._mixed(name, model, 160), PACKED, 11)
                yield [
                    f"{name.title()}, {model}, `--{backend}`, 16 packed: times as fast as `dp`",
                    ratio,
                    target,
                ]

    def search(self) -> Iterator[list[str]]:
        config, keys = (
            config_of(self._inputs, "water", 1, 16),
            {"acc_freq": 4, "accum": {"step_unit": "update", "pack": False}},
        )
        yield [
            "Water, `--pd`, nothing packed: times as fast as `dp`",
            self._beside_dp("pd", config, keys, 16),
            "3",
        ]

    def auto(self) -> Iterator[list[str]]:
        arrays = read_system(self._data / "water" / "data_0")
        one, sixteen = (self._one_system(f"water-{n}", first_frames(arrays, n), n, 3) for n in (1, 16))
        for config in (one, sixteen):
            config["model"]["descriptor"].update(sel=[46, 92], rcut=6.0)
        given, stock = train("deepmd", "pt", one).peak + 500, train("deepmd", "pt", sixteen)
        ours = train("accum", "pt", sixteen, SLURM_MEM_PER_NODE=str(int(given / 2**20 * 1e6)))
        work = f"16 frames of water, unchanged, in {given:.0f} MB of Slurm's"
        yield [f"{work}: peak", f"{ours.peak:.0f} MB, where `dp` takes {stock.peak:.0f}", f"{given:.0f}"]
        yield [
            f"{work}: weights",
            f"{largest_difference(ours.weights, stock.weights):.0e} from `dp`'s",
            "1e-10",
        ]
        fitting = config_of(self._inputs, "water", 2, 80)
        runs = (changed(fitting, accum={"max_atoms": limit}) for limit in ("auto", None))
        ratio = self._ratio(*(lambda config=config: train("accum", "pt", config).seconds for config in runs))
        yield ['Water that fits anyway: time with `"auto"` over `null`', ratio, "1.03"]

    def before(self) -> Iterator[list[str]]:
        shared = {"accum": {"step_unit": "update", "global_acc_freq": 1}}
        for work, ranks, config in (
            ("Combustion, 16 packed", 1, config_of(self._inputs, "combustion", 1, 250, **PACKED)),
            ("Combustion, nothing packed", 1, config_of(self._inputs, "combustion", 1, 600, **UNPACKED)),
            ("Water, nothing packed", 1, config_of(self._inputs, "water", 1, 120, **UNPACKED)),
            ("Water, a batch of 8 on two ranks", 2, config_of(self._inputs, "water", 8, 20, **shared)),
        ) * bool(self._before):
            runs = (
                lambda env=env, c=config, n=ranks: train("accum", "pt", c, n, **env).seconds
                for env in ({}, self._before)
            )
            yield [f"{work}, `--pt`: time over the other revision's", self._ratio(*runs), "1"]


def main() -> None:
    names = [name for name in vars(Benchmark) if not name.startswith("_")]
    parser = arguments(__doc__)
    parser.add_argument("--against", help="a git revision of accum, with which `before` compares")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    flags = parser.parse_args()
    if has_inputs(flags):
        with processes.scratch() as scratch:
            benchmark = Benchmark(flags.inputs.resolve(), flags.effort, scratch, flags.against)
            for name in flags.only:
                table(name.title(), ["Work", "Measured", "Target"], getattr(benchmark, name)())


if __name__ == "__main__":
    main()
