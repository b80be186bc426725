"""The neighbours that the readers find are those of DeePMD-kit's own search, and graphs keep them."""

import numpy as np
import pytest
from deepmd.dpmodel.utils.neighbor_stat import NeighborStatOP
from deepmd.dpmodel.utils.nlist import extend_input_and_build_neighbor_list
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from accum.deepmd.data import neighbours
from accum.deepmd.data.neighbours import Reach, TiedGraph
from accum.deepmd.passes import neighbour_statistics
from accum.plan import graphs

RCUT = 3.0


@st.composite
def frames(draw):
    rng, count = np.random.default_rng(draw(st.integers(0, 10**6))), draw(st.sampled_from([1, 2, 5, 9, 70]))
    sides = draw(st.sampled_from([None, [4, 5, 6], [1.3, 9, 9], [12, 12, 12]]))
    box = sides and np.diag(sides) + np.tril(rng.uniform(-2, 2, (3, 3)), -1) * draw(st.booleans())
    types = rng.integers(-draw(st.booleans()), 2, count)
    assume((types >= 0).any())
    return rng.uniform(-7, 7, (count, 3)) / (1 if sides else 2), types, box


def seen(coord, types, owners, table, atoms):
    """For each of those centres and each place in its row: the neighbour, its type, and the vector to it."""
    found = np.concatenate(
        [owners[table, None], types[table, None], coord[table] - coord[: len(table), None]], 2
    )
    return np.where(table[..., None] >= 0, found, -1)[atoms]


def of_graph(graph):
    return seen(*graph[:2], graph.owners, graph.table, np.argsort(graph.centres))


def in_any_order(rows):
    return [sorted(map(tuple, row.round(8) + 0.0)) for row in rows]


@settings(max_examples=150)
@given(frames(), st.sampled_from([[2, 3], [0, 4], [30, 30]]), st.booleans())
def test_they_are_stocks(frame, sel, mixed):
    coord, types, box = frame
    graph = neighbours.find(coord, types, box, Reach(RCUT, sel, mixed, [(RCUT, sel)]))
    assume(not isinstance(graph, TiedGraph))
    cell = None if box is None else box[None]
    found = extend_input_and_build_neighbor_list(coord[None], types[None], RCUT, sel, mixed, cell)
    nodes, kinds, owners, table = (each[0] for each in found)
    expected = seen(nodes.reshape(-1, 3), kinds, owners, table, types >= 0)
    assert in_any_order(of_graph(graph)) == in_any_order(expected)
    assert mixed or (of_graph(graph)[..., 1] == expected[..., 1]).all()  # each type in its own places


@pytest.mark.parametrize(
    ("side", "caps", "tied"),
    [
        (2.5, [[6]], False),
        (2.5, [[5]], True),
        (2.5, [[9], [4]], True),
        (2.5, [[4, 9]], True),
        (3.0, [[9]], True),
    ],
)
def test_a_choice_that_hangs_on_a_tie_is_marked(side, caps, tied):
    """An atom in a cube has six images at one distance."""
    reach = Reach(RCUT, caps[0], True, [(RCUT, sel) for sel in caps])
    graph = neighbours.find(np.zeros((1, 3)), np.zeros(1, int), side * np.eye(3), reach)
    assert isinstance(graph, TiedGraph) == tied


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("side", "sel"), [(2, 4), (2, 40), (5, 10), (5, 21)])
def test_ties_go_to_the_lower_atom_and_then_the_lower_place(side, sel, dtype):
    """A cubic lattice, with its fourth shell on the cutoff. The reference works in integers."""
    sites = np.random.default_rng(0).permutation(list(np.ndindex(side, side, side)))
    number = {tuple(site): atom for atom, site in enumerate(sites)}
    steps = [step for step in np.array(list(np.ndindex(5, 5, 5))) - 2 if 0 < step @ step < 4]
    coord, box = (1.5 * sites + 0.25).astype(dtype), 1.5 * side * np.eye(3, dtype=dtype)
    graph = neighbours.find(coord, np.zeros(len(sites), int), box, Reach(RCUT, [sel], True, [(RCUT, [sel])]))
    for site, row in zip(sites, of_graph(graph), strict=True):
        expected = sorted((s @ s, number[tuple((site + s) % side)], *(1.5 * s)) for s in steps)[:sel]
        np.testing.assert_allclose(row[row[:, 0] >= 0][:, [0, 2, 3, 4]], np.array(expected)[:, 1:], atol=1e-9)


def test_atoms_in_one_place_are_neighbours():
    graph = neighbours.find(np.ones((2, 3)), np.zeros(2, int), None, Reach(RCUT, [1], True, []))
    assert graph.table.tolist() == [[1], [0]]


@pytest.mark.parametrize("periodic", [True, False])
def test_the_statistics_of_a_frame_without_neighbours_need_no_quadratic_search(periodic):
    counter, rng = NeighborStatOP(2, RCUT, False), np.random.default_rng(0)
    sites = np.stack(np.unravel_index(np.arange(125), [5] * 3), 1)
    coord, types = 3 * RCUT * (sites + rng.uniform(0.4, 0.6, sites.shape))[None], np.arange(125)[None] % 2
    box = 15 * RCUT * np.eye(3)[None] if periodic else None
    (least, most), stock = (
        neighbour_statistics._count(None, counter, coord, types, box),
        counter(coord, types, box),
    )
    assert least.min() == pytest.approx(stock[0].min()) and most.tolist() == stock[1].tolist() == [[0, 0]]


def test_deepmd_kits_own_linear_search_is_still_installed():
    from deepmd.pt_expt.utils.vesin_neighbor_list import is_vesin_torch_available

    assert is_vesin_torch_available()


@given(st.lists(frames(), min_size=1, max_size=4), st.integers(1, 40))
def test_joining_and_cutting_keep_what_each_atom_sees(several, size):
    each = [neighbours.find(*frame, Reach(RCUT, [40], True, [])) for frame in several]
    starts = np.cumsum([0, *(len(types) for _, types, _ in several)])
    joined = graphs.join(each, np.diff(starts))
    pieces = [
        graphs.piece(joined, part) for part in np.array_split(range(len(joined.table)), size) if len(part)
    ]
    rows = np.concatenate([seen(*piece[:2], piece.owners, piece.table, slice(None)) for piece in pieces])
    expected = np.concatenate([of_graph(graph) for graph in each])
    offsets = np.repeat(starts[:-1], [len(graph.table) for graph in each])
    expected[..., 0] += (expected[..., 1] >= 0) * offsets[:, None]
    np.testing.assert_allclose(rows[np.argsort(joined.centres)], expected, atol=1e-12)


def test_a_piece_of_a_large_frame_lies_together():
    coord = np.random.default_rng(0).uniform(0, 40, (6400, 3))
    graph = neighbours.find(coord, np.zeros(6400, int), 40 * np.eye(3), Reach(RCUT, [60], True, []))
    assert len(graphs.piece(graph, np.arange(1000, 1200)).types) < 1000  # scattered, they would see 1,900
