"""Restarts, failures, ramps, the journal, and the ways into accum."""

import functools
import importlib
import json
import math
import os
import re
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import launch
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import accum
from accum.deepmd.input.settings import Settings
from accum.deepmd.run.schedule import Schedule

from . import systems
from .jobs import (
    STOCK_ORDER,
    UPDATES,
    Job,
    build,
    by_micro_batches,
    by_updates,
    call,
    inside,
    load,
    only,
    passes,
    training,
)

FIXTURES = Path(__file__).parent.parent / "fixtures"


def test_a_restart_goes_on_from_the_next_update(bench):
    whole = bench.accum(by_micro_batches(save_freq=6, disp_freq=4, accum={"noise_scale": True}))
    again = Job(bench.backend, shutil.copytree(whole.folder, bench.folder / "again", symlinks=True))
    again.run("accum", "--restart", whole.checkpoint(8)).assert_matches(whole)
    for key in ("position", "updates", "micro_steps", "lr", "frames", "atoms"):
        assert again.journal(key) == whole.journal(key)
    assert again.journal("updates") == [1, 2, 3, 4]
    assert "4 updates, final rate 1.78e-03, going on after update 2" in again.log()
    seconds = again.journal("seconds")
    assert seconds[:2] == whole.journal("seconds")[:2] and seconds == sorted(set(seconds))


def test_a_restart_from_a_checkpoint_that_stock_wrote(bench):
    stock = bench.stock(training(save_freq=2))
    ours = bench.job(by_updates()).run("accum", "--restart", stock.checkpoint(2))
    ours.assert_matches(stock)
    assert ours.journal("updates") == [4] and ours.journal("frames") == [None]


@only("pt", "pd")
def test_a_restart_from_stocks_untrained_checkpoint(bench):
    bench.job(by_updates()).run("accum", "--restart", bench.start[1]).assert_matches(bench.stock())


@only("pt", "pd")
def test_force_load_takes_a_checkpoint_that_lacks_a_parameter(bench):
    bench.change({"model": {"fitting_net": {"neuron": [5, 5], "resnet_dt": False}}})
    more = {"model": {"fitting_net": {"resnet_dt": True}}}
    flags = *bench.start, "--force-load"
    bench.job(more, by_updates()).run("accum", *flags).assert_matches(bench.job(more).run("dp", *flags))


@only("pt")
def test_a_restart_with_another_precision_keeps_the_counters(bench):
    first = bench.accum(by_updates(), training(save_freq=2))
    job = bench.job(by_updates(), {"model": {"fitting_net": {"precision": "float32"}}})
    job.run("accum", "--restart", first.checkpoint(2))
    assert job.journal("micro_steps") == [4] and "only the counters" in job.log()


@only("pt")
def test_the_profiler_writes_its_trace_and_changes_nothing(bench):
    ours = bench.accum(by_micro_batches(profiling=True))
    ours.assert_matches(bench.stock())
    assert json.loads((ours.folder / "timeline.json").read_text())["traceEvents"]


def test_stock_restarts_from_ours_and_another_unit_is_refused(bench, capsys):
    ours = bench.accum(by_updates(), training(save_freq=2))
    assert bench.job().run("dp", "--restart", ours.checkpoint(2)).saved() == [4]
    bench.job(by_micro_batches()).run("accum", "--restart", ours.checkpoint(2), status=2)
    assert "step_unit" in capsys.readouterr().err


@only("pt", "pd")
@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_each_format_of_checkpoint_and_journal_opens(bench, version):
    """Written at position 8 of `by_micro_batches(save_freq=8, disp_freq=4)`."""
    job = bench.job(by_micro_batches(disp_freq=4))
    shutil.copy(FIXTURES / f"journal-format-{1 if version < 3 else 2}.jsonl", job.folder / "accum.jsonl")
    job.run("accum", "--restart", FIXTURES / f"checkpoint-format-{version}.{bench.backend}")
    assert job.journal("position") == [4, 8, 12, 16]
    assert job.journal("micro_steps")[2:] == (
        [3, 4] if version == 4 else [9, 10]
    )  # a packed window is one pass
    assert "goes on from batch 8" in job.log() and "have changed" not in job.log()
    assert ("not trained in this order" in job.log()) == (version == 1)
    assert job.journal()[-1]["frames"] == (16 if version >= 3 else None)
    assert call("accum", "pt", ["plot", "."], job.folder) == 0


def poisoned(bench):
    values = systems.frames()
    values["force"][1] = math.nan
    return bench.start, bench.use(systems.write(bench.folder / "poisoned", values))


def test_a_gradient_that_is_not_finite_stops_the_run_unsaved(bench, capsys):
    start, _ = poisoned(bench)
    job = bench.job(by_updates(), training(save_freq=1)).run("accum", *start, status=1)
    assert job.saved() == [] and "not finite" in capsys.readouterr().err


