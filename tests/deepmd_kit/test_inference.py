"""A trained model under accum's commands, its calculator and full validation, against DeePMD-kit's own."""

import json
import re
import sys

import calculators
import launch
import numpy as np
import pytest

from accum import ConfigError
from accum.ase import InPieces
from accum.deepmd.data import neighbours
from accum.deepmd.inference.evaluator import Evaluator

from . import systems, trained
from .jobs import DPA1, DPA3, FLOAT64, by_updates, call, descriptor, only, training
from .trained import ATOMS, TYPES, assert_same_files, both, checkpoint

ELEMENTS = {"type_map": ["H", "O"]}
PARAMETERS = {"fitting_net": {"numb_fparam": 2, "numb_aparam": 1}}
DPA4 = {"type": "dpa4", "sel": 40, "rcut": 3.0, "channels": 4, "n_radial": 4, "lmax": 1, "n_blocks": 1}
MODELS = {
    "parameters": (["pt", "pd", "pt-expt"], PARAMETERS | {"atom_exclude_types": [1]}),
    "dpa1": (["pt-expt"], descriptor(DPA1)),
    "dpa3": (["pt", "pd"], descriptor(DPA3)),
    "dpa4": (["pt"], {"type": "dpa4", "type_map": ["A", "B"], "descriptor": {**DPA4, **FLOAT64}}),
    "polar": (["pt"], {"fitting_net": {"type": "polar", "neuron": [4], **FLOAT64}}),
    "dipole": (["pt", "pt-expt"], {"fitting_net": {"type": "dipole", "neuron": [4], **FLOAT64}}),
    "mean": (
        ["pt"],
        {"fitting_net": {"type": "property", "property_name": "gap", "intensive": True, **FLOAT64}},
    ),
}


@pytest.fixture
def widths(monkeypatch):
    return trained.watch(monkeypatch)


@pytest.mark.parametrize("kind", [{}, descriptor(DPA3)], ids=["se_e2_a", "dpa3"])
def test_the_commands_write_what_dp_does(backend, kind, tmp_path, widths, monkeypatch):
    monkeypatch.setattr("torch.jit.script", lambda model: model)  # which would take dp seconds for each load
    trained.check_commands(backend, tmp_path, widths, kind)


@pytest.mark.parametrize(("backend", "name"), [(b, name) for name, (on, _) in MODELS.items() for b in on])
def test_every_output_of_every_kind_of_model(backend, name, tmp_path, widths):
    from deepmd.infer import DeepEval

    loaded = DeepEval(checkpoint(backend, tmp_path / "model", MODELS[name][1]), no_jit=True)
    frames, rng, types = trained.frames(), np.random.default_rng(0), np.tile(TYPES, (3, 1))
    given = (
        {"fparam": rng.normal(size=(3, 2)), "aparam": rng.normal(size=(3, ATOMS))}
        if name == "parameters"
        else {}
    )
    if name == "parameters" and backend != "pd":
        types[1, -4:] = -1

    def outputs():
        return loaded.deep_eval.eval(frames["coord"].reshape(3, -1, 3), frames["box"], types, True, **given)

    if name == "mean":
        loaded.change_output_def()
    expected = outputs()
    for max_atoms in (5, 2 * ATOMS, "auto"):
        with Evaluator(loaded.deep_eval, max_atoms, "max_atoms", False).cutting():
            found = outputs()
        assert found.keys() == expected.keys() and (max_atoms != 5 or 0 < max(widths) <= 5)
        for key, value in expected.items():
            if key != "mask":  # which no caller reads, and which some backends fill with other values
                np.testing.assert_allclose(
                    found[key], value, rtol=0, atol=1e-9, err_msg=f"{key}, {max_atoms}"
                )


@pytest.mark.parametrize("max_atoms", [5, "auto"])
def test_the_forces_of_dpa3_on_paddle_are_the_slope_of_its_energy(tmp_path, max_atoms):
    """DeePMD-kit's own are not, since Paddle's `masked_fill` has a wrong gradient."""
    from deepmd.calculator import DP

    layers = descriptor({**DPA3, "repflow": {**DPA3["repflow"], "nlayers": 2, "e_sel": 60, "a_rcut": 2.0}})
    atoms, step = calculators.crystal(["H", "O"], 2, periodic=False), 1e-5
    atoms.calc = InPieces(DP(checkpoint("pd", tmp_path / "model", ELEMENTS, layers)), max_atoms)
    force, energies = atoms.get_forces()[0, 0], []
    for move in (step, -2 * step):
        atoms.positions[0, 0] += move
        energies.append(atoms.get_potential_energy())
    assert force == pytest.approx((energies[1] - energies[0]) / (2 * step), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "kind"), [("pt", descriptor(DPA3)), ("pt-expt", {})])
