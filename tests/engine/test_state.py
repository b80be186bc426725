"""Saving and resuming."""

import math
from pathlib import Path

import launch
import numpy as np
import pytest
from problems import Line, Run, batches, module

import accum

from .test_scaler import make_scaler

FIXTURES = Path(__file__).parent.parent / "fixtures"


def through_disk(kit, state, folder):
    kit.save(state, folder / "state")
    return kit.load(folder / "state")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_new_process_goes_on_bit_for_bit_from_every_micro_step(kit, ranks, tmp_path):
    for phase in ("save", "resume"):
        launch.run(
            [*launch.launcher(kit.name, ranks), launch.TESTS / "resume.py", kit.name, ranks, phase], tmp_path
        )
    assert [p.read_text() for p in sorted(tmp_path.glob("resumed-*"))] == ["27"] * ranks
    if ranks == 2:
        alone = Run(kit, acc_freq=7)
        with pytest.raises(accum.ConfigError, match="world size 2"):
            alone.acc.load_state_dict(kit.load(tmp_path / "plain-4-0")["acc"])
        alone.acc.load_state_dict(kit.load(tmp_path / "plain-3-1")["acc"])
        assert alone.acc.counters == accum.Counters(1, 0, 6, 22, 0)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("paused", [False, True])
def test_an_open_window_survives(kit, dtype, paused, tmp_path):
    first, second = (Line(kit, dtype=dtype, acc_freq=4) for _ in range(2))
    first.push(1, 3), first.push(5, kit.tensor(1))
    if paused:
        with first.acc.paused():
            first.loss(100).backward()
            state = first.acc.state_dict()
    else:
        state = first.acc.state_dict()
    first.push(100)  # the state is a copy
    second.push(100)  # and replaces what is open
    second.acc.load_state_dict(through_disk(kit, state, tmp_path))
    assert second.push(4, 2) is None
    assert second.push(4, 2).weight == 8
    assert (second.applied, second.acc.counters.local_micro_steps) == ([3], 4)


def test_a_boundary_state_loads_with_another_acc_freq_and_keeps_the_run_of_skips(kit):
    first, second = Line(kit, nonfinite="skip"), Line(kit, acc_freq=3, nonfinite="skip")
    first.push_all([1] + [math.nan] * 99)
    second.acc.load_state_dict(first.acc.state_dict())
    assert second.acc.counters == first.acc.counters
    second.push_all([1, 1])
    with pytest.raises(accum.NonFiniteError, match="in a row"):
        second.push(math.nan)


def test_a_state_that_does_not_fit_changes_nothing(kit):
    source = Line(kit, acc_freq=4)
    source.push(9)
    good = source.acc.state_dict()
    line = Line(kit, acc_freq=2)
    line.push(1)
    wrong_shape = {
        **good["window"],
        "sums": {"": {**good["window"]["sums"][""], "gradients": {"0": kit.tensor([1, 2])}}},
    }
    for state, message in [
        (Line(kit, size=2).acc.state_dict(), r"another model.*\[2\] float64 there"),
        (Run(kit).feed(batches([1])).acc.state_dict(), "another model"),
        ({**good, "format": 3}, "Upgrade accum"),
        ({**good, "world_size": 2}, "world size 2"),
        ({**good, "rank": 1}, "rank 1"),
        ({**good, "counters": {}}, "damaged"),
        ({**good, "window": wrong_shape}, "damaged"),
        ({"model": 1}, "not an Accumulator's state"),
    ]:
        with pytest.raises(accum.ConfigError, match=message):
            line.acc.load_state_dict(state)
    line.push(3)
    assert (line.applied, line.acc.counters) == ([2], accum.Counters(1, 0, 2, 2, 2))


def test_format_1_opens(kit):
    """Written after the gradients 1, 2, 3 and 4 at acc_freq=3, the last with weight 3."""
    line = Line(kit, acc_freq=3)
    line.acc.load_state_dict(kit.load(FIXTURES / f"state-format-1.{kit.name}"))
    assert line.acc.counters == accum.Counters(1, 0, 3, 3, 4)
    line.push_all([9, 9])
    np.testing.assert_allclose(line.applied, [6])


def test_bare_counters_take_over_a_run_that_began_without_accum(kit):
    line = Line(kit, acc_freq=lambda updates: 1 if updates < 7 else 2)
    line.push(100, last=False)
    line.acc.load_state_dict(accum.Counters(updates=7))
    assert line.push_all([1, 3])[-1].index == 7
    assert (line.applied, line.acc.counters) == ([2], accum.Counters(8, 0, 2, 2, 2))


def test_a_window_that_trained_a_half_precision_parameter_needs_it_unfrozen(kit):
    def build(frozen):
        model = module(kit, lambda m: m.p.sum(), {"p": "float32", "q": "bfloat16"}, p=[0], q=[0])
        kit.freeze(model.q, frozen)
        acc = accum.Accumulator(model, kit.sgd(model.parameters())[0], 3, scaler=make_scaler(kit))
        with acc.micro_step() as step:
            step.backward(model(), 1 + frozen)
        return acc

    acc = build(frozen=True)
    with pytest.raises(accum.ConfigError, match=r"bfloat16.*Unfreeze"):
        acc.load_state_dict(build(frozen=False).state_dict())
    assert acc.flush().weight == 2
