"""A broken model is never called trained, and a run says where it will not do what its user thinks."""

import math

import numpy as np
import pytest

import accum

from . import systems
from .jobs import build, by_micro_batches, by_updates, inside, only, training


def spoilt(bench, name, frames, value=math.nan):
    values = systems.frames()
    values[name][frames] = value
    return systems.write(bench.folder / f"bad-{name}", values)


@pytest.mark.parametrize(("backend", "value"), [("pt", math.nan), ("pd", math.nan), ("pt-expt", math.inf)])
def test_a_label_that_spoils_the_statistics_is_named(bench, capsys, value):
    data = spoilt(bench, "energy", 2, value)
    job = bench.use(data).job(by_updates(nonfinite="drop"), {"model": {"data_stat_nbatch": 4}})
    job.run("accum", status=1)
    error = capsys.readouterr().err.split("accum: error:")[1]
    assert "is not finite before training" in error and f"energy of frame 2 in {data}." in error
    assert '"skip"' not in error and job.saved() == []


@only("pt")
def test_a_buffer_that_goes_bad_is_never_saved(bench):
    def spoil(model, *_):
        model.atomic_model.out_std.fill_(math.nan)

    job = bench.job()
    with (
        inside(job.folder),
        pytest.raises(accum.NonFiniteError, match=r"out_std is not finite, so .* not written"),
    ):
        trainer = build(job)
        accum.deepmd.wrap(trainer)
        trainer.model.register_forward_hook(spoil)
        trainer.run()
    assert job.saved() == []


def test_a_bad_training_frame_is_named_and_a_run_without_an_update_fails(bench, capsys):
    start, data = bench.start, spoilt(bench, "force", 1)
    named = f"force of frame 1 in {data}"
    with pytest.raises(SystemExit, match="1"):
        bench.use(data).job(by_updates(2, 2)).run("dp", *start)
    error = capsys.readouterr().err.split("accum: error:")[1]
    assert named in error and "training.accum.nonfinite" in error
    job = bench.job(by_updates(nonfinite="skip")).run("accum", *start, status=1)
    error = capsys.readouterr().err.split("accum: error:")[1]
    assert "All 4 windows were skipped" in error and named in error and job.saved() == []
    assert bench.accum(by_updates(nonfinite="drop", pack=True, max_atoms=24)).log().count(named) == 1


def test_a_bad_validation_frame_is_named(bench, capsys):
    data = spoilt(bench, "energy", 3)
    clean = systems.write(bench.folder / "clean", {k: v[:3] for k, v in systems.frames().items()})
    named, start = f"energy of frame 3 in {data}", bench.start

    def validating(data, batches):
        return training(validation_data={"systems": data, "batch_size": 1, "numb_btch": batches})

    job, stock = (
        bench.accum(by_updates(nonfinite="skip"), validating(data, 4)),
        bench.stock(validating(clean, 3)),
    )
    assert job.log().count(named) == 1
    np.testing.assert_allclose(job.lcurve(), stock.lcurve(), rtol=0.011)
    strict = bench.job(by_updates(), validating(data, 4)).run("accum", *start, status=1)
    assert named in capsys.readouterr().err.split("accum: error:")[1] and strict.saved() == [1]


def test_plain_dp_warns_of_an_acc_freq_that_is_not_accums(bench):
    assert "without training.accum, dp " in bench.job(training(acc_freq=2, numb_steps=2)).run("dp").log()


def test_the_opening_line_counts_the_frames_that_there_are(bench):
    log = bench.job(by_updates(2, 32), training(numb_steps=1)).run("accum").log()
    assert "effective batch 8 frames (2 batches over 1 rank), 1 updates" in log
    log = bench.job(by_micro_batches(8, numb_steps=2), training(3)).run("accum").log()
    assert "effective batch 6 frames (2 batches over 1 rank), on average 4.0 frames, 1 updates" in log
