"""Two ranks on gloo, against stock on two ranks."""

import itertools

import launch
import pytest
import torch

from .ranks_worker import JOBS
from .runs import assert_same

pytestmark = pytest.mark.xdist_group("mace ranks")


@pytest.fixture(scope="module")
def ranks(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch.run([*launch.launcher("torch", 2), "-m", "mace_trainer.ranks_worker", data], folder)
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in (0, 1)]


@pytest.mark.parametrize("job", JOBS)
def test_two_ranks_match_stock(job, ranks):
    for rank in ranks:
        assert_same(*rank[job])
    assert torch.equal(ranks[0][job][0].weights, ranks[1][job][0].weights)


@pytest.mark.parametrize("learning", [True, False], ids=["training", "evaluation"])
def test_the_ranks_had_different_numbers_of_pieces(learning, ranks):
    def between_changes_of_mode(run):
        stretches = itertools.groupby(mode for mode, _, _ in run.passes)
        return [len(list(passes)) for mode, passes in stretches if mode == learning]

    first, second = (between_changes_of_mode(rank["stress"][0]) for rank in ranks)
    assert first != second
