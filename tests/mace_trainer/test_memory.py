"""Running out of memory, by an error that is planted where a real limit cannot aim."""

import sys

import launch
import pytest
import torch
from mace import modules
from mace.modules.symmetric_contraction import SymmetricContraction

from accum import AccumError

from .runs import accum_mace, arguments, assert_same, run, stock


def test_the_benchmark_runs_and_memory_is_bounded(generated, tmp_path):
    script = launch.ROOT / "benchmarks" / "mace_memory.py"
    small = ["--hidden_irreps=4x0e", "--r_max=3", "--epochs=2"]
    _, table = launch.run([sys.executable, script, generated / "water", *small], tmp_path)
    one, whole, ours, _ = (int(row.split("|")[2]) for row in table.splitlines()[2:])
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

    def on_the_second_piece(training, frames, atoms):
        seen.extend([atoms] * training)
        return training and len(seen) == 2

    fails(on_the_second_piece)
    ours = run(accum_mace, tmp_path / "accum", arguments(data, max_atoms=30))
    assert seen[2] <= seen[1] / 2
    assert_same(ours, reference)


def test_validation_is_retried_too(fails, data, tmp_path):
    reference = run(stock, tmp_path / "stock", arguments(data))
    fails(lambda training, frames, atoms: not training and frames > 1 and atoms > 192)
    assert_same(run(accum_mace, tmp_path / "accum", arguments(data)), reference)


def test_a_frame_that_runs_out_of_memory_is_cut(data, tmp_path, monkeypatch):
    reference, forward = run(stock, tmp_path / "stock", arguments(data)), SymmetricContraction.forward

    def limited(self, features, kinds):
        if len(features) > 60:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, features, kinds)

    monkeypatch.setattr(SymmetricContraction, "forward", limited)
    assert_same(run(accum_mace, tmp_path / "accum", arguments(data)), reference)


def test_what_cannot_fit_is_named(fails, data, tmp_path):
    fails(lambda training, frames, atoms: atoms > 100)
    with pytest.raises(AccumError, match="One frame of 192 atoms does not fit in memory, even in pieces"):
        run(accum_mace, tmp_path, arguments(data))


def test_blocks_of_a_users_own_are_not_cut(data, tmp_path, monkeypatch):
    monkeypatch.setattr(modules.EquivariantProductBasisBlock, "__module__", __name__)
    monkeypatch.setattr(
        sys.modules[__name__],
        "EquivariantProductBasisBlock",
        modules.EquivariantProductBasisBlock,
        raising=False,
    )
    assert run(accum_mace, tmp_path, arguments(data, max_atoms=20, max_num_epochs=1)).widest == 192


def test_other_errors_pass_through(fails, data, tmp_path):
    fails(lambda training, frames, atoms: training, RuntimeError("a bug in the model"))
    with pytest.raises(RuntimeError, match="a bug in the model"):
        run(accum_mace, tmp_path, arguments(data))