def test_a_frozen_model_is_rebuilt_and_cut(backend, kind, tmp_path, widths):
    frozen = tmp_path / ("frozen.pth" if backend == "pt" else "frozen.pte")
    call(
        "dp",
        backend,
        ["freeze", "-c", checkpoint(backend, tmp_path / "m", kind), "-o", frozen],
        tmp_path,
        False,
    )
    folders = both(backend, ["test", "-m", frozen, "-s", trained.system(tmp_path), "-d", "detail"], tmp_path)
    assert_same_files(*folders, "detail*")
    assert 0 < max(widths) <= 5


def test_a_compressed_model_is_cut_through_its_own_lower_interface(tmp_path, widths):
    import torch
    from deepmd.infer import DeepPot

    path = checkpoint("pt", tmp_path / "model", PARAMETERS)
    evaluator, frames, rng = DeepPot(path, no_jit=True).deep_eval, trained.frames(), np.random.default_rng(0)
    model = evaluator.dp.model["Default"]
    model.min_nbor_dist = torch.tensor(0.8, dtype=torch.float64)
    model.enable_compression(5, 0.5, 1.0)  # so coarsely that it is another model
    model.model_def_script = json.dumps(evaluator.input_param)
    torch.jit.save(torch.jit.script(model), tmp_path / "small.pth")
    loaded = DeepPot(str(tmp_path / "small.pth"))
    given = {"fparam": rng.normal(size=(3, 2)), "aparam": rng.normal(size=(3, ATOMS))}
    expected = loaded.eval(frames["coord"], frames["box"], TYPES, **given)
    with Evaluator(loaded.deep_eval, 5, "max_atoms", False).cutting():
        found = loaded.eval(frames["coord"], frames["box"], TYPES, **given)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-9)
    assert 0 < max(widths) <= 5


def test_a_model_that_cannot_be_cut_runs_as_under_dp_and_its_calculator_is_refused(tmp_path, monkeypatch):
    from deepmd.calculator import DP

    monkeypatch.setattr("torch.jit.script", lambda model: model)
    model = checkpoint(
        "pt", tmp_path / "model", {"spin": {"use_spin": [True, False], "virtual_scale": [0.3]}}
    )
    data = systems.write(tmp_path / "spins", systems.frames())
    theirs, ours = both("pt", ["test", "-m", model, "-s", data, "-d", "detail"], tmp_path)
    assert_same_files(theirs, ours, "detail.e.out")
    assert (ours / "log").read_text().count("runs on whole frames") == 1
    with pytest.raises(ConfigError, match=r"cannot be cut, because .* load the checkpoint"):
        InPieces(DP(model))


def test_neighbor_stat(backend, tmp_path, monkeypatch):
    searches, real = [], neighbours.pairs
    monkeypatch.setattr(neighbours, "pairs", lambda *given: searches.append(1) or real(*given))
    data = trained.system(tmp_path, 40)
    folders = both(backend, ["neighbor-stat", "-s", data, "-r", 3.5, "-t", "A", "B"], tmp_path)
    expected, found = (re.findall(r"m.._nbor_\w+: .*", (each / "log").read_text()) for each in folders)
    assert found == expected and len(found) == 2 and searches