def test_skip_uses_up_the_schedule_and_drop_keeps_the_rest(bench):
    poisoned(bench)
    job = bench.accum(by_updates(2, nonfinite="skip"), training(disp_freq=4))
    last = job.journal()[-1]
    assert (last["position"], last["updates"], last["skipped"]) == (4, 2, 2)
    assert last["lr"] == pytest.approx(0.01 * 0.1**0.75) and "Skipped" in job.log()
    dropped = bench.accum(by_updates(nonfinite="drop"))
    clean = {name: np.delete(value, 1, axis=0) for name, value in systems.frames().items()}
    dropped.assert_matches(bench.use(systems.write(bench.folder / "clean", clean)).stock(training(3)))


def test_wrap(bench):
    job, stock = bench.job(training(1)), bench.stock(training(gradient_max_norm=0.5))
    with inside(job.folder):
        trainer = build(job, bench.start[1])
        optimizer = trainer.optimizer
        with pytest.raises(accum.ConfigError, match="'step_unit'"):
            accum.deepmd.wrap(trainer, 4, stepunit="update")
        acc = accum.deepmd.wrap(trainer, acc_freq=4, step_unit="update", gradient_max_norm=0.5)
        trainer.run()
    job.assert_matches(stock, 1e-8)
    assert acc.counters == accum.Counters(4, 0, 4, 16, 4) and trainer.optimizer is optimizer


def test_weights_that_are_not_finite_are_never_saved(bench):
    job = bench.job(training(numb_steps=1), {"learning_rate": {"start_lr": 1e3}})
    with inside(job.folder), pytest.raises(accum.NonFiniteError, match="was not written"):
        trainer = build(job, bench.start[1])
        accum.deepmd.wrap(trainer, lr_scale=1e308)
        trainer.run()
    assert job.saved() == []


@only("pt")
def test_another_version_warns_and_moved_internals_are_named(bench, monkeypatch):
    from accum.deepmd.internals import log

    warnings, job = [], bench.job()
    monkeypatch.setattr("accum.deepmd.patches.TABLE.version", lambda: "3.9.0")
    monkeypatch.setattr(log, "warning", lambda text, *values: warnings.append(text % values))
    with inside(job.folder):
        trainer = build(job)
    del trainer.lr_schedule
    with pytest.raises(
        accum.ConfigError, match=r"3\.9\.0 has moved .* `trainer\.lr_schedule`.*deepmd-kit==3\.2\.0"
    ):
        accum.deepmd.wrap(trainer)
    assert "not 3.9.0" in warnings[0]
    with pytest.raises(accum.ConfigError, match="pass the Trainer"):
        accum.deepmd.wrap(object())


KILLED_WHILE_SAVING = """
import os, sys, accum.cli
framework = __import__(sys.argv.pop(1))
save = framework.save
def dying(checkpoint, path):
    save(checkpoint, path)
    if "-2." in str(path):
        os.truncate(path, 100)
        os.kill(os.getpid(), 9)
framework.save = dying
accum.cli.main()
"""


@only("pt", "pd")
def test_a_kill_during_a_save_leaves_the_previous_checkpoint(bench):
    job = bench.job(by_updates(), training(save_freq=1, max_ckpt_keep=1))
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, {"pt": "torch", "pd": "paddle"}[bench.backend]]
    status, _ = launch.run(
        [*command, f"--{bench.backend}", *job.arguments(*bench.start)], job.folder, check=False
    )
    assert (status, job.saved()) == (-9, [1])
    job.run("accum", "--restart", "model.ckpt").assert_matches(bench.stock())


@pytest.mark.parametrize(("backend", "order"), [("pt", STOCK_ORDER), ("pd", {}), ("pt-expt", {})])
def test_sigterm_to_every_process_finishes_the_window_and_saves(bench, order):
    job = bench.job(by_micro_batches(numb_steps=10**6, save_freq=10**6), order)
    command = [sys.executable, "-m", "accum", f"--{bench.backend}", *job.arguments()]
    with launch.started(command, job.folder, NUM_WORKERS="2") as process:
        deadline = time.monotonic() + 200
        while not (job.folder / "accum.jsonl").exists() or not job.journal():
            assert process.poll() is None and time.monotonic() < deadline, launch.output(job.folder)
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGTERM)  # the data loader's workers too, as Slurm does
        assert process.wait(60) == 143, launch.output(job.folder)
    (saved,) = job.saved()
    assert saved % 4 == 0 and load(job.checkpoint())["accum"]["position"] == saved
    assert "update/s" not in launch.output(job.folder)  # no progress bar in a file


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        ("pd", "CUSOLVER_STATUS_INTERNAL_ERROR"),
        ("pt", "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR"),
        ("pt-expt", "run_func_(...) API call failed at model_container_runner.cpp"),
    ],
)
def test_what_deepmd_takes_for_out_of_memory_halves_the_pieces(bench, words, monkeypatch):
    def run_out(atoms, _):
        if atoms > 16:
            raise RuntimeError(words)

    passes(monkeypatch, run_out)
    ours = bench.accum(training(accum={"max_atoms": "auto"}))
    ours.assert_matches(bench.stock())
    assert "going on with max_atoms 12" in ours.log()


