"""accum at batch 1 x 4 against stock dp at batch 4."""

import numpy as np
import pytest

from . import systems
from .jobs import (
    DPA1,
    DPA2,
    DPA3,
    FLOAT64,
    STOCK_ORDER,
    UPDATES,
    by_micro_batches,
    by_updates,
    call,
    descriptor,
    load,
    multi_task,
    only,
    training,
)

TORCH = ("pt", "pt-expt")


def with_validation(bench):
    return bench.change(training(validation_data={"systems": bench.data, "batch_size": 4}))


@pytest.mark.parametrize(("clip", "tolerance"), [(None, 1e-10), (0.5, 1e-8)])
def test_the_default_unit_with_validation_and_saving(bench, clip, tolerance):
    with_validation(bench).change(training(gradient_max_norm=clip))
    stock, ours = bench.stock(), bench.accum(by_micro_batches(disp_freq=7, save_freq=5))
    ours.assert_matches(stock, tolerance)
    assert ours.lcurve()[:, 0].tolist() == [4, 8, 16]
    assert ours.saved() == [8, 12, 16]
    np.testing.assert_allclose(ours.lcurve()[:, 1:], stock.lcurve()[:, 1:], rtol=0.011)  # pooled errors
    assert ours.journal("clipped") == [1 if clip else 0] * 3
    assert (
        "accum: effective batch 4 frames (4 batches over 1 rank), 4 updates, final rate 1.78e-03"
        in ours.log()
    )


def test_acc_freq_1_in_stocks_order_is_stock_from_scratch(bench):
    # On Paddle two threads draw from one generator, so stock's order of batches varies from run to run.
    with_validation(bench).change(training(4 if bench.backend == "pd" else 2, numb_steps=5))
    stock, ours = bench.job().run("dp"), bench.job(STOCK_ORDER).run("accum")
    ours.assert_matches(stock, 1e-12)
    assert (ours.folder / "lcurve.out").read_text() == (stock.folder / "lcurve.out").read_text()
    assert ours.saved() == stock.saved()


def test_a_remainder_is_flushed_at_its_own_size(bench):
    """Six batches of all four frames at acc_freq 4 are two updates on those frames."""
    bench.change({"learning_rate": {"stop_lr": 0.01}})
    ours = bench.accum(training(numb_steps=6, acc_freq=4, disp_freq=1))
    ours.assert_matches(bench.stock(training(numb_steps=2)))
    assert ours.journal("weight") == [4, 6]


def fitting(kind, loss, **keys):
    return {"model": {"fitting_net": {"type": kind, "neuron": [5], **FLOAT64, **keys}}, "loss": loss}


RATES = {"start_lr": 0.01, "stop_lr": 0.001}
EVERY_TERM = {f"{end}_pref_{term}": 2 for end in ("start", "limit") for term in ("v", "ae")}
DOS = {f"{end}_pref_{term}": 1 for end in ("start", "limit") for term in ("dos", "ados", "cdf")}
LOSSES = {
    "dipole": (TORCH, fitting("dipole", {"type": "tensor", "pref": 1, "pref_atomic": 2})),
    "dos": (TORCH, fitting("dos", {"type": "dos", **DOS}, numb_dos=3)),
    "every-term": ((*TORCH, "pd"), {"loss": EVERY_TERM}),
    "atom-pref": (("pt-expt",), {"loss": {"start_pref_pf": 2, "limit_pref_pf": 2}}),
    "huber": ((*TORCH, "pd"), {"loss": {"use_huber": True}}),
}
SUMMING = {
    "property": (TORCH, fitting("property", {"type": "property"}, property_name="gap", task_dim=2)),
    "mae": ((*TORCH, "pd"), {"loss": {"loss_func": "mae"}}),
}
SPIN = {"model": {"spin": {"use_spin": [True, False], "virtual_scale": [0.3]}}, "loss": {"type": "ener_spin"}}
VARIANTS = {
    "cosine-warm-up": ((*TORCH, "pd"), {"learning_rate": {"type": "cosine", **RATES, "warmup_steps": 2}}),
    "wsd": ((*TORCH, "pd"), {"learning_rate": {"type": "wsd", **RATES, "decay_phase_ratio": 0.5}}),
    "numb_epoch": ((*TORCH, "pd"), training(numb_steps=None, numb_epoch=3)),
    "adamw": ((*TORCH, "pd"), {"optimizer": {"type": "AdamW", "weight_decay": 0.1}}),
    "adamuon": (("pt",), {"optimizer": {"type": "AdaMuon"}}),
    "hybridmuon": (TORCH, {"optimizer": {"type": "HybridMuon"}}),
    "change-bias": (
        (*TORCH, "pd"),
        # The statistics fit the bias to the energies. With no other term, its gradient is rounding noise.
        {**training(change_bias_after_training=True), "model": {"data_stat_nbatch": 4}, "loss": EVERY_TERM},
    ),
    "dpa1": ((*TORCH, "pd"), descriptor(DPA1)),
    "dpa2": ((*TORCH, "pd"), descriptor(DPA2)),
    "dpa3": ((*TORCH, "pd"), descriptor(DPA3)),
    "spin": (("pt",), SPIN),
    **LOSSES,
}


