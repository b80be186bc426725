"""The data and the input files that more than one benchmark uses."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import logging
import runpy
from pathlib import Path
from typing import Any

import numpy as np

from .processes import ROOT

Config = dict[str, Any]
Arrays = dict[str, np.ndarray]

NEVER = 10**7
WATER_ATOMS = 192
SIZES = {"neuron": [25, 50, 100], "axis_neuron": 16, "rcut_smth": 1.0, "rcut": 6.0, "seed": 1}
FITTING = {"neuron": [240, 240, 240], "seed": 1}
MACE_ALONE, MACE_WITH_ACCUM = ["mace.cli.run_train"], ["accum", "mace"]


def arguments(description: str | None) -> argparse.ArgumentParser:
    """The flags of a benchmark that reads DeePMD-kit's inputs. `--one` names the work of a child process."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--inputs", type=Path, default=ROOT.parent / "shared" / "inputs")
    parser.add_argument("--effort", type=float, default=1.0, help="a factor on the number of rounds")
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    return parser


def for_child(script: str, flags: argparse.Namespace, *work: str) -> list[object]:
    """The script and its flags, for a child process that does `work`."""
    common = ["--inputs", flags.inputs.resolve(), "--effort", flags.effort]
    return [Path(script).resolve(), *common, "--one", *work]


def has_inputs(flags: argparse.Namespace) -> bool:
    if not (found := bool(importlib.util.find_spec("deepmd")) and (flags.inputs / "water.json").is_file()):
        print("Leaving out DeePMD-kit: it needs deepmd-kit, and the inputs (--inputs).")
    return found


def config_of(inputs: Path, name: str, batch_size: int, steps: int, **keys: Any) -> Config:
    """An input of DeePMD-kit's from the folder `inputs`, without validation, display or saves."""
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


def build_trainer(backend: str, config: Config) -> Any:
    """DeePMD-kit's trainer, in this process."""
    from deepmd.utils.argcheck import normalize
    from deepmd.utils.compat import update_deepmd_input

    entry = importlib.import_module(f"deepmd.{backend}.entrypoints.main")
    logging.disable(logging.WARNING)
    return entry.get_trainer(normalize(update_deepmd_input(config, False)))


def read_system(system: Path) -> Arrays:
    """A system in DeePMD-kit's layout: its `types`, and each array with a row for each frame."""
    arrays = {path.stem: np.load(path) for path in (system / "set.000").glob("*.npy")}
    return arrays | {"types": np.loadtxt(system / "type.raw", int)}


def write_system(system: Path, arrays: Arrays) -> Path:
    (system / "set.000").mkdir(parents=True, exist_ok=True)
    np.savetxt(system / "type.raw", arrays["types"], "%d")
    for name in arrays.keys() - {"types"}:
        np.save(system / "set.000" / f"{name}.npy", arrays[name].reshape(arrays["energy"].size, -1))
    return system


def converted(data: Path, name: str, part: str, folder: Path) -> Path:
    """`folder`, which gets the systems of data/name/part.xyz unless it exists."""
    if not folder.exists():
        runpy.run_path(str(data / "to_deepmd.py"))["convert"](data / name / f"{part}.xyz", folder)
    return folder


def first_frames(arrays: Arrays, count: int) -> Arrays:
    return {name: array if name == "types" else array[:count] for name, array in arrays.items()}


def large_water(data: Path, copies: int, number: int = 0) -> Arrays:
    """A frame of data/data_0, doubled along each axis in turn until it has so many copies."""
    system = read_system(data / "data_0")
    coord, box, force = (
        system[name][number].astype(float).reshape(-1, 3) for name in ("coord", "box", "force")
    )
    for doubling in range(copies.bit_length() - 1):
        coord = np.concatenate([coord, coord + box[doubling % 3]])
        box[doubling % 3] *= 2
    frame = {"coord": coord, "box": box, "force": np.tile(force, (copies, 1)), "energy": -100.0 * copies}
    rows = {name: np.reshape(array, (1, -1)) for name, array in frame.items()}
    return rows | {"types": np.tile(system["types"], copies)}


def water_atoms(arrays: Arrays) -> list[Any]:
    """Frames of water for ASE, with their labels under MACE's names."""
    import ase

    frames = []
    for values in zip(
        *(arrays[name].astype(float) for name in ("coord", "box", "force", "energy")), strict=True
    ):
        coord, box, force = (value.reshape(-1, 3) for value in values[:3])
        atoms = ase.Atoms(np.array([8, 1])[arrays["types"]], coord, cell=box, pbc=True)
        atoms.info["REF_energy"], atoms.arrays["REF_forces"] = values[3].item(), force
        frames.append(atoms)
    return frames


def mace_updates(folder: Path) -> list[dict[str, Any]]:
    """MACE's own record of each update of the run in `folder`, with its `epoch` and `time`."""
    (results,) = folder.glob("results/*_train.txt")
    return [record for record in map(json.loads, results.read_text().splitlines()) if record["mode"] == "opt"]
