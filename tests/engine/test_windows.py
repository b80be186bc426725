"""Ramps, budgets and the noise scale."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import Line, Run, batches, large_batch, module

import accum


def test_a_ramp_is_asked_once_a_window_with_the_update_count(kit):
    data, asked = batches([2, 3, 1, 4, 2, 2, 5, 1]), []
    run = Run(kit, acc_freq=lambda updates: asked.append(updates) or updates + 1).finish(data)
    run.assert_equals(large_batch(kit, [data[:1], data[1:3], data[3:6], data[6:]]))
    assert asked == [0, 1, 2, 3]


@pytest.mark.parametrize("length", [0, 2.5, True, None])
def test_a_ramp_must_return_a_count(kit, length):
    line = Line(kit, acc_freq=lambda _: length)
    with pytest.raises(accum.ConfigError, match=rf"acc_freq\(0\) returned {length}"):
        line.push(1)


@given(sizes=st.lists(st.integers(1, 9), min_size=1, max_size=12), acc_freq=st.none() | st.integers(1, 4))
def test_a_budget_closes_on_weight_or_on_length_whichever_is_first(kit, sizes, acc_freq):
    data, windows = batches(sizes), [[]]
    for batch in data:
        if sum(len(b.x) for b in windows[-1]) >= 10 or len(windows[-1]) == acc_freq:
            windows.append([])
        windows[-1].append(batch)
    Run(kit, budget=10, acc_freq=acc_freq).finish(data).assert_equals(large_batch(kit, windows))


def test_rounding_does_not_hold_a_budget_open(kit):
    line = Line(kit, budget=1)
    assert [line.push(1, 0.1) for _ in range(10)][-1].micro_steps == 10


def test_a_budget_needs_plain_weights(kit):
    with pytest.raises(accum.UsageError, match="plain number"):
        Line(kit, budget=4).push(1, kit.tensor(1))


def regression(kit, sizes, seed=0, windows=2000, wrap=None, dimensions=20):
    """Least squares at a fixed point, with x ~ N(0, I), an error of norm 1 and label noise of variance 1.

    One sample's gradient has a mean of norm 1 and a total variance of (d + 1) + d.
    """
    rng = np.random.default_rng(seed)
    start = np.full((dimensions, 1), dimensions**-0.5)
    model = module(kit, lambda m, x: x @ m.p, p=start)
    model = wrap(model) if wrap else model
    acc = accum.Accumulator(model, kit.sgd(model.parameters(), 0.0)[0], acc_freq=4, noise_scale=True)
    for _ in range(4 * windows):
        n = int(rng.choice(sizes))
        with acc.micro_step() as step:
            error = model(kit.tensor(rng.normal(size=(n, dimensions)))) - kit.tensor(rng.normal(size=(n, 1)))
            step.backward((error * error).mean() / 2.0, weight=n)
    return step.update.noise_scale / (2 * dimensions + 1)


@pytest.mark.parametrize("sizes", [[16], [4, 16, 64]])
def test_the_noise_scale_of_a_linear_regression(kit, sizes):
    assert regression(kit, sizes) == pytest.approx(1, abs=0.1)


def test_the_noise_scale_never_changes_the_update(kit):
    data = batches([3, 1, 7, 2, 5, 1, 1])
    on, off = (Run(kit, acc_freq=3, noise_scale=flag).finish(data) for flag in (True, False))
    assert (on.weights == off.weights).all()
    assert off.updates[-1].noise_scale is None


def test_the_noise_scale_by_hand_and_past_a_skipped_window(kit):
    line = Line(kit, acc_freq=2, noise_scale=True, nonfinite="skip")
    line.push_all([math.nan, 1])
    # |g_1|^2 = 25 and |g_2|^2 = 16, so S = (25 - 16) / (1 - 1/2) = 18 and |G|^2 = 16 - 18 / 2 = 7.
    assert line.push_all([5, 3])[-1].noise_scale == pytest.approx(18 / 7)
    assert Line(kit, noise_scale=True).push(1).noise_scale is None


def test_the_noise_scale_follows_a_gradient_that_shrinks(kit):
    line = Line(kit, acc_freq=2, noise_scale=True)
    line.push_all([1e3, 1e3])  # huge, and free of noise
    for _ in range(400):
        update = line.push_all([5, 3])[-1]
    assert update.noise_scale == pytest.approx(18 / 7, rel=0.1)
