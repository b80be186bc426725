"""NequIP with the callback, beside NequIP alone on large batches: error, time and memory.

python benchmarks/nequip_error.py DATA [TABLE ...]     # DATA holds solvent/ and water/

All runs are in float64 on one thread. Time is the CPU time of the updates after the first. Memory is the
peak of a process of its own, above what it held when training began.
"""

from __future__ import annotations

import argparse
import logging
import multiprocessing
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ase
import ase.io
import lightning
import numpy as np
import torch
from harness import inputs, processes
from harness.figures import largest_difference, quartiles, table
from nequip.data import AtomicDataDict, from_ase
from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform
from nequip.train import EMALightningModule
from nequip.utils.global_state import set_global_state

from accum.lightning import Accumulate

TYPES, CUTOFF = ["C", "H", "O"], 4.0
COMMON = {"seed": 1, "model_dtype": "float64", "type_names": TYPES, "r_max": CUTOFF, "l_max": 1}
COMMON |= {"avg_num_neighbors": 15.0, "per_type_energy_scales": 1.0, "per_type_energy_shifts": 0.0}
MODELS = {
    "NequIP": {"_target_": "nequip.model.NequIPGNNModel", "num_layers": 3, "num_features": 32},
    "Allegro": {
        "_target_": "allegro.model.AllegroModel",
        "radial_chemical_embed": {"_target_": "allegro.nn.TwoBodyBesselScalarEmbed"},
    },
}
RMSE = {"metric": {"_target_": "nequip.train.RootMeanSquaredError"}, "coeff": 1.0}
LOSSES = {
    "MSE": {"_target_": "nequip.train.EnergyForceLoss"},
    "RMSE by type": {
        "_target_": "nequip.train.MetricsManager",
        "metrics": [{"field": "total_energy", **RMSE}, {"field": "forces", "per_type": True, **RMSE}],
    },
}


def as_nequips(frames: list[ase.Atoms]) -> list[dict]:
    """Energies are taken from a fit by element, as a model's shifts would do."""
    counts = np.array([[atoms.symbols.count(name) for name in TYPES] for atoms in frames])
    energies = np.array([atoms.info["REF_energy"] for atoms in frames])
    for atoms, rest in zip(frames, energies - counts @ np.linalg.lstsq(counts, energies)[0], strict=True):
        atoms.info["REF_energy"] = rest
    names = {"REF_energy": "total_energy", "REF_forces": "forces"}
    types, neighbours = ChemicalSpeciesToAtomTypeMapper(TYPES), NeighborListTransform(CUTOFF)
    return [neighbours(types(from_ase(atoms, key_mapping=names))) for atoms in frames]


def solvent(data: Path, count: int) -> list[dict]:
    return as_nequips(ase.io.read(data / "solvent" / "train.xyz", f":{count}"))


def water(data: Path, copies: int) -> list[dict]:
    """The first frame of 192 atoms, so many times along one axis."""
    (atoms,) = inputs.water_atoms(inputs.large_water(data / "water", 1))
    return as_nequips([atoms.repeat((copies, 1, 1))])


class Meter(lightning.Callback):
    def on_train_start(self, *_):
        self.held, self.times = processes.resident(trim=True), []

    def on_train_batch_start(self, *_):
        self.start = time.process_time()

    def on_train_batch_end(self, *_):
        self.times.append(time.process_time() - self.start)


def train(frames, batch_size, acc_freq=1, settings=None, epochs=1, model="NequIP", loss="MSE") -> dict:
    """With the callback if it has `settings`."""
    module = EMALightningModule(
        model=MODELS[model] | COMMON,
        loss=LOSSES[loss],
        optimizer={"_target_": "torch.optim.Adam", "lr": 0.01},
        num_datasets={"train": 1, "val": 0, "test": 0},
    )
    loader = torch.utils.data.DataLoader(frames, batch_size, collate_fn=AtomicDataDict.batched_from_list)
    with processes.scratch() as folder:
        trainer = lightning.Trainer(
            accelerator="cpu",
            default_root_dir=folder,
            max_epochs=epochs,
            accumulate_grad_batches=acc_freq,
            callbacks=[meter := Meter(), *([] if settings is None else [Accumulate(**settings)])],
            limit_val_batches=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, loader)
    weights, ema = (
        torch.cat([tensor.detach().flatten() for tensor in tensors]).numpy()
        for tensors in (module.parameters(), module.ema.ema_weights)
    )
    added = processes.peak_resident() - meter.held
    return {"weights": weights, "ema": ema, "times": np.array(meter.times[1:]), "added": added / 1e6}


def apart(one: dict, other: dict, key: str = "weights") -> str:
    return f"{largest_difference(one[key], other[key]):.1e}"


def errors(data: Path) -> Iterator[list]:
    """Windows of 4 batches of 3 frames. An epoch ends on one of 3 + 2."""
    frames = solvent(data, 29)
    for loss in LOSSES:
        large = train(frames, 12, epochs=2, loss=loss)
        for name, settings in (
            ("Lightning's own", None),
            ("The callback, `max_atoms` 50", {"max_atoms": 50}),
        ):
            found = train(frames, 3, 4, settings, epochs=2, loss=loss)
            yield [loss, name, apart(found, large), apart(found, large, "ema")]


def fitting(data: Path) -> Iterator[list]:
    """Batches of 5 frames under the default settings. The two take turns, and like updates are paired."""
    frames, ratios = solvent(data, 50), []
    for turn in range(6):
        runs = {ours: train(frames, 5, settings={} if ours else None) for ours in (turn % 2, 1 - turn % 2)}
        ratios += list(runs[1]["times"] / runs[0]["times"])
    yield [
        "A batch of 5 frames",
        f"{1000 * runs[0]['times'].mean():.0f}",
        quartiles(ratios),
        apart(*runs.values()),
    ]


def start() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    set_global_state()


def _alone(read, data: Path, count: int, model: str, settings: dict | None) -> dict:
    frames = read(data, count)
    return train(frames, len(frames), settings=settings, epochs=3, model=model)


def cutting(data: Path, works: list[tuple]) -> Iterator[list]:
    for name, read, count, model, max_atoms in works:
        runs = []
        for settings in (None, {"max_atoms": max_atoms}):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start) as pool:
                runs.append(pool.submit(_alone, read, data, count, model, settings).result())
        stock, ours = runs
        seconds = stock["times"].mean()
        versus = f"1/{stock['added'] / ours['added']:.1f}", f"{ours['times'].mean() / seconds:.2f}"
        yield [name, f"{stock['added']:.0f}", f"{seconds:.1f}", max_atoms, *versus, apart(ours, stock)]


def batch(data: Path) -> Iterator[list]:
    return cutting(data, [("NequIP, 64 frames of solvent", solvent, 64, "NequIP", 200)])


def frame(data: Path) -> Iterator[list]:
    return cutting(data, [(f"{model}, a frame of 768 atoms", water, 4, model, 64) for model in MODELS])


CUT = ["Work", "Alone, MB", "Alone, s", "`max_atoms`", "Memory", "Time", "Weights"]
TABLES = {
    "errors": (["Loss", "Accumulation", "Weights", "EMA"], errors),
    "fitting": (["Work", "Alone, ms", "Time", "Weights"], fitting),
    "batch": (CUT, batch),
    "frame": (CUT, frame),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"There is no table {unknown.pop()}.")
    start()
    for name in args.tables:
        header, rows = TABLES[name]
        table(name.title(), header, rows(args.data))


if __name__ == "__main__":
    main()
