"""Small checkpoints with random weights, and comparisons of what accum and DeePMD-kit make of them."""

import importlib

import numpy as np

from . import lookups, systems
from .jobs import FLOAT64, SE_A, call, merged

ATOMS = 27
TYPES = np.arange(ATOMS) % 3 // 2


def checkpoint(backend, path, *changes, seed=1):
    """As a training would save it. `changes` are to the input's section `model`."""
    from deepmd.utils.argcheck import model_args

    lookups.remember()
    config = {"type_map": ["A", "B"], "descriptor": {**SE_A, **FLOAT64}}
    config["fitting_net"] = {"neuron": [5], **FLOAT64, "seed": seed}
    for change in changes:
        config = merged(config, change.get("model", change))
    config, package = model_args().normalize_value(config, trim_pattern="_*"), backend.replace("-", "_")
    models = importlib.import_module(f"deepmd.{package}.model{'' if backend == 'pt-expt' else '.model'}")
    wrapper = importlib.import_module(f"deepmd.{package}.train.wrapper").ModelWrapper
    model = wrapper(models.get_model(merged(config, {})), model_params=config)
    library, rng = importlib.import_module("paddle" if backend == "pd" else "torch"), np.random.default_rng(0)
    for weight in model.parameters() if backend != "pd" else ():  # some begin as zeros
        weight.data += library.as_tensor(rng.normal(0, 0.1, tuple(weight.shape)))
    path = str(path.with_suffix(".pd" if backend == "pd" else ".pt"))
    library.save({"model": model.state_dict()}, path)
    return path


def frames(count=3):
    rng, sites = np.random.default_rng(0), np.indices([3] * 3).reshape(3, -1).T * 1.8
    return {
        "coord": (sites + rng.normal(0, 0.2, (count, ATOMS, 3))).reshape(count, -1),
        "box": np.tile(np.eye(3).ravel() * 5.4, (count, 1)),
        "energy": rng.normal(size=(count, 1)),
        "force": rng.normal(size=(count, 3 * ATOMS)),
        "virial": rng.normal(size=(count, 9)),
    }


def system(folder, count=3):
    return systems.write(folder / "system", frames(count), TYPES)


def both(backend, arguments, folder, max_atoms=5):
    """The folders in which `dp` and accum have run one command."""
    for program, more in (("dp", []), ("accum", ["--max_atoms", max_atoms])):
        (folder / program).mkdir(parents=True)
        assert not call(program, backend, [*arguments, "-l", "log", *more], folder / program, False)
    return folder / "dp", folder / "accum"


def assert_same_files(theirs, ours, pattern):
    names = sorted(path.relative_to(theirs) for path in theirs.glob(pattern))
    assert names and names == sorted(path.relative_to(ours) for path in ours.glob(pattern))
    for name in names:
        read = np.load if name.suffix == ".npy" else np.loadtxt
        found, expected = read(ours / name), read(theirs / name)
        assert found.shape == expected.shape and found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9, equal_nan=False, err_msg=str(name))


def watch(monkeypatch):
    """A list that gains the atoms of each piece: of a pass of a local model, or of a layer of any other."""
    from accum.deepmd.passes.lower import Edged, Listed
    from accum.passes.cut_layers import Cutter

    widths = []
    for lower in (Edged, Listed):

        def run(self, graph, *given, real=lower.run, **named):
            widths.extend([len(graph.table)] * self.is_local)
            return real(self, graph, *given, **named)

        monkeypatch.setattr(lower, "run", run)

    def cut(self, *given, real=Cutter.run, **named):
        widths.append(self._atoms)
        return real(self, *given, **named)

    monkeypatch.setattr(Cutter, "run", cut)
    return widths


def check_commands(backend, folder, widths, *changes):
    """`test`, `model-devi`, `eval-desc` and `change-bias` write what `dp` does, from passes of 5 atoms."""
    from .jobs import load

    data = system(folder)
    one, other = (checkpoint(backend, folder / f"model{seed}", *changes, seed=seed) for seed in (1, 2))
    changed = f"changed.{one[-2:]}"
    for arguments, written in (
        (["test", "-m", one, "-s", data, "-d", "detail"], "detail*"),
        (["model-devi", "-m", one, other, "-s", data, "-o", "devi", "--atomic"], "devi"),
        (["eval-desc", "-m", one, "-s", data, "-o", "desc"], "desc/*"),
        (["change-bias", one, "-s", data, "-o", changed], None),
    ):
        widths.clear()
        folders = both(backend, arguments, folder / arguments[0])
        assert 0 < max(widths) <= 5, arguments[0]
        if written:
            assert_same_files(*folders, written)
    name = "model.Default.atomic_model.out_bias"
    expected, found = (np.asarray(load(each / changed)["model"][name]) for each in folders)
    assert abs(expected).max() > 1e-3
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9)
