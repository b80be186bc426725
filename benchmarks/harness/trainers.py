"""Small jobs on generated data, run through each trainer's own command, alone or with accum."""

from __future__ import annotations

import json
import math
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from . import inputs, processes
from .inputs import Arrays, Config

_SUBSTANCES = runpy.run_path(str(processes.ROOT / "tests" / "substances.py"))
_ENVIRONMENTS = {"MACE": ".venv-mace", "NequIP": ".venv-lightning"}
_CUTOFF = 4.0


@dataclass(frozen=True)
class Job:
    """Training in float64 on frames of water. Alone and with accum, it sees the same batches."""

    model: str
    """DeePMD-kit's "se_e2_a" or "DPA-3", or "MACE", or "NequIP"."""
    backend: str = "pt"
    alone: bool = False
    """Whether the trainer runs without accum."""
    max_atoms: int | None = None
    """None leaves accum's default."""
    batch: int = 2
    updates: int = 4
    epoch: int | None = None
    """The updates of an epoch, after each of which the run saves. With it, `dp` has an order of its own."""
    copies: int = 1
    """Of 192 atoms in each frame: a power of two."""
    wide: bool = False
    """Whether the model is large enough to keep a GPU busy."""
    device: str = "cpu"
    resume: bool = False
    molecules: bool = False
    """For se_e2_a: molecules of 7 to 10 atoms, in place of water."""
    changes: dict[str, Config] = field(default_factory=dict)
    """For DeePMD-kit: more keys for the sections of its input."""

    @property
    def name(self) -> str:
        return self.model if self.model in _ENVIRONMENTS else f"DeePMD-kit `--{self.backend}`, {self.model}"

    @property
    def python(self) -> Path:
        """That of the trainer's environment, if it lies beside this one as the Makefile puts it."""
        own = Path(sys.prefix).parent / _ENVIRONMENTS.get(self.model, ".venv") / "bin" / "python"
        return own if Path(sys.prefix).name.startswith(".venv") and own.exists() else Path(sys.executable)


def generate(folder: Path) -> Path:
    """Writes the data that jobs read, which are those of the tests."""
    return _SUBSTANCES["write"](folder)


def _water(job: Job, data: Path, count: int) -> Arrays:
    frames = [inputs.large_water(data / "water", job.copies, number % 20) for number in range(count)]
    return {name: np.concatenate([frame[name] for frame in frames]) for name in frames[0]} | {
        "types": frames[0]["types"]
    }


def write_xyz(path: Path, arrays: Arrays) -> None:
    lines = []
    for coord, box, force, energy in zip(*map(arrays.get, ("coord", "box", "force", "energy")), strict=True):
        columns = "species:S:1:pos:R:3:REF_forces:R:3"
        lattice = " ".join(map(str, box))
        lines += [
            len(arrays["types"]),
            f'Lattice="{lattice}" Properties={columns} REF_energy={energy.item()}',
        ]
        for kind, *values in zip(
            arrays["types"], *coord.reshape(-1, 3).T, *force.reshape(-1, 3).T, strict=True
        ):
            lines.append(" ".join(["OH"[kind], *map(str, values)]))
    path.write_text("".join(f"{line}\n" for line in lines))


def _write_frames(job: Job, data: Path, folder: Path) -> int:
    """Writes train.xyz and a small valid.xyz, and returns the number of epochs."""
    epoch = job.epoch or job.updates
    write_xyz(folder / "train.xyz", _water(job, data, job.batch * epoch))
    frame, few = inputs.large_water(data / "water", 1), [0, 1, 64, 65, 66, 67]  # two molecules
    frame |= {name: frame[name].reshape(-1, 3)[few].reshape(1, -1) for name in ("coord", "force")}
    write_xyz(folder / "valid.xyz", frame | {"types": frame["types"][few]})
    return math.ceil(job.updates / epoch)


