"""Packed and cut passes give the recipe's weights."""

import math

import numpy as np
import pytest

from . import systems
from .jobs import (
    DPA1,
    DPA3,
    FLOAT64,
    SE_A,
    UPDATES,
    by_updates,
    descriptor,
    load,
    merged,
    multi_task,
    only,
    passes,
    training,
)
from .test_matches_stock import LOSSES, SPIN, SUMMING, TORCH, cases, fitting

PACK, APART = {"pack": True, "max_atoms": 1000}, {"pack": False}


def molecule(folder, atoms, seed=0, periodic=True, without=(), spoil=None):
    values = systems.frames(seed=seed)
    per_atom = (
        "coord",
        "force",
        "spin",
        "force_mag",
        "atom_ener",
        "atom_pref",
        "atom_dipole",
        "atom_dos",
        "atom_population",
    )
    values |= {name: values[name].reshape(4, 6, -1)[:, 6 - atoms :].reshape(4, -1) for name in per_atom}
    if spoil:
        values[spoil][1] = math.nan
    path = systems.write(
        folder, {k: v for k, v in values.items() if k not in without}, np.array([0, 1, 0, 1, 1, 0])[:atoms]
    )
    if not periodic:
        (folder / "nopbc").touch()
    return path


def mixed(bench, **last):
    """Systems of 6, 4 and 3 atoms. Runs start from a checkpoint made before the last is changed."""
    paths = [molecule(bench.folder / f"m{atoms}", atoms, atoms) for atoms in (6, 4, 3)]
    assert bench.use(paths).start
    return bench.use([*paths, molecule(bench.folder / "last", 5, **last)]) if last else bench


def assert_same_run(ours, plain):
    ours.assert_matches(plain)
    np.testing.assert_allclose(ours.lcurve(), plain.lcurve(), rtol=0.011)
    for key in ("updates", "weight", "loss", "grad_norm", "noise_scale"):
        np.testing.assert_allclose(*(np.array(job.journal(key), float) for job in (ours, plain)), rtol=1e-8)


def test_four_batches_in_one_pass_are_stocks_batch_of_four(bench):
    ours = bench.accum(by_updates())
    ours.assert_matches(bench.stock())
    assert (ours.journal("micro_steps")[-1], ours.journal("weight")[-1]) == (UPDATES, 4 * UPDATES)


@only(*TORCH)
def test_frames_of_four_sizes_in_one_pass_are_stocks_padded_batch(bench):
    bench.change(descriptor(DPA1), training("mix:24")).use(
        systems.lmdb(bench.folder / "mixed.lmdb", (6, 4, 5, 3))
    )
    ours = bench.accum(by_updates(weight="frames", **PACK))
    ours.assert_matches(bench.stock())
    assert ours.journal("micro_steps")[-1] == UPDATES


def test_systems_that_differ_in_size_labels_and_periodicity(bench):
    mixed(
        bench.change({"loss": {"start_pref_v": 1, "limit_pref_v": 2}}),
        periodic=False,
        without=("virial", "box"),
    )
    plain = bench.accum(by_updates(10, noise_scale=True, **APART), training(disp_freq=1))
    roomy, tight = (
        bench.accum(by_updates(10, noise_scale=True, pack=True, max_atoms=size), training(disp_freq=1))
        for size in ("auto", 13)
    )
    assert_same_run(roomy, plain), assert_same_run(tight, plain)
    # The noise scale's batch, and all the others.
    assert roomy.journal("micro_steps")[-1] == 2 * UPDATES < tight.journal("micro_steps")[-1] < 10 * UPDATES


@only("pt", "pd")
def test_a_pack_stops_at_the_size_beyond_which_it_gains_nothing(bench, monkeypatch):
    large, atoms = descriptor({**SE_A, "sel": [60, 60], "neuron": [64, 128, 256]}), passes(monkeypatch)
    for model, whole in (({}, True), (large, False)):
        atoms.clear()
        bench.job(model, by_updates(128, pack=True), training(numb_steps=2, disp_training=False)).run("accum")
        assert (atoms[-1] == 128 * 6) == whole


@only("pt")
def test_a_model_whose_saved_tensors_cannot_be_seen_is_still_measured(bench, monkeypatch):
    import torch

    def forbid_hooks(*_):
        with torch.autograd.graph.disable_saved_tensors_hooks("as torch.func.grad does"):
            pass

    plain = mixed(bench).accum(by_updates(8, **APART))
    passes(monkeypatch, forbid_hooks)
    ours = bench.accum(by_updates(8, pack=True))
    ours.assert_matches(plain)
    assert ours.journal("micro_steps")[-1] == UPDATES and "atoms in a pass (" in ours.log()


