"""Runs stock `dp` and `accum` on inputs, in this process, and reads what they wrote.

The comparison is a black box: a system has exactly four frames, so one batch of four and four batches of
one hold the same frames, and both runs start from one checkpoint.
"""

import contextlib
import copy
import importlib
import itertools
import json
import os
import re
from pathlib import Path

import numpy as np

from . import lookups, systems, threads

UPDATES = 4
STOCK_ORDER = {"training": {"accum": {"data_order": "stock"}}}
FLOAT64 = {"precision": "float64", "seed": 1}
SE_A = {"type": "se_e2_a", "sel": [3, 4], "rcut_smth": 0.5, "rcut": 3.5, "neuron": [3, 6], "axis_neuron": 2}
SE_A["type_one_side"] = True  # without it, stock gives NaN on Paddle
DPA1 = {**SE_A, "type_one_side": False, "type": "dpa1", "sel": 6, "attn": 4, "attn_layer": 1}
DPA2 = {
    "type": "dpa2",
    "repinit": {"rcut": 3.5, "rcut_smth": 0.5, "nsel": 6, "neuron": [3, 6], "axis_neuron": 2, "tebd_dim": 2},
    "repformer": {
        "rcut": 3.0,
        "rcut_smth": 0.5,
        "nsel": 5,
        "nlayers": 1,
        "g1_dim": 4,
        "g2_dim": 4,
        "attn2_hidden": 2,
        "attn2_nhead": 1,
        "attn1_hidden": 2,
        "attn1_nhead": 1,
        "axis_neuron": 2,
    },
}
DPA3 = {
    "type": "dpa3",
    "repflow": {
        "n_dim": 4,
        "e_dim": 4,
        "a_dim": 2,
        "nlayers": 1,
        "e_rcut": 3.5,
        "e_rcut_smth": 0.5,
        "e_sel": 6,
        "a_rcut": 3.0,
        "a_rcut_smth": 0.5,
        "a_sel": 5,
        "axis_neuron": 2,
    },
}


def merged(base, changes):
    """`base` with nested `changes`. None removes a key; a section that names its type replaces the old."""
    result = copy.deepcopy(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict) and isinstance(result.get(key), dict) and "type" not in value:
            result[key] = merged(result[key], value)
        else:
            result[key] = copy.deepcopy(value)
    return result


def descriptor(kind):
    return {"model": {"descriptor": {**kind, **FLOAT64}}}


def training(batch_size=None, **keys):
    return {"training": {**keys, **({"training_data": {"batch_size": batch_size}} if batch_size else {})}}


def base_input(data):
    return {
        "model": {
            "type_map": ["A", "B"],
            "descriptor": {**SE_A, **FLOAT64},
            "fitting_net": {"neuron": [5], **FLOAT64},
            "data_stat_nbatch": 1,
        },
        "learning_rate": {"type": "exp", "start_lr": 0.01, "stop_lr": 0.001, "decay_steps": 1},
        "loss": {"type": "ener", "start_pref_e": 1, "limit_pref_e": 2, "start_pref_f": 10, "limit_pref_f": 1},
        "training": {
            "training_data": {"systems": data, "batch_size": 4},
            "numb_steps": UPDATES,
            "seed": 1,
            "disp_freq": 2,
            "save_freq": 100,
        },
    }


def multi_task(config):
    """Two heads on one descriptor."""
    model, train = config["model"], dict(config["training"])
    head = {
        "type_map": "types",
        "descriptor": "trunk",
        "fitting_net": model["fitting_net"],
        "data_stat_nbatch": 1,
    }
    data = {name: train.pop(name) for name in ("training_data", "validation_data") if name in train}
    return {
        "model": {
            "shared_dict": {"types": model["type_map"], "trunk": model["descriptor"]},
            "model_dict": {"one": head, "two": merged(head, {"fitting_net": {"seed": 2}})},
        },
        "learning_rate": config["learning_rate"],
        "loss_dict": {"one": config["loss"], "two": merged(config["loss"], {"start_pref_e": 3})},
        "training": {
            **train,
            "data_dict": {"one": data, "two": data},
            "model_prob": {"one": 0.5, "two": 0.5},
        },
    }


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def false_default_device(backend):
    """As in DeePMD-kit's own tests of `pt`: a tensor that is made without naming its device fails."""
    if backend != "pt":
        return contextlib.nullcontext()
    import torch

    return torch.device("cuda:99")


def call(program, backend, arguments, folder, false_device=True):
    """`dp` or `accum`, as its console script would run it."""
    import deepmd.main
    import deepmd.utils.random

    import accum.cli
    from accum.deepmd.data.reader import without_races

    lookups.remember()
    if backend == "pd":
        import paddle

        paddle.utils.unique_name.switch()
    deepmd.utils.random.seed(1)  # pt_expt does not seed it
    with inside(folder), false_default_device(false_device and backend), contextlib.ExitStack() as stack:
        if program == "dp":  # the race in stock's readers must fail neither the reference nor a later test
            stack.enter_context(without_races())
        stack.enter_context(threads.stopped_afterwards())
        return {"dp": deepmd.main.main, "accum": accum.cli.main}[program](
            [f"--{backend}", *map(str, arguments)]
        )


