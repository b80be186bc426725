"""The planner's rules, on any sizes."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from accum.plan import passes
from accum.plan.passes import Part

SIZES = st.lists(st.sampled_from([3, 7, 8, 10, 64, 192]) | st.integers(1, 300), min_size=1, max_size=9)
WINDOWS = st.lists(SIZES, min_size=1, max_size=14)
LIMITS = st.just(math.inf) | st.integers(1, 2000)


def items_by_rank(batches, hands):
    return [
        [(p.batch, i) for p in hand for i in range(len(batches[p.batch]))[p.items(batches[p.batch])]]
        for hand in hands
    ]


@settings(max_examples=300)
@given(WINDOWS, st.integers(1, 9), st.booleans(), st.booleans())
def test_every_item_is_dealt_once_and_no_rank_idles_while_another_holds_two(batches, ranks, pins, packs):
    hands = passes.assign(batches, ranks, pins=pins, packs=packs)
    held = items_by_rank(batches, hands)
    assert sorted(item for own in held for item in own) == [
        (b, i) for b, sizes in enumerate(batches) for i in range(len(sizes))
    ]
    assert min(map(len, held)) > 0 or max(map(len, held)) == 1
    assert all(sum(part.of > 1 for part in hand) <= 1 for hand in hands)
    if pins and len(batches) >= ranks:
        assert [hand[0] for hand in hands] == [Part(rank) for rank in range(ranks)]


@settings(max_examples=300)
@given(WINDOWS, st.integers(2, 9), st.booleans())
def test_no_rank_is_ahead_of_the_mean_by_more_than_one_batch(batches, ranks, splits):
    hands = passes.assign(batches, ranks, splits, packs=True)
    loads = [sum(batches[batch][i] for batch, i in own) for own in items_by_rank(batches, hands)]
    assert max(loads) <= sum(loads) / ranks + max(map(sum, batches))
    assert splits or all(part.of == 1 for hand in hands for part in hand)


def test_a_large_system_does_not_hold_the_others_up():
    water, molecule = [192], [8]
    hands = passes.assign([water, molecule] * 4, 2)  # in turn, rank 0 would get all the water
    assert [sum(part.batch % 2 == 0 for part in hand) for hand in hands] == [2, 2]
    firsts = [hand[0] for hand in passes.assign([molecule, water * 8, molecule], 2)]
    assert firsts == [Part(1, 1, 2), Part(1, 0, 2)]


def test_ranks_divide_a_batch_by_size_and_not_by_count():
    assert [Part(0, place, 2).items([90, 10, 20, 30, 30]) for place in (0, 1)] == [slice(0, 1), slice(1, 5)]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(1, 500), st.sampled_from("ab")), max_size=20), LIMITS)
def test_a_pack_is_of_one_kind_within_the_limit_and_no_two_could_be_one(batches, limit):
    totals, kinds = [total for total, _ in batches], [kind for _, kind in batches]
    packs = passes.pack(totals, kinds, limit)
    assert sorted(batch for members in packs for batch in members) == list(range(len(batches)))
    sizes = [(sum(totals[b] for b in members), *{kinds[b] for b in members}) for members in packs]
    for at, ((size, kind), members) in enumerate(zip(sizes, packs, strict=True)):
        assert size <= limit or len(members) == 1
        assert all(size + other > limit for other, theirs in sizes[:at] if theirs == kind)


@given(SIZES, LIMITS, st.integers(0, 3))
def test_pieces_lie_end_to_end_and_are_as_large_as_the_limit_allows(sizes, limit, start):
    pieces = passes.cut(sizes, limit, slice(start, None))
    assert [i for piece in pieces for i in range(piece.start, piece.stop)] == list(range(start, len(sizes)))
    for piece in pieces:
        assert sum(sizes[piece]) <= limit or piece.stop - piece.start == 1
        assert piece.stop == len(sizes) or sum(sizes[piece.start : piece.stop + 1]) > limit
