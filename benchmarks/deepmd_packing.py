"""How much sooner accum trains a DeePMD-kit recipe of small batches than `dp` does, by packing them.

    python benchmarks/deepmd_packing.py [--inputs FOLDER] [--effort 1]

Each figure is the time a frame of whole training, data loading included, with the default loader workers.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from harness.figures import paired, table, turns
from harness.inputs import FITTING, SIZES, arguments, build_trainer, config_of, for_child, has_inputs
from harness.processes import hand_back, measured
from tqdm import tqdm

REPFLOW = {
    "n_dim": 64,
    "e_dim": 32,
    "a_dim": 16,
    "nlayers": 3,
    "e_rcut": 6.0,
    "e_rcut_smth": 1.0,
    "e_sel": 10,
}
REPFLOW |= {"a_rcut": 4.0, "a_rcut_smth": 1.0, "a_sel": 10}
DESCRIPTORS = {
    "the input's": None,
    "se_e2_a": {"type": "se_e2_a", "sel": [4, 4, 4], "type_one_side": True, **SIZES},
    "DPA-1": {"type": "dpa1", "sel": 12, "attn": 64, "attn_layer": 2, **SIZES},
    "DPA-3": {"type": "dpa3", "repflow": REPFLOW, "seed": 1},
}
PACKING = [(model, "pt") for model in DESCRIPTORS] + [(model, "pd") for model in list(DESCRIPTORS)[:2]]
WINDOW = 16


def packing(inputs: Path, model: str, backend: str, effort: float) -> dict[str, list[float]]:
    """Seconds a frame, in shuffled turns. A turn is timed from its third window to its last pass."""
    import accum.deepmd

    importlib.import_module(f"deepmd.{backend}")
    windows, keys = 24 if model == "the input's" else 10, {"pack": True, "max_atoms": "auto"}
    configs = {
        "batch 1": config_of(inputs, "combustion", 1, WINDOW * 5),
        "batch 16": config_of(inputs, "combustion", WINDOW, windows),
        "packed": config_of(inputs, "combustion", 1, WINDOW * windows, acc_freq=WINDOW, accum=keys),
    }
    trainers, passes = {}, []
    for name, config in configs.items():
        if DESCRIPTORS[model]:
            config["model"].update(descriptor=DESCRIPTORS[model], fitting_net=FITTING)
        trainer = trainers[name] = build_trainer(backend, config)

        def forward(real: Callable[..., Any] = trainer.model.forward, **inputs: Any) -> Any:
            passes.append((time.perf_counter(), inputs["atype"].shape[0]))
            return real(**inputs)

        trainer.model.forward = forward
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for name in turns(trainers, 1 + max(2, round(12 * effort))):
        if name == "packed":
            accum.deepmd.wrap(trainers[name], WINDOW, **keys)
        passes.clear()
        trainers[name].run()
        stamps, frames = np.array(passes).T
        first = np.searchsorted(np.cumsum(frames), 2 * WINDOW + 4) + 1  # past accum's checks too
        times[name].append((stamps[-1] - stamps[first]) / frames[first:-1].sum())
    return {name: values[1:] for name, values in times.items()}


def report_packing(flags: argparse.Namespace) -> None:
    rows = []
    jobs = [job for job in PACKING if job[1] == "pt" or importlib.util.find_spec("paddle")]
    for model, backend in tqdm(jobs[: flags.first], unit="model", disable=None):
        one, sixteen, packed = measured(for_child(__file__, flags, model, backend))[0].values()
        each = [f"{np.median(times) * 1e3:.2f}" for times in (one, packed)]
        rows.append([model, backend, *each, paired(one, packed), paired(packed, sixteen)])
    header = [
        "model",
        "backend",
        "dp at batch 1 (ms)",
        "packed (ms)",
        "times as fast",
        "packed / dp at batch 16",
    ]
    table(
        "Combustion, batch 1, acc_freq 16: time a frame, and median of paired ratios (quartiles)",
        header,
        rows,
    )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--first", type=int, help="pack only so many of the models")
    flags = parser.parse_args()
    if flags.one:
        hand_back(packing(flags.inputs, *flags.one, flags.effort))
    elif has_inputs(flags):
        report_packing(flags)


if __name__ == "__main__":
    main()
