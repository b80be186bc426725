"""`--resume`, and what a start keeps of an earlier run."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import accum
from accum.deepmd.run.loop import TrainingLoop

from .jobs import DPA1, build, by_updates, call, descriptor, inside, only, training

EVERY = training(save_freq=1, disp_freq=1)


def contents(folder):
    return {
        path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.suffix != ".lock"
    }


def stopped(job, program, *flags, at=2):
    """Run it until SIGTERM comes, in the window that ends `at`."""

    def train(self, span, *rest, real=TrainingLoop.train):
        real(self, span, *rest)
        if span.stop == at:
            signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(TrainingLoop, "train", train)
        job.run(program, *flags)
    return job


def test_one_command_starts_goes_on_past_a_broken_file_and_then_does_nothing(bench, capsys):
    flags = *bench.start, "--resume"
    job = stopped(bench.job(by_updates(), EVERY), "accum", *flags, at=3)
    os.truncate(job.checkpoint(3), 300)
    with (job.folder / "lcurve.out").open("a") as file:
        file.write("      4   1.2")
    job.run("accum", *flags).assert_matches(bench.stock())
    assert job.lcurve()[:, 0].tolist() == job.journal("position") == [1, 2, 3, 4]
    assert job.checkpoint(3).name + " does not load" in job.log() and "stopped by SIGTERM at 3" in job.log()
    assert (job.folder / "earlier-run-1" / job.checkpoint(3).name).stat().st_size == 300
    before = contents(job.folder)
    job.run("accum", "--init-model", "gone", "--resume")
    assert contents(job.folder) == before and "already finished" in capsys.readouterr().out


@only("pt")
def test_the_key_resumes_plain_dp_with_a_borrowed_model_and_epochs(bench):
    flags = "--finetune", bench.start[1], "--use-pretrain-script"
    other = {"model": {"fitting_net": {"neuron": [7]}}}  # the checkpoint's takes its place
    changes = other, by_updates(resume=True), training(numb_steps=None, numb_epoch=4)
    job = stopped(bench.job(*changes), "dp", *flags).run("dp", *flags)
    job.assert_matches(bench.job(*changes).run("dp", *flags))
    assert "going on after update 2" in job.log()
    before = contents(job.folder)
    assert contents(job.run("dp", *flags).folder) == before
    shutil.copy(bench.job(*changes[1:]).folder / "input.json", job.folder)
    job.run("dp", "--restart", "model.ckpt-2")
    assert job.log().count("going on after update 2") == 2
    with inside(job.folder), pytest.raises(accum.ConfigError, match="a script has built"):
        build(job).run()


@only("pt", "pt-expt")
def test_resume_completes_a_last_save_that_a_kill_cut_short(bench, monkeypatch):
    changes = by_updates(), training(save_freq=2, enable_ema=True, change_bias_after_training=True)
    whole, job = bench.accum(*changes), bench.job(*changes)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        for variant in accum.deepmd.trainers.VARIANTS.values():
            patch.setattr(variant.saving, "change_bias", lambda _: 1 / 0)
        job.run("accum", *bench.start)
    assert abs(job.weights() - whole.weights()).max() > 1e-6
    job.run("accum", "--resume").assert_matches(whole)
    job.checkpoint(4, "model_ema").unlink()
    job.run("accum", "--resume").assert_matches(whole)
    np.testing.assert_array_equal(job.weights(None, "model_ema"), whole.weights(None, "model_ema"))


def test_a_fresh_start_and_an_older_restart_keep_what_they_would_destroy(bench):
    job = bench.accum(by_updates(), EVERY)
    first, weights = contents(job.folder), job.weights()
    logs = ["lcurve.out", "accum.jsonl"]
    names = [job.checkpoint(number).name for number in (1, 2, 3, 4, None)]

    stopped(job, "accum", "--restart", job.checkpoint(1).name)
    kept = contents(job.folder / "earlier-run-1")
    assert kept == {name: first[name] for name in [*names[1:], *logs]}
    assert job.saved() == job.journal("position") == [1, 2] and "kept in earlier-run-1" in job.log()

    job.run("accum", "--resume")
    np.testing.assert_array_equal(job.weights(), weights)
    second = contents(job.folder)
    reference = bench.job(training(numb_steps=2)).run("dp", "--init-model", job.checkpoint())
    shutil.copy(bench.job(by_updates(), training(numb_steps=2)).folder / "input.json", job.folder)
    job.run("accum", "--init-model", "model.ckpt").assert_matches(reference)
    assert contents(job.folder / "earlier-run-2") == {name: second[name] for name in [*names, *logs]}
    assert job.saved() == [2] and job.lcurve()[:, 0].tolist() == [1, 2]
    assert not (job.folder / "earlier-run-3").exists()


@only("pt", "pt-expt")
def test_best_and_averaged_checkpoints_in_other_folders_are_kept_too(bench):
    job = bench.job(
        by_updates(),
        training(enable_ema=True, save_dir="all", validation_data={"systems": bench.data, "batch_size": 4}),
        {"validating": {"full_validation": True, "validation_freq": 2, "full_val_start": 0}},
    ).run("accum")
    top, saved = contents(job.folder), contents(job.folder / "all")
    job.run("accum")
    kept = contents(job.folder / "earlier-run-1")
    assert kept.items() <= top.items() and "val.log" in kept and any(n.startswith("best") for n in kept)
    assert len(saved) == 2 and saved.items() <= contents(job.folder / "all" / "earlier-run-1").items()


def test_the_link_is_never_absent_or_broken(bench, monkeypatch):
    job, seen = bench.job(by_updates(), training(save_freq=1, max_ckpt_keep=1)), []

    def watched(real):
        def call(*arguments, **keys):
            real(*arguments, **keys)
            seen.append(job.checkpoint().is_file())

        return call

    for name in ("remove", "unlink", "replace", "symlink"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    job.run("accum")
    assert seen == sorted(seen) and seen.count(True) > 4 and job.saved() == [4]


@only("pt")
def test_the_commands_of_dp_gen(bench):
    from deepmd.infer import DeepPot

    page = (Path(__file__).parents[2] / "docs" / "deepmd.md").read_text().split("## DP-GEN")[1]
    keys = json.loads(page.split("```json")[1].split("```")[0])["default_training_param"]
    first, again, freeze = (
        line.split()[2:] for line in page.split("```sh")[1].split("```")[0].strip().split("\n")
    )
    job = bench.change(descriptor({**DPA1, "attn_layer": 0})).job(keys, training(accum={"max_atoms": 12}))
    (job.folder / "old").mkdir()
    shutil.copy(bench.start[1], job.folder / "old")
    job.arguments = lambda *flags: [*flags, "--skip-neighbor-stat"]
    stopped(job, "dp", *first).run("dp", *again).assert_matches(bench.stock())
    assert job.journal("micro_steps")[-1] == 8
    call("dp", "pt", freeze, job.folder, false_device=False)
    assert DeepPot(str(job.folder / "frozen_model.pth")).get_type_map() == ["A", "B"]
