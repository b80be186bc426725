"""Regions divide a graph, and agree on what they send each other."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accum.plan.regions import is_worth_sharing, region_of


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=3),
    st.integers(1, 40),
    st.integers(1, 7),
    st.integers(0),
)
def test_each_atom_and_edge_has_one_region_which_is_sent_all_its_senders(atoms, edges, ranks, seed):
    rng, count = np.random.default_rng(seed), sum(atoms)
    positions, edge_index = rng.normal(size=(count, 3)), rng.integers(count, size=(2, edges))
    regions = [region_of(positions, np.array(atoms), edge_index, rank, ranks) for rank in range(ranks)]
    assert sorted(atom for each in regions for atom in each.nodes[: each.own]) == list(range(count))
    assert sorted(edge for each in regions if not each.borrows for edge in each.edges) == list(range(edges))
    for rank, region in enumerate(regions):
        assert len(region.edges) and len(set(region.nodes)) == len(region.nodes)
        assert (region.nodes[region.edge_index] == edge_index[:, region.edges]).all()
        assert (region.edge_index[1] < region.centres).all()
        filled = sorted(place for places in region.receives.values() for place in places)
        assert filled == ([] if region.borrows else list(range(region.own, len(region.nodes))))
        assert {peer for peer, other in enumerate(regions) if rank in other.sends} == set(region.receives)
        for peer, places in region.receives.items():
            assert (regions[peer].nodes[regions[peer].sends[rank]] == region.nodes[places]).all()


def test_regions_of_a_lattice_are_even_and_exchange_only_their_faces():
    sites = np.indices((12, 12, 12)).reshape(3, -1).T
    edge_index = np.array(np.nonzero(abs(sites - sites[:, None]).sum(-1) == 1))
    for rank in range(8):
        region = region_of(sites, np.array([len(sites)]), edge_index, rank, 8)
        assert region.own == 6**3 and len(region.nodes) == 6**3 + 3 * 6**2


@pytest.mark.parametrize(
    ("frames", "ranks", "shared"),
    [
        ([768], 2, True),
        ([768], 1, False),
        ([768] * 2, 2, False),
        ([768, 20, 20], 2, True),
        ([30, 5], 2, False),
    ],
)
def test_a_frame_is_shared_if_it_would_keep_the_others_waiting(frames, ranks, shared):
    assert is_worth_sharing(max(frames), sum(frames), ranks) == shared