def test_a_ramp(bench):
    """Every batch holds all four frames, so any window's gradient is stock's."""
    ours = bench.accum(by_updates(1, 4, ramp={"1": 2, "3": 3}, pack=False), training(disp_freq=1))
    ours.assert_matches(bench.stock())
    assert ours.journal("micro_steps") == [1, 3, 5, 8]
    job = bench.accum(training(1, numb_steps=9, disp_freq=1, accum={"ramp": {"1": 2, "3": 3}}))
    assert job.journal("position") == [1, 3, 5, 8, 9]
    assert job.journal("lr") == pytest.approx([0.01 * 0.1 ** (start / 9) for start in (0, 1, 3, 5, 8)])
    assert "batch 1 to 3 frames (1 to 3 batches over 1 rank), 5 updates, final rate 1.29e-03" in job.log()


@given(st.integers(1, 5), st.dictionaries(st.integers(0, 9), st.integers(1, 6)), st.integers(1, 60))
def test_the_plan_counts_the_windows_that_it_makes(acc_freq, ramp, end):
    plan = Schedule(Settings.parse(acc_freq, None, {"ramp": ramp}), end, 0, 1)
    spans = [plan.span(0, 0)]
    while spans[-1].stop < end:
        spans.append(plan.span(spans[-1].stop, len(spans)))
    assert plan.windows(0, 0, end) == (len(spans), spans[-1].start) and spans[-1].stop == end


@only("pt", "pd")
def test_the_log_suggests_an_acc_freq_and_plot_draws_the_run(bench, capsys):
    from accum.deepmd import curves
    from accum.runs import plot

    job = bench.accum(by_updates(2, noise_scale=True), training(numb_steps=12, disp_freq=6))
    last = job.journal()[-1]
    assert last["suggested_acc_freq"] == max(1, round(last["noise_scale"]))
    assert f"suggests acc_freq {last['suggested_acc_freq']}." in job.log()
    stock = bench.stock()
    assert call("accum", "pt", ["plot", job.folder, stock.folder / "lcurve.out"], bench.folder) == 0
    assert (bench.folder / "accum.png").read_bytes().startswith(b"\x89PNG")
    assert "Drawing against updates" in capsys.readouterr().out
    assert call("accum", "pt", ["plot", "--x", "time", stock.folder], bench.folder) == 2
    assert f"does not have the seconds of all of {stock.folder}" in capsys.readouterr().err
    for x, places in ((None, [2, 12, 24]), ("time", job.journal("seconds")), ("updates", [1, 6, 12])):
        axes = {axis.get_title(): axis for axis in plot.draw([curves.read_run(str(job.folder))], x).axes}
        assert axes["rmse_f"].lines[0].get_xdata().tolist() == places
    assert axes["gradient norm before clipping"].lines[0].get_ydata().tolist() == job.journal("grad_norm")
    assert axes["rmse_f"].lines[0].get_ydata().tolist() == job.lcurve()[:, 3].tolist()
    assert call("accum", "pt", ["plot", "nowhere"], bench.folder) == 2
    assert "nowhere has no rows" in capsys.readouterr().err


@pytest.mark.parametrize("keys", [{}, {"pack": True}, {"max_atoms": 4}, {"data_order": "stock"}])
def test_the_log_counts_frames_atoms_time_and_memory(bench, keys):
    began = time.monotonic()
    job = bench.job(by_updates(2, batch_size=2, **keys)).run("accum")
    assert job.journal("frames") == [4, 8, 16] and job.journal("atoms") == [24, 48, 96]
    assert 0 < job.journal("seconds")[0] < job.journal("seconds")[-1] < time.monotonic() - began
    if launch.DEVICE == "cpu":
        assert (
            1e8 < job.journal("peak_memory")[-1] <= resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        )


@only("pt", "pd")
@pytest.mark.parametrize("change", [by_micro_batches(), by_updates(), training(1, acc_freq=1)])
def test_the_opening_line_says_how_many_updates_dp_would_make(bench, change, monkeypatch):
    log = bench.job(change).run("accum").log()
    framework = importlib.import_module("paddle.optimizer" if bench.backend == "pd" else "torch.optim")
    steps, step = [], framework.Adam.step
    monkeypatch.setattr(framework.Adam, "step", functools.wraps(step)(lambda *a: steps.append(step(*a))))
    bench.job(change, training(accum=None)).run("dp")
    assert re.findall(r"dp would make (\d+) updates", log) == [str(len(steps))] * (len(steps) != UPDATES)


@only("pt")
def test_a_terminal_gets_a_progress_bar(bench, capsys, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True, raising=False)
    job = bench.accum(by_updates())
    assert "4/4" in capsys.readouterr().err and "4/4" not in job.log()
