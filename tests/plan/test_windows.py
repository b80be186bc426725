"""A rank's micro-steps cover its part of a window, within the limit."""

from hypothesis import given, settings
from hypothesis import strategies as st

from accum.plan import windows
from accum.plan.limit import Limit
from accum.plan.passes import Part
from accum.plan.windows import Load

SIZES = st.lists(st.integers(1, 40), min_size=1, max_size=5)
LOADS = st.tuples(SIZES, st.sampled_from("ab"), st.booleans()).map(lambda fields: Load(*fields))


def passes_of(loads, planned):
    """The units in each pass, as (batch, item, unit)."""
    units = [(b, i, u) for b in planned.batches for i, size in enumerate(loads[b].sizes) for u in range(size)]
    if planned.pieces is None:
        return [units]
    if planned.in_units:
        return [units[piece] for piece in planned.pieces]
    return [[unit for unit in units if piece.start <= unit[1] < piece.stop] for piece in planned.pieces]


def all_units(loads):
    return [
        (b, i, u) for b, load in enumerate(loads) for i, size in enumerate(load.sizes) for u in range(size)
    ]


@settings(max_examples=300)
@given(st.lists(LOADS, max_size=8), st.none() | st.integers(1, 120), st.booleans(), st.booleans())
def test_every_unit_runs_once_and_only_an_item_that_cannot_be_cut_exceeds_the_limit(
    loads, most, packs, alone
):
    plan = windows.of_window(loads, Limit(most), packs, alone)
    passes = [units for planned in plan for units in passes_of(loads, planned)]
    assert sorted(unit for units in passes for unit in units) == all_units(loads)
    for units in passes:
        items = {unit[:2] for unit in units}
        assert len(units) <= (most or len(units)) or (len(items) == 1 and not loads[units[0][0]].divisible)
        assert len({loads[batch].kind for batch, _ in items}) == 1
    assert packs or len(plan) == len(loads)
    assert not (alone and loads) or plan[0].batches == [0]
    for planned in plan:  # only an item that needs it is cut
        assert not planned.in_units or max(loads[planned.batches[0]].sizes) > most


@settings(max_examples=300)
@given(LOADS, st.booleans(), st.lists(st.none() | st.integers(1, 60), min_size=2, max_size=5))
def test_ranks_cover_a_shared_batch_whatever_their_own_limits(load, in_units, limits):
    found = []
    for place, most in enumerate(limits):
        own = load._replace(part=Part(0, place, len(limits)), shared_in_units=in_units)
        other = Load([3])
        first, _ = windows.of_window([other, own], Limit(most), True, False)
        assert first.batches == [1]  # the other ranks wait for it
        found += [(0, *unit[1:]) for units in passes_of([other, own], first) for unit in units]
    assert found == all_units([load])
