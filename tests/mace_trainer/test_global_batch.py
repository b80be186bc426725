"""`--global_batch_size` on two ranks, against MACE alone on one."""

import json
from types import SimpleNamespace

import ase.io
import h5py
import launch
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mace import data as mace_data
from mace.tools import torch_geometric

from accum import ConfigError
from accum.mace.sampler import WindowSampler

from .global_worker import IN_REGIONS, JOBS, flags_of
from .runs import accum_mace, arguments, assert_same, run, stock

pytestmark = pytest.mark.xdist_group("mace global")


@pytest.fixture(scope="module")
def launched(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("global")
    keys = mace_data.KeySpecification.from_defaults()
    with h5py.File(folder / "train.h5", "w") as file:
        frames = ase.io.read(small / "train.xyz", ":")
        mace_data.save_configurations_as_HDF5([mace_data.config_from_atoms(a, keys) for a in frames], 0, file)
    launch.run([*launch.launcher("torch", 2), "-m", "mace_trainer.global_worker", small], folder)
    return folder, [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in (0, 1)]


@pytest.mark.parametrize("job", JOBS)
def test_two_ranks_through_a_stop_match_mace_on_one(job, launched, small):
    folder, ranks = launched
    reference = run(stock, folder / f"{job}-stock", arguments(small, **flags_of(job, ours=False)))
    for status, ours in (rank[job] for rank in ranks):
        assert status == 143
        assert_same(ours, reference)
        assert job == "idle" or max(frames for learning, frames, _ in ours.passes if learning) < 3
    assert not list((folder / job).rglob("earlier-run-*"))
    last = json.loads((folder / job / "results/accum.jsonl").read_text().splitlines()[-1])
    trained = [(frames, atoms) for learning, frames, atoms in reference.passes if learning]
    assert [last["frames"], last["atoms"]] == np.sum(trained, axis=0).tolist()


def test_ranks_that_share_the_frames_match_mace_on_one(launched, small):
    folder, ranks = launched
    reference = run(stock, folder / "regions-stock", arguments(small, **IN_REGIONS, batch_size=3))
    for rank in ranks:
        assert_same(rank["in regions"], reference)


def test_a_run_goes_on_with_another_number_of_ranks_only_with_the_flag(launched, small):
    folder, ranks = launched
    ours = run(
        accum_mace, folder / "moved", arguments(small, **flags_of("universal", ours=True), resume=True)
    )
    assert_same(ours, ranks[0]["universal"][1])
    with pytest.raises(ConfigError, match="The number of ranks is 1, but"):
        run(accum_mace, folder / "cut", arguments(small, batch_size=2, resume=True))


def test_maces_own_ranks_go_on_exactly_and_verify_passes(launched):
    for rank in launched[1]:
        status, again, whole = rank["by rank"]
        assert_same(again, whole)
        assert status == 143 and rank["verify"] == [0, 0]


@given(st.lists(st.integers(0, 300), min_size=1, max_size=12), st.integers(1, 5))
def test_each_frame_goes_to_one_rank_and_edges_are_balanced(edges, ranks):
    frames = [
        torch_geometric.Data(
            edge_index=torch.zeros(2, count, dtype=torch.long), y=torch.tensor([at]), num_nodes=1
        )
        for at, count in enumerate(edges)
    ]
    by_rank = []
    for rank in range(ranks):
        loader = torch_geometric.dataloader.DataLoader(frames, len(frames))
        order = WindowSampler(loader, 1, SimpleNamespace(rank=rank, size=ranks), is_global=True)
        (batch,) = order.epoch()
        by_rank.append([] if batch.collated is None else batch.collated.y.tolist())
    assert sorted(frame for own in by_rank for frame in own) == list(range(len(edges)))
    assert np.ptp([sum(edges[frame] + 1 for frame in own) for own in by_rank]) <= max(edges) + 1