POPULATION = fitting("population", {"type": "population"})
ROOT = fitting("property", {"type": "property", "loss_func": "rmse"}, property_name="gap", task_dim=2)
DENS = {
    "model": {
        "type": "dpa4",
        "type_map": ["A", "B"],
        "descriptor": {
            "sel": 8,
            "rcut": 3.5,
            "channels": 4,
            "n_radial": 3,
            "n_blocks": 1,
            "lmax": 1,
            **FLOAT64,
        },
        "fitting_net": {"neuron": [4], **FLOAT64},
    },
    "loss": {"type": "dens", "dens_prob": 0.9},
    **training(numb_steps=2),
}
WHOLE = {
    "spin": (("pt",), SPIN),
    "population": (("pt",), POPULATION),
    "root": (TORCH, ROOT),
    "dens": (("pt",), DENS),
}
PACKED = {
    **WHOLE,
    # An atom and its twin tie as neighbours, so room for all of them keeps their order from mattering.
    "spin": (("pt",), merged(SPIN, {"model": {"descriptor": {"sel": [30, 30]}}})),
    "dipole": (("pt",), LOSSES["dipole"][1]),
    "mae": (("pd",), SUMMING["mae"][1]),
    "dpa3": (("pt", "pd"), descriptor(DPA3)),
}


@cases(PACKED)
def test_each_batch_keeps_its_own_loss(bench, name):
    mixed(bench.change(PACKED[name][1]))
    ours = bench.accum(by_updates(6, 2, weight="equal", **PACK))
    ours.assert_matches(bench.accum(by_updates(6, 2, weight="equal", **APART)))
    assert ours.journal("micro_steps")[-1] < 6 * ours.journal("updates")[-1]


@cases(WHOLE)
def test_any_loss_can_be_cut_and_be_one_batch_of_all_the_frames(bench, name):
    bench.change(WHOLE[name][1])
    stock = bench.accum() if name == "dens" else bench.stock()  # which draws its noise from other seeds
    cut = bench.accum(training(accum={"max_atoms": 12}))
    cut.assert_matches(stock)
    assert cut.journal("micro_steps")[-1] == 2 * cut.journal("updates")[-1]
    if name != "dens":
        bench.accum(by_updates(weight="frames")).assert_matches(stock)


@only("pt")
def test_what_one_batch_of_all_the_frames_cannot_mean_is_refused(bench, capsys):
    mixed(bench.change(SPIN, {"loss": {"start_pref_fm": 1, "limit_pref_fm": 1}}), without=("force_mag",))
    for keys, message in [({}, "differ in their arrays"), ({"nonfinite": "drop"}, '"drop"')]:
        bench.job(by_updates(12, weight="frames", **keys)).run("accum", *bench.start, status=2)
        assert message in capsys.readouterr().err


@only("pt", "pd")
@pytest.mark.parametrize("spoil", ["force", "coord"])
def test_drop_loses_only_the_batches_at_fault(bench, spoil):
    mixed(bench, spoil=spoil)
    plain = bench.accum(by_updates(12, nonfinite="drop", **APART))
    assert_same_run(bench.accum(by_updates(12, nonfinite="drop", **PACK)), plain)
    assert plain.journal("weight")[-1] < 12 * UPDATES and plain.journal("updates")[-1] == UPDATES


@only("pt", "pd")
def test_tasks_share_no_pass(bench):
    bench.use([molecule(bench.folder / f"m{atoms}", atoms) for atoms in (6, 4)])
    plain, ours = (
        bench.job(by_updates(8, **keys), transform=multi_task).run("accum") for keys in (APART, PACK)
    )
    ours.assert_matches(plain)
    assert ours.journal("micro_steps")[-1] <= 2 * UPDATES


def test_a_cut_batch_runs_each_piece_once_and_its_first_gives_the_noise_scale(bench, monkeypatch):
    atoms = passes(monkeypatch)
    bench.change(descriptor(DPA1)).use(systems.padded(bench.folder / "padded"))
    stock = bench.stock()
    bench.accum(training(accum={"max_atoms": 6})).assert_matches(stock)
    assert sum(atoms) == (6 + 3 + 5 + 2) * UPDATES
    noisy = bench.accum(training(accum={"max_atoms": 6, "noise_scale": True}))
    noisy.assert_matches(stock)
    assert load(noisy.checkpoint())["accum"]["state"]["noise"]["seen"] == UPDATES