def cases(table):
    """HybridMuon compiles for a long time, once in each process, so its cases share one."""
    rows = [
        pytest.param(backend, name, marks=[pytest.mark.xdist_group(name)] * (name == "hybridmuon"))
        for name, (backends, _) in table.items()
        for backend in backends
    ]
    return pytest.mark.parametrize(("backend", "name"), rows)


@cases(VARIANTS)
def test_a_large_batch_input_runs_unchanged_in_updates(bench, name):
    bench.change(VARIANTS[name][1])
    stock, ours = bench.stock(), bench.accum(by_updates())
    ours.assert_matches(stock)
    assert ours.saved() == stock.saved()


@only("pt")
def test_weight_equal_averages_a_loss_that_sums_as_more_gpus_do(bench):
    bench.change(fitting("population", {"type": "population"}))
    bench.accum(by_updates(2, 4, weight="equal")).assert_matches(bench.stock())


@only("pt")
def test_dpa4_with_a_loss_that_draws_noise(bench):
    small = {"sel": 8, "rcut": 3.5, "channels": 4, "n_radial": 3, "n_blocks": 1, "lmax": 1, **FLOAT64}
    model = {
        "type": "dpa4",
        "type_map": ["A", "B"],
        "descriptor": small,
        "fitting_net": {"neuron": [4], **FLOAT64},
    }
    bench.change({"model": model, "loss": {"type": "dens"}}, training(numb_steps=2))
    bench.accum(STOCK_ORDER).assert_matches(bench.stock())


@cases(SUMMING)
def test_weight_frames_is_one_batch_even_if_the_loss_sums(bench, name):
    bench.change(SUMMING[name][1])
    bench.accum(by_updates(weight="frames")).assert_matches(bench.stock())


@cases({**LOSSES, **SUMMING})
def test_max_atoms_on_padded_frames_of_mixed_size(bench, name):
    bench.change(descriptor(DPA1), {**LOSSES, **SUMMING}[name][1]).use(
        systems.padded(bench.folder / "padded")
    )
    ours = bench.accum(training(accum={"max_atoms": 14}))  # three frames and one, without their padding
    ours.assert_matches(bench.stock())
    assert ours.journal("micro_steps")[-1] == 2 * UPDATES


@only("pt")
def test_max_atoms_with_excluded_types_and_generalized_forces(bench):
    gf = {"start_pref_gf": 1, "limit_pref_gf": 1, "numb_generalized_coord": 2}
    bench.change(descriptor(DPA1), {"model": {"atom_exclude_types": [0]}, "loss": gf})
    bench.use(systems.padded(bench.folder / "padded"))
    bench.accum(training(accum={"max_atoms": 1})).assert_matches(bench.stock())


def test_max_atoms_from_scratch_with_validation(bench):
    """The statistics and the validation batches are cut too."""
    with_validation(bench)
    stock, ours = bench.job().run("dp"), bench.job(training(accum={"max_atoms": 6})).run("accum")
    ours.assert_matches(stock)
    np.testing.assert_allclose(ours.lcurve(), stock.lcurve(), rtol=0.011)


@only(*TORCH)
def test_weight_frames_on_frames_of_mixed_size(bench):
    bench.change(descriptor(DPA1)).use(systems.padded(bench.folder / "padded"))
    stock, ours = bench.stock(), bench.accum(by_updates(weight="frames"))
    ours.assert_matches(stock)
    np.testing.assert_allclose(ours.lcurve(), stock.lcurve(), rtol=0.011)
    assert abs(bench.accum(by_updates()).weights() - stock.weights()).max() > 1e-5  # "equal" is another batch


