"""Each of DeePMD-kit's backends has another model: one that passes messages, and two local ones."""

import json

import numpy as np
from deepmd_kit import jobs

from ..frames import SYMBOLS
from ..trainer import Trainer

_DYNAMIC = {"use_dynamic_sel": True, "smooth_edge_update": True, "nlayers": 2, "e_sel": 60, "a_sel": 30}
_WIDE = {"rcut": 5.0, "neuron": [32, 64, 128]}
DESCRIPTORS = {  # the small model, and what the large one changes
    "pt": (
        jobs.merged(jobs.DPA3, {"repflow": {**_DYNAMIC, "a_rcut": 2.4}}),
        {"repflow": {"e_rcut": 5.0, "e_sel": 130, "n_dim": 32, "e_dim": 24, "a_dim": 8}},
    ),
    "pd": ({**jobs.SE_A, "sel": [30, 30]}, {**_WIDE, "sel": [65, 65]}),
    "pt-expt": ({**jobs.DPA1, "sel": 60, "attn_layer": 0}, {**_WIDE, "sel": 130}),
}


class DeePMD(Trainer):
    mixed_sizes = False
    rewrites = ("out.json", "input_v2_compat.json", "checkpoint")
    relies_on = "deepmd.utils.data:DeepmdData._get_memmap"

    def __init__(self, backend):
        self._backend, self.name = backend, f"DeePMD-kit's --{backend}"
        self.framework, self._suffix = ("paddle", "pd") if backend == "pd" else ("torch", "pt")
        self.imports = ("deepmd.main", f"deepmd.{backend.replace('-', '_')}.entrypoints.main")
        self.imports += ("torch._dynamo",) * (backend != "pd")
        self.cannot = {}
        if backend == "pd":
            self.cannot["test_a_best_loss_is_forgotten_with_the_set_that_gave_it"] = (
                "it has no full validation"
            )

    def write_data(self, folder, training, validation):
        for name, frames in (("train", training), ("valid", validation)):
            (folder / name / "set.000").mkdir(parents=True, exist_ok=True)
            (folder / name / "type_map.raw").write_text("\n".join(SYMBOLS))
            np.savetxt(folder / name / "type.raw", frames[0]["types"], fmt="%d")
            arrays = {"coord": "positions", "force": "forces", "energy": "energy"}
            arrays = {file: [np.ravel(frame[key]) for frame in frames] for file, key in arrays.items()}
            for file, values in {**arrays, "box": [np.eye(3).ravel() * f["side"] for f in frames]}.items():
                np.save(folder / name / "set.000" / f"{file}.npy", values)

    def command(self, folder, recipe):
        small, large = DESCRIPTORS["pt" if recipe.passes_messages else self._backend]
        precision = {"precision": recipe.dtype, "seed": 1}
        config = jobs.base_input(str(recipe.data / "train"))
        config["model"] = {
            "type_map": SYMBOLS,
            "descriptor": {**jobs.merged(small, large if recipe.large else {}), **precision},
            "fitting_net": {"neuron": [5], **precision},
            "data_stat_nbatch": recipe.frames // recipe.batch,
        }
        config["learning_rate"]["stop_lr"] = 0.0099
        training = config["training"]
        training["training_data"]["batch_size"] = recipe.batch
        training |= {"numb_steps": recipe.updates, "disp_freq": 1, "save_freq": 2, "seed": 1}
        if self._backend == "pt-expt" and recipe.device == "cuda":
            training["neighbor_graph_method"] = "dense"  # the other needs a real GPU
        if recipe.quiet:
            training |= {"disp_freq": 100, "save_freq": 100}
        elif not recipe.large:
            training["validation_data"] = {"systems": str(recipe.data / "valid"), "batch_size": 2}
        if recipe.validates:
            config["validating"] = {"full_validation": True, "validation_freq": 1}
        if not recipe.alone:
            keys = {"step_unit": "update", "global_acc_freq": recipe.batches, "max_atoms": recipe.max_atoms}
            training["accum"] = keys
        (folder / "input.json").write_text(json.dumps(config))
        script = "deepmd.main:main" if recipe.alone else "accum.cli:main"
        command = "verify" if recipe.verify else "train"
        return [
            script,
            f"--{self._backend}",
            command,
            "input.json",
            *["--skip-neighbor-stat"] * (recipe.ranks == 1 or recipe.passes_messages),
            *["--resume"] * recipe.resume,
        ]

    def weights(self, folder):
        state = jobs.load(folder / f"model.ckpt.{self._suffix}")["model"]
        return {name: v for name, v in state.items() if "min_nbor_dist" not in name}  # not every run finds it

    def model(self, folder):
        return folder / f"model.ckpt.{self._suffix}"

    def test_command(self, trained, data, alone):
        script = "deepmd.main:main" if alone else "accum.cli:main"
        return [
            script,
            f"--{self._backend}",
            "test",
            "-m",
            self.model(trained),
            "-s",
            data / "train",
            "-d",
            "out",
        ]

    def tested(self, folder):
        return np.concatenate([np.loadtxt(folder / f"out.{name}.out").ravel() for name in "ef"])

    def best_update(self, folder):
        (best,) = folder.glob("best.ckpt-*")
        return int(best.name.split("-")[1].split(".")[0])


def calculator(path):
    from deepmd.calculator import DP

    return DP(path)


TRAINERS = {f"deepmd_{backend.replace('-', '_')}": DeePMD(backend) for backend in DESCRIPTORS}