def test_the_calculator(backend, tmp_path, widths, monkeypatch):
    from deepmd.calculator import DP

    calculator = DP(checkpoint(backend, tmp_path / "model", ELEMENTS))
    calculators.check_results(calculator, ["H", "O"], widths)
    ours = calculators.check_dynamics(calculator, ["H", "O"], monkeypatch)
    searches, real, atoms = [], neighbours.pairs, calculators.crystal(["H", "O"])
    monkeypatch.setattr(neighbours, "pairs", lambda *given: searches.append(1) or real(*given))
    widths.clear()
    ours.get_forces(atoms)
    assert not searches and not widths  # DeePMD-kit alone has run
    atoms.set_cell(atoms.cell * 0.9, scale_atoms=True)
    ours.get_forces(atoms)
    assert len(searches) == 1
    atoms.set_cell(atoms.cell[[1, 0, 2]])  # the same crystal, in a left-handed cell
    found = ours.get_forces(atoms)
    atoms.set_cell(atoms.cell[[1, 0, 2]])
    np.testing.assert_allclose(found, calculator.get_forces(atoms), rtol=0, atol=1e-9)
    calculators.check_growth(calculator, ["H", "O"], widths, monkeypatch)


@only("pt", "pt-expt")
def test_full_validation(bench, monkeypatch, widths):
    from deepmd.pt_expt.train.validation import FullValidator

    metrics, real = [], FullValidator.evaluate_all_systems

    def evaluate(self):
        widths.clear()
        metrics.append((real(self), max(widths, default=0)))
        return metrics[-1][0]

    monkeypatch.setattr(FullValidator, "evaluate_all_systems", evaluate)
    data = {"systems": trained.system(bench.folder), "batch_size": 1}
    bench.change(training(validation_data=data))
    full = {"validating": {"full_validation": True, "validation_freq": 4, "full_val_start": 0}}
    bench.stock(full), bench.accum(by_updates(max_atoms=5), full)
    (expected, _), (found, widest) = metrics[len(metrics) // 2 - 1], metrics[-1]
    assert found == pytest.approx(expected, abs=1e-9) and "rmse_f" in str(found) and 0 < widest <= 5


@pytest.mark.parametrize("command", ["train", "test", "freeze", "plot", "mace", "mace-eval"])
def test_a_bad_budget_ends_every_command_at_once(command, monkeypatch, capsys):
    import accum.cli

    monkeypatch.setenv("ACCUM_MAX_MEMORY", "plenty")
    assert accum.cli.main([command, "absent"]) == 2
    assert "ACCUM_MAX_MEMORY is 'plenty'" in capsys.readouterr().err


def test_a_budget_below_what_is_held_is_an_error(tmp_path, monkeypatch, capsys):
    model, data = checkpoint("pt", tmp_path / "model"), trained.system(tmp_path)
    monkeypatch.setenv("ACCUM_MAX_MEMORY", "50M")
    for arguments in (["test", "-m", model], ["change-bias", model], ["neighbor-stat", "-r", 3]):
        assert call("accum", "pt", [*arguments, "-s", data], tmp_path, False) == 2
        assert "ACCUM_MAX_MEMORY is 50M, but this process already holds" in capsys.readouterr().err


PEAK = """
import re, sys, accum.cli
assert not accum.cli.main(sys.argv[1:])
print("peak", re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@only("pt")
def test_testing_takes_no_more_memory_than_the_training_did(bench, generated):
    source = generated / "water" / "data_0" / "set.000"
    coord, side = np.load(source / "coord.npy")[0].reshape(-1, 3), np.load(source / "box.npy")[0, 0]
    water = {"coord": np.concatenate([coord, coord + np.array([side, 0, 0])]).reshape(1, -1)}
    water |= {"box": np.diag([2 * side, side, side]).reshape(1, 9), "energy": np.zeros((1, 1))}
    data = systems.write(
        bench.folder / "water", {**water, "force": water["coord"] * 0}, np.tile([0] * 64 + [1] * 128, 2)
    )
    sizes = {
        "n_dim": 32,
        "e_dim": 32,
        "a_dim": 16,
        "nlayers": 2,
        "e_rcut": 5.0,
        "e_sel": 64,
        "a_rcut": 3.5,
        "a_sel": 24,
    }
    model = descriptor({**DPA3, "repflow": {**DPA3["repflow"], **sizes}})
    job = bench.use(data).job(model, by_updates(1, max_atoms=32), training(numb_steps=1))
    peaks = []
    for arguments in (job.arguments(), ["test", "-m", job.checkpoint(), "-s", data, "--max_atoms", 32]):
        output = launch.run([sys.executable, "-c", PEAK, "--pt", *arguments], job.folder)[1]
        peaks.append(int(re.search(r"^peak (\d+)", output, re.M)[1]))
    assert "runs its layers on 32 at a time" in output and peaks[1] <= peaks[0], peaks
