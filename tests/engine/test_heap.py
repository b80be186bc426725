"""Memory that has been freed, and that glibc still holds, does not take a process over its budget."""

import ctypes
import json
import sys
from pathlib import Path

import launch
import pytest

ROOM = 400  # megabytes, as in the script

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33 or later"),
]


def found_in(case, folder):
    return json.loads(
        launch.run([sys.executable, Path(__file__).with_name("heap_passes.py"), case], folder)[1]
    )


@pytest.mark.parametrize("case", ["whole_pass", "cut_pass"])
def test_the_gaps_that_a_pass_leaves_are_handed_back_before_the_budget_ends(case, tmp_path):
    found = found_in(case, tmp_path)
    assert 0.8 * ROOM < found["peak"] < ROOM and found["threads"] == 1


def test_gaps_stay_between_passes_and_count_as_room_until_the_process_grows(tmp_path):
    (first, _), (same, held), (in_the_gaps, _), (beside, _) = found_in("rooms", tmp_path).values()
    assert held > 90 and same == pytest.approx(first, abs=8)
    assert 60 <= first - in_the_gaps < 90 and 60 <= in_the_gaps - beside < 90
