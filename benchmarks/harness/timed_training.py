"""One training by `dp` or by accum, in a process of its own: its time, and the error that it reached."""

from __future__ import annotations

import json
import multiprocessing
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import inputs, processes

# The elements, the cutoff and the most neighbours within it, and the same for DPA-3's angles.
SETS = {
    "lithium": (["Li"], 5.0, 48, 3.4, 20),
    "solvent": (["C", "H", "O"], 5.0, 54, 2.6, 14),
    "water": (["O", "H"], 4.0, 44, 2.2, 10),
}
MODELS = ("DPA-1", "DPA-3")
WARM_UP = 6  # updates, in which TorchScript optimises and the readers start


class Recipe(NamedTuple):
    program: str
    frames: tuple[int, ...]
    """Of an update: `dp`'s `batch_size`, or accum's `acc_freq` in each equal part of the updates."""
    rate: float

    def __str__(self) -> str:
        key = "`batch_size`" if self.program == "dp" else "`ramp`" if self.frames[1:] else "`acc_freq`"
        return f"{key} {'-'.join(map(str, self.frames))}, {self.rate:g}"


class Run(NamedTuple):
    data: str
    model: str
    recipe: Recipe
    updates: int
    seed: int = 1
    noise_scale: bool = False


def systems(source: Path, scratch: Path, data: str, part: str) -> list[str]:
    if data == "water":
        return [str(source / "water" / f"data_{n}") for n in ((0, 1, 2) if part == "train" else (3,))]
    folder = inputs.converted(source, data, part, scratch / data / part)
    return sorted(map(str, folder.iterdir()))


def _descriptor(run: Run) -> dict[str, Any]:
    _, cutoff, most, angle_cutoff, angle_most = SETS[run.data]
    if run.model == "DPA-1":
        sizes = {"neuron": [8, 16, 32], "axis_neuron": 8, "attn_layer": 0}
        return {"type": "se_atten_v2", "rcut": cutoff, "rcut_smth": 0.5, "sel": most, **sizes}
    repflow = {"n_dim": 32, "e_dim": 16, "a_dim": 8, "nlayers": 2, "axis_neuron": 4, "update_angle": True}
    repflow |= {"e_rcut": cutoff, "e_rcut_smth": cutoff - 1, "e_sel": most, "use_dynamic_sel": True}
    repflow |= {"a_rcut": angle_cutoff, "a_rcut_smth": angle_cutoff - 0.5, "a_sel": angle_most}
    repflow |= {"smooth_edge_update": True, "a_compress_rate": 1}
    return {"type": "dpa3", "repflow": repflow | {"a_compress_use_split": True}}


def input_of(run: Run, training_systems: list[str]) -> dict[str, Any]:
    (program, frames, rate), seed = run.recipe, {"seed": run.seed}
    data = {"systems": training_systems, "batch_size": frames[0] if program == "dp" else 1}
    training = {"training_data": data, "numb_steps": run.updates, "disp_training": False, "save_freq": 10**9}
    if program == "accum":
        ramp = {str(run.updates * at // len(frames)): count for at, count in enumerate(frames) if at}
        training |= {
            "acc_freq": frames[0],
            "accum": {"pack": True, "step_unit": "update", "ramp": ramp or None},
        }
    if run.noise_scale:
        training |= {"disp_training": True, "disp_freq": run.updates}
        training["accum"]["noise_scale"] = True
    return {
        "model": {
            "type_map": SETS[run.data][0],
            "descriptor": _descriptor(run) | seed,
            "fitting_net": {"neuron": [64, 64, 64], **seed},
            "data_stat_nbatch": 1,
        },
        "learning_rate": {"type": "cosine", "start_lr": rate, "stop_lr": rate / 100, "warmup_ratio": 0.05},
        "loss": {"start_pref_e": 1, "limit_pref_e": 1, "start_pref_f": 100, "limit_pref_f": 100},
        "training": training | seed | {"gradient_max_norm": 5.0},
    }


def _errors(validation: list[str]) -> list[float]:
    """The force RMSE of the even frames, and of the odd ones, in meV/Å."""
    from deepmd.infer import DeepPot

    model, misses = DeepPot("model.ckpt.pt", no_jit=True), []
    for system in map(Path, validation):
        arrays = inputs.read_system(system)
        names = (system / "type_map.raw").read_text().split()
        types = [model.get_type_map().index(names[t]) for t in arrays["types"]]
        for at in range(0, len(arrays["coord"]), 5 if len(types) > 100 else 1):  # water's are many, and alike
            box = arrays["box"][at][None] if "box" in arrays else None
            misses.append(model.eval(arrays["coord"][at][None], box, types)[1].ravel() - arrays["force"][at])
    return [1000 * float(np.sqrt(np.mean(np.concatenate(misses[half::2]) ** 2))) for half in (0, 1)]


def train(run: Run, training: list[str], validation: list[str]) -> dict[str, Any]:
    """Through the program's own command. The seconds are those of the updates, reading included.

    A run for the noise scale gives the last line of its journal.
    """
    import deepmd.main
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import accum.cli

    multiprocessing.set_start_method("fork", force=True)  # as in a command of its own
    done, stamps = [], []

    def stepped(*_: object) -> None:
        done.append(None)
        if len(done) in (WARM_UP, run.updates):
            stamps.append(processes.clock(os.environ["DEVICE"], processes.cpu_seconds_with_children))

    register_optimizer_step_post_hook(stepped)
    with processes.scratch() as folder:
        os.chdir(folder)
        Path("input.json").write_text(json.dumps(input_of(run, training)))
        main = accum.cli.main if run.recipe.program == "accum" else deepmd.main.main
        if main(["--pt", "train", "input.json", "--skip-neighbor-stat", "-v", "ERROR"]):
            raise RuntimeError(f"{run} failed")
        if run.noise_scale:
            return json.loads(Path("accum.jsonl").read_text().splitlines()[-1])
        seconds = (stamps[1] - stamps[0]) * run.updates / (run.updates - WARM_UP)
        return {"seconds": seconds, "errors": _errors(validation) if validation else []}
