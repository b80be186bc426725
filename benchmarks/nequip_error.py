"""How far NequIP's accumulated training is from its large batch's, with and without the callback.

python benchmarks/nequip_error.py DATA     # DATA holds DeePMD-kit's combustion/ and water/ examples
"""

from __future__ import annotations

import argparse
import logging
import runpy
import tempfile
import warnings
from pathlib import Path

import ase
import ase.io
import lightning
import numpy as np
import torch
from ase.calculators.singlepoint import SinglePointCalculator
from nequip.train import EMALightningModule

from accum.lightning import Accumulate

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "nequip_exact.py"))
BATCH, ACC_FREQ, FRAMES, EPOCHS = 3, 4, 29, 3  # an epoch ends on a window of 3 + 2 frames


def read_system(folder: Path, count: int) -> list[ase.Atoms]:
    """Energies are taken from the system's mean, as a model's per-element shifts would do."""
    symbols = np.array((folder / "type_map.raw").read_text().split())[np.loadtxt(folder / "type.raw", int)]
    arrays = {path.stem: np.load(path).astype(float) for path in (folder / "set.000").glob("*.npy")}
    frames = []
    for i in range(count):
        box = {"cell": arrays["box"][i].reshape(3, 3), "pbc": True} if "box" in arrays else {}
        atoms = ase.Atoms(symbols, arrays["coord"][i].reshape(-1, 3), **box)
        energy = (arrays["energy"][i] - arrays["energy"].mean()).item()
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=arrays["force"][i].reshape(-1, 3))
        frames.append(atoms)
    return frames


def write_frames(data: Path, path: Path, water: int) -> Path:
    """Molecules of 7, 8 and 10 atoms, shuffled with `water` periodic frames of 192."""
    rng = np.random.default_rng(0)
    molecules = [a for folder in sorted((data / "combustion").iterdir()) for a in read_system(folder, 10)]
    frames = [molecules[i] for i in rng.permutation(len(molecules))[: FRAMES - water]]
    frames += read_system(data / "water" / "data_0", water)
    ase.io.write(path, [frames[i] for i in rng.permutation(FRAMES)])
    return path


class FirstGradient(lightning.Callback):
    value = None

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if self.value is None:
            self.value = flat(p.grad for p in module.parameters() if p.grad is not None)


def flat(tensors) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def train(path: Path, kind: type, batch_size: int, acc_freq: int, *callbacks, **flags) -> dict:
    module, gradient = EXAMPLE["make_module"](kind), FirstGradient()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        accumulate_grad_batches=acc_freq,
        callbacks=[gradient, *callbacks],
        limit_val_batches=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **flags,
    )
    module.world_size = trainer.world_size  # as nequip-train does
    trainer.fit(module, datamodule=EXAMPLE["make_data"](path, path, batch_size))
    return {
        "gradient": gradient.value,
        "weights": flat(module.parameters()),
        "ema": flat(module.ema.ema_weights),
    }


def errors(run: dict, large: dict) -> tuple[float, float, float]:
    """The first gradient's relative error, and the largest difference in the last weights and their EMA."""
    gradient, weights, ema = (run[key] - large[key] for key in ("gradient", "weights", "ema"))
    return (
        float(gradient.norm() / large["gradient"].norm()),
        float(weights.abs().max()),
        float(ema.abs().max()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Frames | Accumulation | First gradient, relative | Weights | EMA |")
    print("| --- | --- | --- | --- | --- |")
    for frames, water in (("molecules", 0), ("molecules and water", 3)):
        with tempfile.TemporaryDirectory() as folder:
            path = write_frames(data, Path(folder) / "frames.extxyz", water)
            large = train(path, EMALightningModule, BATCH * ACC_FREQ, 1)
            for name, kind, callbacks in (
                ("Lightning's own", EMALightningModule, []),
                ("the callback alone", EMALightningModule, [Accumulate()]),
                ("the callback, with terms", EXAMPLE["Exact"], [Accumulate()]),
            ):
                found = errors(train(path, kind, BATCH, ACC_FREQ, *callbacks), large)
                print(f"| {frames} | {name} | " + " | ".join(f"{value:.1e}" for value in found) + " |")


if __name__ == "__main__":
    main()
