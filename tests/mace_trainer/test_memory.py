"""Running out of memory: for real under a cap, and by a planted error where a cap cannot aim."""

import sys

import ase.io
import launch
import numpy as np
import pytest
import torch
from mace import modules

from accum import AccumError

from . import frames
from .runs import accum_mace, arguments, assert_same, run, stock


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_auto_survives_a_cap_that_the_whole_batch_exceeds(real_data, tmp_path):
    water = list(frames.read(real_data / "water" / "data_0", range(8), np.random.default_rng(0)))
    ase.io.write(tmp_path / "train.xyz", water)
    ase.io.write(tmp_path / "valid.xyz", water[:1])
    argv = arguments(tmp_path, E0s="average", batch_size=8, r_max=4, hidden_irreps="16x0e", max_ell=2)
    command = [sys.executable, "-m", "mace_trainer.capped", 400, *argv, "--max_atoms=auto"]
    _, output = launch.run(command, tmp_path, MALLOC_MMAP_THRESHOLD_="65536")
    assert "out of memory on 8 frames; going on with --max_atoms 768" in output
    assert_same(torch.load(tmp_path / "result.pt", weights_only=False), run(stock, tmp_path / "free", argv))


def test_the_benchmark_runs_and_memory_is_bounded(real_data, tmp_path):
    script = launch.ROOT / "benchmarks" / "mace_memory.py"
    small = ["--hidden_irreps=4x0e", "--r_max=3", "--epochs=2"]
    _, table = launch.run([sys.executable, script, real_data / "water", *small], tmp_path)
    one, whole, ours = (int(row.split("|")[2]) for row in table.splitlines()[2:])
    assert whole - one > 200 and ours - one < (whole - one) / 8


@pytest.fixture
def fails(monkeypatch):
    """Makes the model run out of memory wherever `when(training, frames, atoms)` holds."""

    def plant(when, error=torch.OutOfMemoryError("CUDA out of memory")):  # noqa: B008
        forward = modules.ScaleShiftMACE.forward

        def limited(self, data, training=False, **rest):
            if when(training, len(data["ptr"]) - 1, len(data["positions"])):
                raise error
            return forward(self, data, training, **rest)

        monkeypatch.setattr(modules.ScaleShiftMACE, "forward", limited)

    return plant


def test_a_failure_late_in_a_batch_counts_no_frame_twice(fails, data, tmp_path):
    reference = run(stock, tmp_path / "stock", arguments(data))
    seen = []

    def on_the_third_piece(training, frames, atoms):
        seen.extend([frames] * training)
        return training and len(seen) == 3

    fails(on_the_third_piece)
    ours = run(accum_mace, tmp_path / "accum", arguments(data, batch_size=2, acc_freq=3, max_atoms="auto"))
    assert seen[:3] == [2, 2, 2] and 1 in seen
    assert_same(ours, reference)


def test_auto_cuts_validation_too(fails, data, tmp_path):
    reference = run(stock, tmp_path / "stock", arguments(data))
    fails(lambda training, frames, atoms: not training and frames > 1 and atoms > 192)
    assert_same(run(accum_mace, tmp_path / "accum", arguments(data, max_atoms="auto")), reference)


@pytest.mark.parametrize(
    ("max_atoms", "message"),
    [
        ("auto", "One frame of 192 atoms does not fit"),
        (999, "4 frames and 217 atoms .* --max_atoms below 217"),
    ],
)
def test_what_cannot_fit_is_named(max_atoms, message, fails, data, tmp_path):
    fails(lambda training, frames, atoms: atoms > 100)
    with pytest.raises(AccumError, match=message):
        run(accum_mace, tmp_path, arguments(data, max_atoms=max_atoms))


def test_other_errors_pass_through(fails, data, tmp_path):
    fails(lambda training, frames, atoms: training, RuntimeError("a bug in the model"))
    with pytest.raises(RuntimeError, match="a bug in the model"):
        run(accum_mace, tmp_path, arguments(data, max_atoms="auto"))
