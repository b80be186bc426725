"""The share of a cut frame that keeps its inner tensors, on a device whose memory the test makes up."""

from contextlib import contextmanager

import numpy as np
import pytest

from accum.passes.executor import Executor
from accum.passes.keeping import Keeping
from accum.plan.limit import Cost
from accum.plan.memory import Room

ROOM, WHOLE = 10**6, 4000  # the limit charges 1,000 bytes for each unit, and a pass truly takes 500


class Card:
    on_host, free, taken = False, ROOM, 0

    def room(self):
        return Room(self.free, "the card", True)

    @contextmanager
    def peak(self):
        yield lambda: self.taken

    def weight_bytes(self):
        return 0

    most_held = release = weight_bytes


class Training:
    def __init__(self):
        self.card = Card()
        self.executor = Executor(self.card, "auto", "max_atoms")
        self.executor.limit.learn(Cost(10, 10**4, 1, 10**6), self.card.room(), 0, False, 1)
        self.keeping = Keeping(self.executor)
        self.first = self.keeping.expected_share(WHOLE)

    def step(self, rows=(100, 3000), trained=True, loss=None, fails_above=1):
        def attempt():
            self.executor.starting(500, whole=False)
            share = self.keeping.measured_share(WHOLE, None, rows, lambda: share)
            if share > fails_above:
                raise MemoryError
            self.card.taken = 500 * WHOLE * share
            if trained:
                self.executor.trained(loss)
            self.executor.finished()
            return share

        return self.executor.run(attempt)


def test_it_rises_to_four_fifths_of_the_room_and_stays_below():
    run = Training()
    shares = [run.step() for _ in range(8)]
    assert shares[0] == run.first and shares == sorted(shares) and shares[-1] == shares[-2]
    assert 0.75 * ROOM < run.card.taken <= 0.8 * ROOM


@pytest.mark.parametrize("other", [{"rows": (100, 3500)}, {"rows": (120, 3000)}])
def test_another_size_of_frame_begins_anew(other):
    run = Training()
    assert run.step() < run.step() and run.step(**other) == run.first


def test_a_pass_without_a_backward_half_teaches_nothing():
    run = Training()
    assert run.step(trained=False) == run.step(loss=np.float64("nan")) == run.step() == run.first


def test_it_begins_anew_when_the_room_shrinks():
    run = Training()
    assert run.step() < run.step()
    run.card.free = 0.9 * ROOM
    assert run.step() == run.first


def test_a_failure_takes_the_share_back_for_good_and_leaves_the_limit():
    run = Training()
    estimate = run.executor.limit.estimate
    assert [run.step(fails_above=run.first) for _ in range(4)] == [run.first] * 4
    assert run.step() == run.first and run.executor.limit.estimate == estimate
