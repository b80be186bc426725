"""The planner's rules, on any sizes."""

import collections

from hypothesis import given, settings
from hypothesis import strategies as st

from accum.deepmd.run import planner
from accum.deepmd.run.planner import Part, Size

WIDTHS = st.sampled_from([3, 7, 8, 10, 64, 192]) | st.integers(1, 300)
WINDOWS = st.lists(st.builds(Size, st.integers(1, 9), WIDTHS, st.sampled_from("ab")), min_size=1, max_size=14)


def frames_by_rank(sizes, hands):
    return [
        [(p.batch, f) for p in hand for f in planner.frames_of(p.place, p.of, sizes[p.batch].frames)]
        for hand in hands
    ]


@settings(max_examples=300)
@given(WINDOWS, st.integers(1, 9), st.booleans(), st.booleans())
def test_every_frame_is_dealt_once_and_no_rank_idles_while_another_holds_two(sizes, ranks, pins, packs):
    hands = planner.deal(sizes, ranks, pins=pins, packs=packs)
    held = frames_by_rank(sizes, hands)
    assert sorted(f for own in held for f in own) == [
        (b, f) for b, s in enumerate(sizes) for f in range(s.frames)
    ]
    assert min(map(len, held)) > 0 or max(map(len, held)) == 1
    assert all(sum(part.of > 1 for part in hand) <= 1 for hand in hands)
    if pins and len(sizes) >= ranks:
        assert [hand[0] for hand in hands] == [Part(rank) for rank in range(ranks)]


@settings(max_examples=300)
@given(WINDOWS, st.integers(2, 9), st.booleans())
def test_no_rank_is_ahead_of_the_mean_by_more_than_one_batch(sizes, ranks, splits):
    hands = planner.deal(sizes, ranks, splits, packs=True)
    loads = [sum(sizes[batch].width for batch, _ in own) for own in frames_by_rank(sizes, hands)]
    assert max(loads) <= sum(loads) / ranks + max(size.frames * size.width for size in sizes)
    assert splits or all(part.of == 1 for hand in hands for part in hand)


def test_a_large_system_does_not_hold_the_others_up():
    water, molecule = Size(1, 192), Size(1, 8)
    hands = planner.deal([water, molecule] * 4, 2)  # in turn, rank 0 would get all the water
    assert [sum(part.batch % 2 == 0 for part in hand) for hand in hands] == [2, 2]
    assert [hand[0] for hand in planner.deal([molecule, Size(8, 192), molecule], 2)] == [
        Part(1, 1, 2),
        Part(1, 0, 2),
    ]


@settings(max_examples=300)
@given(WINDOWS, st.none() | st.integers(1, 2000), st.integers(1, 300))
def test_a_pass_is_of_one_kind_within_the_limit_and_little_padded(sizes, limit, overhead):
    sizes = [size._replace(overhead=overhead) for size in sizes]
    passes = planner.pack(sizes, limit)
    assert collections.Counter(b for members in passes for b in members) == dict.fromkeys(
        range(len(sizes)), 1
    )
    for members in passes:
        own = [sizes[batch] for batch in members]
        padded = sum(size.frames for size in own) * own[0].width
        assert len({size.kind for size in own}) == 1 and own[0].width == max(size.width for size in own)
        assert len(own) == 1 or padded <= (limit or padded)
        # Padding is there only where it costs less than the passes that it saves.
        assert limit or padded - sum(size.frames * size.width for size in own) <= overhead * (len(own) - 1)


def test_molecules_share_a_pass_and_water_has_its_own():
    sizes = [Size(1, width) for width in (7, 192, 10, 8, 192, 7)]
    assert sorted(planner.pack(sizes, 4096)) == [[1, 4], [2, 3, 0, 5]]
    assert sorted(planner.pack(sizes, 30)) == [[1], [2], [3, 0, 5], [4]]  # 10 + 3 x 8 beats 3 x 10 + 7


@given(st.integers(0, 5), st.integers(1, 20), st.integers(1, 9), st.none() | st.integers(1, 50))
def test_pieces_lie_end_to_end_within_the_limit(start, count, width, limit):
    pieces = planner.cut(range(start, start + count), width, limit)
    assert [f for piece in pieces for f in range(piece.start, piece.stop)] == list(
        range(start, start + count)
    )
    assert all((p.stop - p.start) * width <= max(limit or count * width, width) for p in pieces)
