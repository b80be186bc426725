"""Packed and cut passes give the recipe's weights."""

import math

import numpy as np
import pytest

from accum.deepmd.run import cutting, packing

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
    training,
)
from .test_matches_stock import LOSSES, SPIN, SUMMING, TORCH, cases, fitting

PACK = {"pack": True, "max_atoms": 1000}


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
    ours = bench.accum(by_updates(**PACK))
    ours.assert_matches(bench.stock())
    assert (ours.journal("micro_steps")[-1], ours.journal("weight")[-1]) == (UPDATES, 4 * UPDATES)
    assert '"pack"' not in ours.log()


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
    plain = bench.accum(by_updates(10, noise_scale=True), training(disp_freq=1))
    assert '"pack": true' in plain.log().split("effective batch")[1].splitlines()[0]
    roomy, tight = (
        bench.accum(by_updates(10, noise_scale=True, pack=True, max_atoms=size), training(disp_freq=1))
        for size in ("auto", 13)
    )
    assert_same_run(roomy, plain), assert_same_run(tight, plain)
    # The noise scale's batch, the periodic frames, and the others.
    assert roomy.journal("micro_steps")[-1] <= 3 * UPDATES < tight.journal("micro_steps")[-1] < 10 * UPDATES


def test_a_large_model_takes_more_passes_and_less_padding_than_a_small_one(bench):
    bench.use([molecule(bench.folder / f"m{atoms}", atoms) for atoms in (6, 2)])
    large = descriptor({**SE_A, "sel": [30, 30], "neuron": [64, 128, 256]})
    for model, passes in (({}, 1), (large, 2)):
        job = bench.job(model, by_updates(32, **PACK), training(numb_steps=2)).run("accum")
        assert job.journal("micro_steps")[-1] == 2 * passes


@only("pt")
def test_a_model_that_refuses_to_be_sized_up_is_still_packed(bench, monkeypatch):
    import torch

    def predict(*arguments, real=packing.predict):
        with torch.autograd.graph.disable_saved_tensors_hooks("as torch.func.grad does"):
            return real(*arguments)

    plain = mixed(bench).accum(by_updates(8))
    monkeypatch.setattr(packing, "predict", predict)
    ours = bench.accum(by_updates(8, **PACK))
    ours.assert_matches(plain)
    assert ours.journal("micro_steps")[-1] == UPDATES and "as torch.func.grad does" in ours.log()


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
    ours = bench.accum(by_updates(6, 2, **PACK))
    ours.assert_matches(bench.accum(by_updates(6, 2)))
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
    mixed(bench.change(ROOT), periodic=False)
    for keys, message in [
        ({}, "differ in their labels or in being periodic"),
        ({"nonfinite": "drop"}, '"drop"'),
    ]:
        bench.job(by_updates(12, weight="frames", **keys)).run("accum", *bench.start, status=2)
        assert message in capsys.readouterr().err


@only("pt", "pd")
@pytest.mark.parametrize("fault", ["inexact", "impossible"])
def test_a_model_that_cannot_be_padded_packs_frames_of_one_size(bench, fault, monkeypatch):
    def predict(trainer, task, inputs, real=packing.predict):
        outputs = real(trainer, task, inputs)
        if padding := int((inputs["atype"] < 0).sum()):
            assert fault == "inexact", "no such type"
            outputs["energy"] = outputs["energy"] * (1 + 1e-6 * padding)
        return outputs

    plain = mixed(bench).accum(by_updates(8))
    monkeypatch.setattr(packing, "predict", predict)
    ours = bench.accum(by_updates(8, **PACK))
    ours.assert_matches(plain)
    assert UPDATES < ours.journal("micro_steps")[-1] <= 3 * UPDATES and "cannot be padded" in ours.log()


@only("pt", "pd")
@pytest.mark.parametrize("spoil", ["force", "coord"])
def test_drop_loses_only_the_batches_at_fault(bench, spoil):
    mixed(bench, spoil=spoil)
    plain = bench.accum(by_updates(12, nonfinite="drop"))
    assert_same_run(bench.accum(by_updates(12, nonfinite="drop", **PACK)), plain)
    assert plain.journal("weight")[-1] < 12 * UPDATES and plain.journal("updates")[-1] == UPDATES


@only("pt", "pd")
def test_tasks_share_no_pass(bench):
    bench.use([molecule(bench.folder / f"m{atoms}", atoms) for atoms in (6, 4)])
    plain, ours = (bench.job(by_updates(8, **keys), transform=multi_task).run("accum") for keys in ({}, PACK))
    ours.assert_matches(plain)
    assert ours.journal("micro_steps")[-1] <= 2 * UPDATES


def test_a_cut_batch_runs_each_piece_once_and_its_first_gives_the_noise_scale(bench, monkeypatch):
    passes = []
    monkeypatch.setattr(cutting, "predict", lambda *a, real=cutting.predict: passes.append(1) or real(*a))
    bench.change(descriptor(DPA1)).use(systems.padded(bench.folder / "padded"))
    stock = bench.stock()
    bench.accum(training(accum={"max_atoms": 6})).assert_matches(stock)
    assert len(passes) == 4 * UPDATES
    noisy = bench.accum(training(accum={"max_atoms": 6, "noise_scale": True}))
    noisy.assert_matches(stock)
    assert load(noisy.checkpoint())["accum"]["state"]["noise"]["seen"] == UPDATES


@only("pt", "pd")
def test_auto_finds_the_size_of_a_pack_and_a_restart_remembers_it(bench, monkeypatch):
    def predict(trainer, task, inputs, real=packing.predict):
        if math.prod(inputs["atype"].shape) > 20:
            raise RuntimeError("CUSOLVER_STATUS_INTERNAL_ERROR")
        return real(trainer, task, inputs)

    plain = mixed(bench).accum(by_updates(8))
    monkeypatch.setattr(packing, "predict", predict)
    keys = by_updates(8, pack=True, max_atoms="auto"), training(save_freq=2)
    ours = bench.accum(*keys)
    again = bench.job(*keys).run("accum", "--restart", ours.checkpoint(2))
    ours.assert_matches(plain), again.assert_matches(plain)
    assert (
        "out of memory" in ours.log()
        and "as found before" in again.log()
        and "out of memory" not in again.log()
    )


def test_auto_survives_running_out_of_memory_in_the_first_update(bench, monkeypatch):
    import paddle
    import torch

    stock, failures = bench.stock(), [MemoryError()]

    def fail_once(real):
        def method(*arguments, **options):
            result = real(*arguments, **options)  # on PyTorch the weights have moved by now
            if failures:
                raise failures.pop()
            return result

        return method

    owner, name = (
        (paddle.optimizer.Adam, "_create_accumulators")
        if bench.backend == "pd"
        else (torch.optim.Adam, "step")
    )
    monkeypatch.setattr(owner, name, fail_once(getattr(owner, name)))
    ours = bench.accum(training(accum={"max_atoms": "auto"}))
    ours.assert_matches(stock)
    assert "out of memory in the update; going on with max_atoms 12" in ours.log()
