"""Trains on real water data four ways, from the same weights and on the same frames in the same order.

    python benchmarks/water.py DATA     # DATA holds data_0 to data_3 of DeePMD-kit's water example

It takes about half an hour, nearly all of it Paddle's. A run that has finished is not repeated.
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import processes
from harness.figures import table
from tqdm import tqdm

BATCH, UPDATES, VALIDATION_FRAMES = 8, 256, 8
# name: backend, frames a batch, whether accum wraps the trainer
RUNS = {
    "stock PyTorch, batch 8": ("pt", BATCH, False),
    "accum PyTorch, 1 x 8": ("pt", 1, True),
    "accum Paddle, 1 x 8": ("pd", 1, True),
    "stock Paddle, acc_freq 8": ("pd", 1, False),
}


def make_input(data: Path, batch_size: int) -> dict[str, Any]:
    k = BATCH // batch_size  # the schedule counts batches, so it is stretched to cover the same frames
    descriptor = {"type": "se_e2_a", "sel": [16, 32], "rcut_smth": 0.5, "rcut": 4.0, "neuron": [8, 16]}
    return {
        "model": {
            "type_map": ["O", "H"],
            "descriptor": {**descriptor, "axis_neuron": 4, "type_one_side": True, "seed": 1},
            "fitting_net": {"neuron": [32, 32], "seed": 1},
            "data_stat_nbatch": 2,
        },
        "learning_rate": {"type": "exp", "start_lr": 0.01, "stop_lr": 1e-4, "decay_steps": 8 * k},
        "loss": {
            "type": "ener",
            "start_pref_e": 0.02,
            "limit_pref_e": 1,
            "start_pref_f": 1000,
            "limit_pref_f": 1,
        },
        "training": {
            "training_data": {
                "systems": [str(data / f"data_{i}") for i in range(3)],
                "batch_size": batch_size,
            },
            "validation_data": {
                "systems": [str(data / "data_3")],
                "batch_size": 1,
                "numb_btch": VALIDATION_FRAMES,
            },
            "numb_steps": UPDATES * k,
            "acc_freq": k,
            "seed": 10,
            "disp_freq": 16 * k,
        },
    }


def build(backend: str, data: Path, batch_size: int, init_model: str | None = None) -> Any:
    entry = importlib.import_module(f"deepmd.{backend}.entrypoints.main")
    config = entry.update_deepmd_input(make_input(data, batch_size), warning=False)
    return entry.get_trainer(entry.normalize(config), init_model)


def write_start(data: Path) -> None:
    """One set of weights and statistics, as a checkpoint of each backend."""
    source, target = build("pt", data, 1), build("pd", data, 1)
    weights = source.wrapper.state_dict()
    for name, tensor in target.wrapper.state_dict().items():
        if name in weights and name != "_extra_state" and weights[name].numel():
            tensor.set_value(weights[name].numpy().astype(tensor.numpy().dtype).reshape(tensor.shape))
    source.save_model(Path("start.pt"))
    target.save_model(Path("start.pd"))


def in_order(backend: str, loader: Any, order: Iterator[int], batch_size: int) -> Iterator[dict[str, Any]]:
    collate = importlib.import_module(f"deepmd.{backend}.utils.dataloader").collate_batch
    frames = [(system, i) for system in loader.dataset.systems for i in range(len(system))]
    while True:
        chosen = (frames[n % len(frames)] for n in itertools.islice(order, batch_size))
        batch = collate([system[i] for system, i in chosen])
        if backend == "pd":  # its loader makes the tensors, not its collate
            to_tensor = sys.modules["paddle"].to_tensor
            batch = {k: to_tensor(v) if isinstance(v, np.ndarray) else v for k, v in batch.items()}
        yield {**batch, "sid": 0}


def train(name: str, data: Path) -> None:
    backend, batch_size, wrapped = RUNS[name]
    if wrapped:
        import accum.deepmd
    trainer = build(backend, data, batch_size, f"../start.{backend}")
    order = iter(np.random.default_rng(0).integers(0, 2**31, BATCH * UPDATES).tolist())
    trainer.training_data = in_order(backend, trainer.training_dataloader, order, batch_size)
    fixed = itertools.cycle(range(0, 10 * VALIDATION_FRAMES, 10))
    trainer.validation_data = in_order(backend, trainer.validation_dataloader, fixed, 1)
    if wrapped:
        accum.deepmd.wrap(trainer, acc_freq=BATCH, noise_scale=True, data_order="stock", pack=False)
    trainer.run()
    Path("peak.json").write_text(json.dumps(processes.peak_resident() / 1e6))


def folder_of(name: str) -> str:
    return "-".join(name.lower().replace(",", "").split()[:2])


def report(out: Path, picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    force, energy, rate = figure.subplots(1, 3)
    styles = [{"color": "0.75", "lw": 6}, {"color": "C0"}, {"color": "C2", "ls": "", "marker": "o", "ms": 4}]
    results = []
    for (name, (_, batch_size, _)), style in zip(RUNS.items(), [*styles, {"color": "C3"}], strict=True):
        rows = np.genfromtxt(out / folder_of(name) / "lcurve.out", names=True)
        frames = rows["step"] * batch_size
        force.plot(frames, rows["rmse_f_val"], label=name, **style)
        energy.semilogy(frames, rows["rmse_e_val"], **style)
        rate.semilogy(frames, rows["lr"], **style)
        peak, last = json.loads((out / folder_of(name) / "peak.json").read_text()), rows[-1]
        errors = f"{last['rmse_f_val']:.3f}", f"{last['rmse_e_val']:.2e}"
        results.append([name, *errors, f"{last['lr']:.1e}", f"{peak:.0f}"])
    table(
        None, ["Run", "Force RMSE (eV/Å)", "Energy RMSE (eV/atom)", "Final rate", "Peak memory (MB)"], results
    )
    force.set(xlabel="frames seen", title="Validation force RMSE (eV/Å)")
    energy.set(xlabel="frames seen", title="Validation energy RMSE (eV/atom)")
    rate.set(xlabel="frames seen", title="Learning rate")
    force.legend()
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/water"))
    parser.add_argument("--one", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    data, out = flags.data.resolve(), flags.out.resolve()
    if flags.one:
        write_start(data) if flags.one == "start" else train(flags.one, data)
        return
    if not (data / "data_3").is_dir():
        parser.error(f"{data} has no data_3. Name the folder examples/water/data of DeePMD-kit.")
    for name in tqdm(["start", *RUNS], unit="run", disable=None):
        folder = out if name == "start" else out / folder_of(name)
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / ("start.pd" if name == "start" else "peak.json")).exists():
            command = [sys.executable, str(Path(__file__).resolve()), str(data), "--one", name]
            processes.run(command, folder, limit=7200)
    report(out, out / "water.png")


if __name__ == "__main__":
    main()