def _descriptor(job: Job) -> Config:
    if job.model == "se_e2_a":
        sizes = inputs.SIZES | {"sel": [46, 92]} if job.wide else {}
        return _SUBSTANCES["water_input"](Path())["model"]["descriptor"] | sizes
    width = 64 if job.wide else 8
    repflow = {"n_dim": width, "e_dim": width // 2, "a_dim": width // 2, "nlayers": 6 if job.wide else 2}
    repflow |= {"e_rcut": _CUTOFF, "e_rcut_smth": 3.0, "e_sel": 40, "a_rcut": 2.4, "a_rcut_smth": 2.0}
    repflow |= {"a_sel": 10, "axis_neuron": 4, "smooth_edge_update": True}
    return {"type": "dpa3", "repflow": repflow, "precision": "float64", "seed": 1}


def _deepmd(job: Job, data: Path, folder: Path) -> list[str]:
    if job.molecules:
        config = _SUBSTANCES["molecules_input"](data / "molecules")
        systems = str(data / "molecules")
    else:
        config = _SUBSTANCES["water_input"](data / "water")
        config["model"] |= {"descriptor": _descriptor(job), "data_stat_nbatch": 1}
        # A system of one batch has the same frames in every update, whatever the order.
        inputs.write_system(folder / "water", _water(job, data, job.batch * (job.epoch or 1)))
        (folder / "water" / "type_map.raw").write_text("O\nH\n")
        systems = [str(folder / "water")]
    if job.wide:
        config["model"]["fitting_net"] = inputs.FITTING
    config["training"] = {
        "training_data": {"systems": systems, "batch_size": job.batch},
        "numb_steps": job.updates,
        "seed": 10,
        "disp_training": False,
        "save_freq": job.epoch or inputs.NEVER,
    }
    if job.max_atoms:
        config["training"]["accum"] = {"max_atoms": job.max_atoms}
    for section, keys in job.changes.items():
        config[section] |= keys
    (folder / "input.json").write_text(json.dumps(config))
    program = "deepmd" if job.alone else "accum"
    return [program, f"--{job.backend}", "train", "input.json", "--skip-neighbor-stat"] + [
        "--resume"
    ] * job.resume


def _mace(job: Job, data: Path, folder: Path) -> list[str]:
    flags = {"name": "water", "train_file": "train.xyz", "valid_file": "valid.xyz", "E0s": "average"}
    flags |= {"batch_size": job.batch, "max_num_epochs": _write_frames(job, data, folder), "plot": False}
    flags |= {"device": job.device, "r_max": _CUTOFF, "scaling": "no_scaling"}
    if job.wide:
        flags |= {"hidden_irreps": "64x0e+64x1o"}
    else:
        flags |= {"hidden_irreps": "8x0e", "max_ell": 2, "correlation": 2, "radial_MLP": "[16]"}
    if job.max_atoms:
        flags["max_atoms"] = job.max_atoms
    program = inputs.MACE_ALONE if job.alone else inputs.MACE_WITH_ACCUM
    return [*program, *(f"--{name}={value}" for name, value in flags.items())] + ["--resume"] * job.resume


def nequip_config(job: Job, folder: Path, epochs: int) -> Config:
    """For train.xyz and valid.xyz in `folder`. The first callback saves the checkpoints."""

    def made(target: str, **arguments: Any) -> Config:
        return {"_target_": target, **arguments}

    types = ["O", "H"]
    callbacks = [made("lightning.pytorch.callbacks.ModelCheckpoint", dirpath="saved", save_last=True)]
    if not job.alone:
        callbacks.append(made("accum.lightning.Accumulate", max_atoms=job.max_atoms or "auto"))
    model = {"num_layers": 4, "l_max": 2, "num_features": 32} if job.wide else {"num_layers": 2, "l_max": 1}
    model = {"num_features": 8, "radial_mlp_width": 16, "avg_num_neighbors": 25.0} | model
    model |= {"seed": 1, "model_dtype": "float64", "type_names": types, "r_max": _CUTOFF}
    return {
        "run": ["train"],
        "data": made(
            "nequip.data.datamodule.ASEDataModule",
            seed=1,
            train_file_path=str(folder / "train.xyz"),
            val_file_path=str(folder / "valid.xyz"),
            key_mapping={"REF_energy": "total_energy", "REF_forces": "forces"},
            transforms=[
                made("nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper", model_type_names=types),
                made("nequip.data.transforms.NeighborListTransform", r_max=_CUTOFF),
            ],
            train_dataloader=made("torch.utils.data.DataLoader", batch_size=job.batch, shuffle=True),
            val_dataloader=made("torch.utils.data.DataLoader", batch_size=1),
        ),
        "trainer": made(
            "lightning.Trainer",
            accelerator=job.device,
            devices=1,
            max_epochs=epochs,
            callbacks=callbacks,
            logger=False,
            enable_progress_bar=False,
        ),
        "training_module": made(
            "nequip.train.EMALightningModule",
            model=made("nequip.model.NequIPGNNModel", per_type_energy_scales=1.0, **model),
            loss=made("nequip.train.EnergyForceLoss"),
            val_metrics=made("nequip.train.EnergyForceMetrics"),
            optimizer=made("torch.optim.Adam", lr=0.01),
        ),
    }


def _nequip(job: Job, data: Path, folder: Path) -> list[str]:
    config = nequip_config(job, folder, _write_frames(job, data, folder))
    (folder / "config.yaml").write_text(json.dumps(config))
    restart = ["+ckpt_path=saved/last.ckpt"] * job.resume
    return ["nequip.scripts.train", "-cp", str(folder), "-cn", "config", *restart]


def run(job: Job, data: Path, folder: Path, through: Sequence[object], **options: Any) -> processes.Finished:
    """Writes the job's input into `folder`, and runs it there.

    `through` stands between `python` and the trainer's module: `["-m"]`, or programs that run a module,
    such as `watch.COMMAND`. The `options` are those of `processes.run`.
    """
    command = {"MACE": _mace, "NequIP": _nequip}.get(job.model, _deepmd)(job, data, folder)
    return processes.run([job.python, *through, *command], folder, DEVICE=job.device, **options)


def pretended(*flags: object) -> list[object]:
    """The start of a `through` for the pretended GPU. Its `path` needs the folder of the tests."""
    return ["-m", "gpu.pretended_cuda", *flags]
