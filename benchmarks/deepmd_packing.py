"""How much sooner accum trains a DeePMD-kit recipe of small batches than `dp` does, by packing them.

    python benchmarks/deepmd_packing.py [--inputs FOLDER] [--effort 1]

Each figure is the time a frame of whole training, data loading included, with the default loader workers.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from run import launcher, paired, table
from tqdm import tqdm

SIZES = {"neuron": [25, 50, 100], "axis_neuron": 16, "rcut_smth": 1.0, "rcut": 6.0, "seed": 1}
FITTING = {"neuron": [240, 240, 240], "seed": 1}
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
WINDOW, NEVER = 16, 10**7


def config_of(inputs: Path, name: str, batch_size: int, steps: int, **keys: Any) -> dict[str, Any]:
    config = json.loads((inputs / f"{name}.json").read_text())
    training = config["training"]
    systems = training["training_data"]["systems"]
    systems = [str(inputs / s) for s in ([systems] if isinstance(systems, str) else systems)]
    if name == "combustion":
        systems = sorted(map(str, Path(systems[0]).iterdir()))
    training.pop("validation_data", None)
    training.update(training_data={"systems": systems, "batch_size": batch_size}, disp_training=False)
    training.update({"numb_steps": steps, "save_freq": NEVER, "acc_freq": 1, **keys})
    return config


def build(backend: str, config: dict[str, Any]) -> Any:
    from deepmd.utils.argcheck import normalize
    from deepmd.utils.compat import update_deepmd_input

    entry = importlib.import_module(f"deepmd.{backend}.entrypoints.main")
    logging.disable(logging.WARNING)
    return entry.get_trainer(normalize(update_deepmd_input(config, False)))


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
        trainer = trainers[name] = build(backend, config)

        def forward(real: Callable[..., Any] = trainer.model.forward, **inputs: Any) -> Any:
            passes.append((time.perf_counter(), inputs["atype"].shape[0]))
            return real(**inputs)

        trainer.model.forward = forward
    times: dict[str, list[float]] = {name: [] for name in trainers}
    generator = np.random.default_rng(0)
    for _ in range(1 + max(2, round(12 * effort))):
        for name in generator.permutation(list(trainers)).tolist():
            if name == "packed":
                accum.deepmd.wrap(trainers[name], WINDOW, **keys)
            passes.clear()
            trainers[name].run()
            stamps, frames = np.array(passes).T
            first = np.searchsorted(np.cumsum(frames), 2 * WINDOW + 4) + 1  # past accum's checks too
            times[name].append((stamps[-1] - stamps[first]) / frames[first:-1].sum())
    return {name: values[1:] for name, values in times.items()}


def measure(script: str, flags: argparse.Namespace, ranks: int, *words: str) -> list[Any]:
    """What each rank of a new process, or launch, has measured."""
    command = [*launcher("torch", ranks), Path(script).resolve(), "--inputs", flags.inputs.resolve()]
    command += ["--effort", flags.effort, "--one", *words]
    threads = ("OMP_NUM_THREADS", "DP_INTRA_OP_PARALLELISM_THREADS", "DP_INTER_OP_PARALLELISM_THREADS")
    environment = {**os.environ, **dict.fromkeys(threads, "1"), "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "env": environment, "text": True, "timeout": 900}
        if (done := subprocess.run(list(map(str, command)), capture_output=True, **options)).returncode:
            sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-3000:]}")
        return [json.loads(Path(folder, f"rank-{rank}.json").read_text()) for rank in range(ranks)]


def report_packing(flags: argparse.Namespace) -> None:
    rows = []
    jobs = [job for job in PACKING if job[1] == "pt" or importlib.util.find_spec("paddle")]
    for model, backend in tqdm(jobs[: flags.first], unit="model", disable=None):
        one, sixteen, packed = measure(__file__, flags, 1, model, backend)[0].values()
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


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--inputs", type=Path, default=Path(__file__).parents[2] / "shared" / "inputs")
    parser.add_argument("--effort", type=float, default=1.0, help="a factor on the number of rounds")
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    return parser


def has_inputs(flags: argparse.Namespace) -> bool:
    if not (found := bool(importlib.util.find_spec("deepmd")) and (flags.inputs / "water.json").is_file()):
        print("Leaving out DeePMD-kit: it needs deepmd-kit, and the inputs (--inputs).")
    return found


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--first", type=int, help="pack only so many of the models")
    flags = parser.parse_args()
    if flags.one:
        Path("rank-0.json").write_text(json.dumps(packing(flags.inputs, *flags.one, flags.effort)))
    elif has_inputs(flags):
        report_packing(flags)


if __name__ == "__main__":
    main()