def build(job, *flags):
    """A trainer, as a script would make it."""
    lookups.remember()
    entry = importlib.import_module(f"deepmd.{job.backend.replace('-', '_')}.entrypoints.main")
    from deepmd.utils.argcheck import normalize
    from deepmd.utils.compat import update_deepmd_input

    config = update_deepmd_input(json.loads((job.folder / "input.json").read_text()), warning=False)
    return entry.get_trainer(normalize(config), *map(str, flags))


def load(path):
    if str(path).endswith(".pd"):
        import paddle

        return paddle.load(str(path), return_numpy=True)
    import torch

    return torch.load(path, "cpu", weights_only=True)


class Job:
    """A folder in which a run has happened, or will."""

    def __init__(self, backend, folder, config=None):
        self.backend, self.folder = backend, Path(folder)
        self.suffix = "pd" if backend == "pd" else "pt"
        self.folder.mkdir(parents=True, exist_ok=True)
        if config is not None:
            (self.folder / "input.json").write_text(json.dumps(config))

    def arguments(self, *flags):
        return ["train", "input.json", "--skip-neighbor-stat", "-l", "log.txt", *map(str, flags)]

    def run(self, program, *flags, status=0):
        assert (call(program, self.backend, self.arguments(*flags), self.folder) or 0) == status
        return self

    def checkpoint(self, number=None, stem="model"):
        return self.folder / f"{stem}.ckpt{'' if number is None else f'-{number}'}.{self.suffix}"

    def saved(self):
        paths = self.folder.glob(f"model.ckpt-*.{self.suffix}")
        return sorted(int(path.stem.split("-")[-1]) for path in paths)

    def weights(self, *which):
        state = load(self.checkpoint(*which))["model"]
        arrays = [np.asarray(state[name], float) for name in sorted(state) if hasattr(state[name], "shape")]
        return np.concatenate([array.ravel() for array in arrays])

    def lcurve(self):
        return np.atleast_2d(np.loadtxt(self.folder / "lcurve.out"))

    def journal(self, key=None):
        records = [json.loads(line) for line in (self.folder / "accum.jsonl").read_text().splitlines()]
        return records if key is None else [record[key] for record in records]

    def frames(self, ranks=1):
        """What SAMPLER_RECORD made it note: the `(system, frames)` of each batch, in the run's order."""
        files = [(self.folder / f"Sample_rank_{rank}.txt").read_text() for rank in range(ranks)]
        lines = [re.findall(r"system(\d+)  frame(.*)", text) for text in files]
        return [(int(s), json.loads(f)) for turn in zip(*lines, strict=True) for s, f in turn]

    def log(self):
        return (self.folder / "log.txt").read_text()

    def assert_matches(self, other, tolerance=1e-10):
        np.testing.assert_allclose(self.weights(), other.weights(), rtol=0, atol=tolerance, equal_nan=False)


class Bench:
    """A base input, on which a test varies."""

    def __init__(self, backend, folder):
        self.backend, self.folder = backend, folder
        self.data = systems.write(folder / "data", systems.frames())
        self.config = base_input(self.data)
        self._names = itertools.count()
        self._start = None

    def change(self, *changes):
        for change in changes:
            self.config = merged(self.config, change)
        return self

    def use(self, data):
        return self.change({"training": {"training_data": {"systems": data}}})

    def job(self, *changes, transform=lambda config: config):
        config = self.config
        for change in changes:
            config = merged(config, change)
        return Job(self.backend, self.folder / f"run-{next(self._names)}", transform(config))

    @property
    def start(self):
        """The flags that start a run from the one checkpoint. pt_expt saves none without a step."""
        if self._start is None:
            plain = {"learning_rate": base_input("")["learning_rate"]}
            steps = training(numb_steps=int(self.backend == "pt-expt"), numb_epoch=None)
            self._start = self.job(plain, steps).run("dp")
        return "--init-model", self._start.checkpoint()

    def stock(self, *changes):
        job = self.job(*changes).run("dp", *self.start)
        assert abs(job.weights() - self._start.weights()).max() > 1e-4, "the reference did not train"
        return job

    def accum(self, *changes):
        return self.job(*changes).run("accum", *self.start)


def by_updates(acc_freq=4, batch_size=1, **keys):
    return training(batch_size, acc_freq=acc_freq, accum={"step_unit": "update", **keys})


def by_micro_batches(acc_freq=4, **keys):
    schedule = {"learning_rate": {"decay_steps": acc_freq}}
    counts = {"numb_steps": UPDATES * acc_freq, "disp_freq": 2 * acc_freq}
    return {**schedule, **training(1, **{"acc_freq": acc_freq, **counts, **keys})}


def only(*backends):
    import pytest

    return pytest.mark.parametrize("backend", backends)


def passes(monkeypatch, action=lambda atoms, outputs: None):
    """The atoms of each pass over a graph from here on. `action` gets them, and the pass's outputs."""
    from accum.deepmd.passes.batches import GraphBatch

    def run(self, graph, extras, real=GraphBatch.run):
        rows = real(self, graph, extras)
        atoms.append(len(graph.table))
        action(atoms[-1], rows.values)
        return rows

    atoms = []
    monkeypatch.setattr(GraphBatch, "run", run)
    return atoms