@only(*TORCH)
def test_lmdb(bench):
    bench.change(descriptor(DPA1)).use(systems.lmdb(bench.folder / "even.lmdb"))
    bench.accum(by_updates()).assert_matches(bench.stock())
    bench.use(systems.lmdb(bench.folder / "mixed.lmdb", (6, 4, 5, 3))).change(training("mix:24"))
    bench.accum(training(accum={"max_atoms": 12})).assert_matches(bench.stock())


@only(*TORCH)
def test_ema_moves_once_an_update(bench):
    bench.change(training(enable_ema=True, ema_decay=0.5))
    stock, ours = bench.stock(), bench.accum(by_micro_batches())
    np.testing.assert_allclose(
        ours.weights(None, "model_ema"), stock.weights(None, "model_ema"), atol=1e-10, rtol=0
    )


def test_lr_scale_changes_the_rate_and_not_the_prefactors(bench):
    ours = bench.accum(by_updates(lr_scale=2))
    stock = bench.stock({"learning_rate": {"start_lr": 0.02, "stop_lr": 0.002}})
    ours.assert_matches(stock)
    assert ours.lcurve()[:, -1].tolist() == stock.lcurve()[:, -1].tolist()


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = {}
    for path in folder.iterdir():
        events = EventAccumulator(str(path)).Reload()
        found |= {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    return found


@only("pt", "pd")
def test_tensorboard(bench):
    bench.change(training(tensorboard=True, tensorboard_freq=1, gradient_max_norm=0.5))
    stock, ours = (scalars(job.folder / "log") for job in (bench.stock(), bench.accum(by_micro_batches())))
    assert stock.keys() == ours.keys() and "Default/loss" in stock
    for tag in stock:
        np.testing.assert_allclose(ours[tag], np.array(stock[tag]) * [4, 1], rtol=1e-5)


@only("pt")
def test_disp_avg_and_full_validation_count_windows(bench):
    with_validation(bench).change(training(disp_avg=True))
    full = {"full_validation": True, "full_val_start": 0}
    stock = bench.stock({"validating": {**full, "validation_freq": 2}})
    ours = bench.accum(by_micro_batches(), {"validating": {**full, "validation_freq": 7}})
    np.testing.assert_allclose(ours.lcurve()[:, 1:], stock.lcurve()[:, 1:], rtol=0.011)
    rows = [np.loadtxt(job.folder / "val.log", usecols=(0, 1)) for job in (stock, ours)]
    np.testing.assert_allclose(rows[1], rows[0] * [4, 1])


def test_finetune(bench):
    # Finetuning fits the bias to the energies. With no other term on it, its gradient is rounding noise.
    bench.change({"loss": EVERY_TERM})
    flags = "--finetune", bench.stock().checkpoint(), "--use-pretrain-script"
    bare = (
        {"model": {"descriptor": None, "fitting_net": None}},
        {"model": {"descriptor": {}, "fitting_net": {}}},
    )
    bench.job(*bare, by_updates(2, 4)).run("accum", *flags).assert_matches(bench.job(*bare).run("dp", *flags))


@only("pt")
def test_init_frz_model_and_a_subcommand_that_passes_through(bench):
    trained = bench.accum(by_updates())
    assert call("accum", "pt", ["freeze", "-o", "frozen.pth"], trained.folder) == 0
    flags = "--init-frz-model", trained.folder / "frozen.pth"
    bench.job(by_updates()).run("accum", *flags).assert_matches(bench.job().run("dp", *flags))


def test_multi_task_at_acc_freq_1_is_stock(bench):
    bench.change(training(numb_steps=6))
    stock = bench.job(transform=multi_task).run("dp")
    ours = bench.job(STOCK_ORDER, transform=multi_task).run("accum")
    ours.assert_matches(stock)
    assert (ours.folder / "lcurve.out").read_text() == (stock.folder / "lcurve.out").read_text()


@pytest.mark.parametrize("unit", ["micro_batch", "update"])
def test_each_micro_batch_draws_its_own_task(bench, unit):
    def after_one_update(rate):
        keys = training(numb_steps=1 if unit == "update" else 16, acc_freq=16, accum={"step_unit": unit})
        job = bench.job(keys, {"learning_rate": {"start_lr": rate, "stop_lr": rate}}, transform=multi_task)
        return load(job.run("accum").checkpoint())["model"]

    before, moved = after_one_update(1e-30), after_one_update(0.01)
    for task in ("one", "two"):  # both, in the one update
        names = [
            name
            for name in before
            if f".{task}." in name and "fitting" in name and name.endswith(("matrix", ".w"))
        ]
        assert abs(np.asarray(moved[names[0]] - before[names[0]])).max() > 1e-3
