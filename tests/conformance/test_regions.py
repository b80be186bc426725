"""Ranks share one frame of a model that passes messages, each with a region of its atoms."""

import pytest

from . import frames

pytestmark = pytest.mark.slow


def recipes(bench, ranks):
    """One frame that dwarfs any others, for the trainer alone and for so many ranks."""
    some = [
        frames.frame(atoms, 1.7, atoms) for atoms in (40, 3, 4)[: ranks if bench.trainer.mixed_sizes else 1]
    ]
    alone = {
        "data": bench.data(some),
        "frames": len(some),
        "batch": len(some),
        "batches": 1,
        "passes_messages": True,
    }
    return alone, alone | {"ranks": ranks} | (
        {} if bench.trainer.shares_batches else {"batch": 1, "batches": ranks}
    )


def test_a_shared_frame_trains_alike_in_pieces_with_an_empty_region_and_after_a_lack_of_memory(bench):
    ranks = 2 if bench.trainer.framework == "paddle" else 3  # Paddle's fleet often fails to start three
    alone, shared = recipes(bench, ranks)
    ours = bench.run(**shared, max_atoms=25, options={"shares": {"2": "empty", "3": "memory"}})
    assert f"{ranks} ranks share a frame of 40 atoms" in ours.output and "ran out of memory" in ours.output
    ours.assert_matches(bench.run(**alone, alone=True))
    assert ours.journal("frames")[-1] == 4 * alone["frames"]


def test_two_shared_batches_and_a_small_one_in_one_window(bench):
    if not bench.trainer.name.endswith("toy trainer"):
        pytest.skip("no trainer has a part in summing them")
    some = {"data": bench.data([frames.frame(atoms, 1.7, atoms) for atoms in (40, 38, 3)]), "frames": 3}
    ours = bench.run(**some, ranks=3, batch=1, batches=3, options={"shares": {}})
    assert "3 ranks share a frame" in ours.output
    ours.assert_matches(bench.run(**some, batch=3, batches=1, alone=True))


def test_a_shared_frame_mixes_no_devices(bench):
    if not bench.trainer.name.endswith("toy trainer"):
        pytest.skip("on a GPU its ranks would need NCCL")
    alone, shared = recipes(bench, 2)
    through = ("-m", "gpu.pretended_cuda")
    ours = bench.run(**shared, device="cuda", through=through, options={"shares": {"2": "empty"}})
    assert "2 ranks share a frame" in ours.output
    ours.assert_matches(bench.run(**alone, alone=True))


def test_verify_checks_a_shared_frame(bench):
    if bench.trainer.name.endswith(("--pd", "--pt-expt")):
        pytest.skip("DeePMD-kit's backends share their code for this")
    output = bench.run(**recipes(bench, 2)[1], verify=True).output
    assert "with frames shared" in output and ": OK" in output


@pytest.mark.parametrize(
    ("fault", "words"), [("error", "Rank 1 failed in a frame"), ("signals", "was abandoned")]
)
def test_a_rank_that_fails_in_a_shared_frame_hangs_no_other(bench, fault, words):
    """The rank stays alive until rank 0 has ended, so that the launcher cannot be what ends it."""
    if not bench.trainer.name.endswith(("toy trainer", "--pd")):
        pytest.skip("no trainer has a part in this, so one for each framework is enough")
    run = bench.run(**recipes(bench, 2)[1], status=None, options={"shares": {"2": fault}})
    assert run.status and words in run.output and (run.folder / "rank 0 has ended").exists()
