"""DeePMD-kit 3.1.3, against its own run of the large batch."""

import os
import signal
import sys
from pathlib import Path

import deepmd
import launch
import numpy as np
import pytest
from deepmd_kit import systems
from deepmd_kit.jobs import (
    DPA1,
    DPA2,
    DPA3,
    SE_A,
    Bench,
    by_micro_batches,
    by_updates,
    call,
    descriptor,
    merged,
    multi_task,
    training,
)

from accum.deepmd.run.loop import TrainingLoop


def test_it_is_that_version_and_its_pt_expt_is_refused(tmp_path, capsys):
    assert deepmd.__version__ == "3.1.3"
    job = Bench("pt-expt", tmp_path).job().run("accum", status=2)
    assert "--pt-expt needs DeePMD-kit 3.2.0" in capsys.readouterr().err
    assert os.listdir(job.folder) == ["input.json"]


def test_windows_and_pieces_equal_the_large_batch(bench):
    bench.change(training(validation_data={"systems": bench.data, "batch_size": 4}))
    stock = bench.stock()
    ours = bench.accum(by_updates())
    ours.assert_matches(stock)
    np.testing.assert_allclose(ours.lcurve(), stock.lcurve(), rtol=0.011)
    assert "is tested with" not in ours.log()
    bench.accum(by_micro_batches(accum={"data_order": "stock"})).assert_matches(stock)
    bench.accum(by_updates(), training(numb_steps=None, numb_epoch=4)).assert_matches(stock)
    pieces = bench.accum(training(accum={"max_atoms": 6}))
    pieces.assert_matches(stock)
    assert pieces.journal("micro_steps")[-1] == 16
    packed = bench.accum(by_updates(pack=True, max_atoms=12))
    packed.assert_matches(stock)
    assert packed.journal("micro_steps")[-1] == 8


def test_a_left_handed_cell_trains_as_the_right_handed_one(bench):
    """This version counts neighbours with a search that TorchScript has compiled."""
    values = {**systems.frames(), "box": np.tile(4.5 * np.eye(3)[[1, 0, 2]].ravel(), (4, 1))}
    stock = bench.change(descriptor({**SE_A, "sel": "auto"})).job()
    ours = bench.use(systems.write(bench.folder / "left", values)).job()
    for program, job in (("dp", stock), ("accum", ours)):
        assert not call(program, bench.backend, ["train", "input.json"], job.folder)
    ours.assert_matches(stock)


def test_frames_of_mixed_size_in_pieces(bench):
    bench.change(descriptor(DPA1)).use(systems.padded(bench.folder / "padded"))
    stock = bench.stock()
    bench.accum(training(accum={"max_atoms": 6})).assert_matches(stock)
    bench.accum(by_updates(weight="frames")).assert_matches(stock)


SMOOTH = merged(DPA3, {"repflow": {"nlayers": 3, "smooth_edge_update": True}})
KINDS = {"se_e2_a": SE_A, "dpa1": DPA1, "dpa2": DPA2, "dpa3": SMOOTH}


@pytest.mark.parametrize(  # this version's own trainer cannot build DPA-3 on Paddle
    ("backend", "name"), [(b, name) for b in ("pt", "pd") for name in KINDS if (b, name) != ("pd", "dpa3")]
)
def test_frames_that_are_cut_and_joined(backend, name, tmp_path):
    bench, kind = Bench(backend, tmp_path), KINDS[name]
    bench.change(descriptor(kind), training(validation_data={"systems": bench.data, "batch_size": 4}))
    stock, cut = bench.stock(), bench.accum(training(accum={"max_atoms": 4}))
    cut.assert_matches(stock)
    assert "cannot be cut" not in cut.log() and cut.journal("micro_steps")[-1] >= 16
    bench.accum(by_updates(pack=True)).assert_matches(stock)


def test_two_tasks_stop_and_resume(bench, monkeypatch):
    def train(self, span, *rest, real=TrainingLoop.train):
        if span.start == 1:
            signal.raise_signal(signal.SIGTERM)
        real(self, span, *rest)

    changes = by_updates(2), training(save_freq=1, max_ckpt_keep=2)
    whole, job = (bench.job(*changes, transform=multi_task) for _ in range(2))
    whole.run("accum")
    monkeypatch.setattr(TrainingLoop, "train", train)
    with pytest.raises(SystemExit, match="143"):
        job.run("accum", "--resume")
    job.run("accum", "--resume").assert_matches(whole)
    assert job.saved() == [3, 4]


def test_plain_dp_on_two_ranks_with_default_workers(tmp_path, monkeypatch):
    bench = Bench("pt", tmp_path)
    stock, job = bench.stock(), bench.job(by_updates(2))
    monkeypatch.delenv("NUM_WORKERS")
    dp = Path(sys.executable).with_name("dp")
    launch.run([*launch.launcher("torch", 2), dp, "--pt", *job.arguments(*bench.start)], job.folder)
    job.assert_matches(stock)
