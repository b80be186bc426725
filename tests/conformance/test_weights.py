"""An update is the large batch's, however it is run. The reference is the trainer alone."""

import pytest

from . import frames
from .bench import contents


def test_small_batches_are_joined_into_the_large_one(bench):
    stock, ours = bench.large_batch(), bench.once()
    ours.assert_matches(stock)
    assert abs(stock.weights - bench.once(batches=2, updates=4).weights).max() > 1e-4, "any recipe would pass"


def test_a_batch_is_cut_into_frames(bench):
    ours = bench.run(batch=4, batches=1, max_atoms=24)
    ours.assert_matches(bench.large_batch())
    assert ours.journal("micro_steps")[-1] >= 2 * 4


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_frame_is_cut(bench, dtype):
    ours = bench.run(batch=2, batches=2, max_atoms=5, dtype=dtype)
    ours.assert_matches(bench.large_batch(**{"dtype": dtype} if dtype == "float32" else {}), dtype)
    assert "runs its layers on 5 at a time" in ours.output or ours.journal("micro_steps")[-1] >= 48 / 5 * 4


@pytest.mark.slow
def test_two_ranks_share_the_work(bench):
    """A trainer that can gives both ranks a part of one batch. Each cuts its part further."""
    batch = 4 if bench.trainer.shares_batches else 2
    ours = bench.run(ranks=2, batch=batch, batches=4 // batch, max_atoms=10)
    ours.assert_matches(bench.large_batch())
    assert ours.journal("frames")[-1] == 4 * 4


@pytest.mark.slow
def test_a_dense_frame_after_a_sparse_one_stays_within_the_budget(bench):
    """The trainer shuffles, so the sparse frame comes first from one of the two files."""
    recipe, free, added = bench.dense
    budget = free.peak - added // 2 + (100 << 20)  # with room for two processes that read
    environment = {"ACCUM_MAX_MEMORY": f"{budget >> 20}M", "NUM_WORKERS": "2"}
    for data in (bench.data(frames.sparse_then_dense()[::-1]), recipe["data"]):
        ours = bench.run(**recipe | {"data": data}, environment=environment)
        assert ours.peak < budget < free.peak and "left of ACCUM_MAX_MEMORY" in ours.output
    ours.assert_matches(free)


@pytest.mark.slow
def test_a_frame_that_is_cut_comes_to_use_its_budget(bench):
    if not bench.trainer.name.endswith("toy trainer"):
        pytest.skip("no trainer has a part in this")
    recipe, free, added = bench.dense
    recipe = recipe | {"data": bench.data(frames.sparse_then_dense()[1:]), "frames": 1, "updates": 12}
    room = int(0.7 * added)
    budget = free.peak - added + room
    ours = bench.run(**recipe, environment={"ACCUM_MAX_MEMORY": f"{budget >> 20}M"})
    peaks = ours.journal("peak_memory")
    assert peaks[0] + 0.1 * room < peaks[-1] and budget - 0.4 * room < ours.peak < budget, peaks
    ours.assert_matches(bench.run(**recipe, alone=True))


def test_a_budget_that_cannot_be_read_or_kept_is_an_error(bench):
    for budget, words in (("20 gigs", "must be a size such as 1300M"), ("10M", "already holds")):
        run = bench.run(status=None, environment={"ACCUM_MAX_MEMORY": budget})
        assert run.status and words in run.output


def test_verify_passes_writes_nothing_and_catches_a_fault_in_cut_frames(bench):
    """Its batches have several frames, which fit."""
    passed = bench.run(verify=True, batch=2, batches=2)
    assert "4 frames of" in passed.output and "with frames cut" in passed.output and ": OK" in passed.output
    assert not contents(passed.folder)
    assert "MISMATCH" in bench.run(verify=True, batch=2, batches=2, status=1, options={"spoils": True}).output


def test_a_trainer_that_has_changed_is_an_error_at_the_start(bench):
    run = bench.run(status=None, options={"changes": bench.trainer.relies_on})
    assert run.status and f"has moved or changed `{bench.trainer.relies_on.replace(':', '.')}`" in run.output
    assert not contents(run.folder)
