"""A denominator for each term."""

import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import Line, Run, chunks, pooled

import accum
from accum import buckets

from .in_memory import World
from .potential import counts, frames, one_batch_each, potential, terms
from .test_scaler import make_scaler, scale_of
from .test_state import FIXTURES, through_disk

SIZES = [2, 9, 4, 1, 7, 30, 3, 3, 5, 1, 8, 2, 6]


def feed(run, data, as_tensor=False, reduction="mean"):
    kit = run.kit
    for batch in data:
        with run.acc.micro_step() as step:
            weight = {name: kit.tensor(n, "int64") if as_tensor else n for name, n in counts(batch).items()}
            step.backward(terms(kit, run.model(batch), batch, reduction), weight, reduction)
    return run


def assert_equals(run, windows, clip=None):
    expected, means = one_batch_each(
        run.kit, [[f for batch in window for f in batch] for window in windows], clip
    )
    np.testing.assert_allclose(run.weights, expected, rtol=0, atol=1e-12)
    assert [u.terms for u in run.updates] == [pytest.approx(mean, rel=1e-11) for mean in means]
    assert [u.loss for u in run.updates] == pytest.approx([sum(mean.values()) for mean in means], rel=1e-11)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_energy_force_and_a_virial_that_one_micro_step_has(kit, as_tensor, reduction, scaled):
    data, scaler = chunks(frames(SIZES, virials=[3]), 2), make_scaler(kit, 1000.0, 1) if scaled else None
    run = feed(
        Run(kit, potential(kit), acc_freq=3, max_grad_norm=0.5, scaler=scaler), data, as_tensor, reduction
    )
    assert_equals(run.finish(), chunks(data, 3), 0.5)
    assert [u.weight for u in run.updates] == [6, 6, 1] and run.acc.counters == accum.Counters(3, 0, 7, 13, 7)


@given(
    ranks=st.lists(
        st.tuples(st.lists(st.integers(1, 9), max_size=8), st.sets(st.integers(0, 7))), min_size=2, max_size=4
    ),
    average=st.booleans(),
    as_tensor=st.booleans(),
    alone=st.sampled_from([8, 1000]),
)
def test_any_ranks(kit, ranks, average, as_tensor, alone):
    data = [chunks(frames(sizes, r, virials), 2) for r, (sizes, virials) in enumerate(ranks)]
    with mock.patch.object(buckets, "ALONE", alone):
        runs = World(kit, len(ranks), average).run(
            lambda r: feed(
                Run(kit, potential(kit), acc_freq=2, max_grad_norm=0.5), data[r], as_tensor
            ).finish()
        )
    assert_equals(runs[0], pooled(data, [2] * len(ranks)), 0.5)
    assert all((run.weights == runs[0].weights).all() and run.updates == runs[0].updates for run in runs)


def push(line, last=None, **pairs):
    with line.acc.micro_step(last) as step:
        step.backward({n: line.loss(g) for n, (g, _) in pairs.items()}, {n: w for n, (_, w) in pairs.items()})
    return step.update


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_term_of_no_weight_adds_nothing_and_only_all_of_them_skip(kit, as_tensor, ranks):
    def work(_):
        line, zero = Line(kit), kit.tensor(0) if as_tensor else 0
        update = push(line, a=(math.nan, zero), b=(3, 2))
        assert (update.applied, update.weight, update.terms, line.applied) == (True, 0, {"b": 0}, [3])
        assert not push(line, a=(1, zero), b=(1, zero)).applied
        assert line.push(5).terms == {} and line.applied == [3, 5]

    work(0) if ranks == 1 else World(kit, 2).run(work)


def test_the_first_weight_fills_a_budget(kit):
    line = Line(kit, budget=4)
    assert push(line, a=(1, 3), b=(2, kit.tensor(100))) is None
    assert push(line, a=(5, 1), b=(6, kit.tensor(300))).weight == 4
    assert line.applied == pytest.approx([2 + 5])


def test_one_weight_serves_every_term(kit):
    line = Line(kit)
    with line.acc.micro_step() as step:
        step.backward({"main": line.loss(1), "second": line.loss(2)}, weight=7)
    assert (line.applied, step.update.weight) == ([3], 7)


def test_drop_loses_the_whole_micro_step_and_an_overflow_the_window(kit):
    line = Line(kit, acc_freq=2, nonfinite="drop")
    push(line, a=(100, 1), b=(math.nan, 1))
    assert push(line, a=(1, 1), b=(2, 5)).weight == 1 and line.applied == [3]
    scaler = make_scaler(kit)
    assert not push(Line(kit, scaler=scaler), a=(1, 0), b=(math.inf, 1)).applied and scale_of(scaler) == 512


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_terms_are_summed_in_float32(kit, dtype):
    line = Line(kit, dtype=dtype, acc_freq=600, scaler=make_scaler(kit))
    for i in range(600):
        push(line, a=(1.25, 3), b=(i % 2, 257 * (1 + 2 * (i % 2))))
    assert line.applied == [1.25 + 0.75]


@pytest.mark.parametrize("as_tensor", [False, True])
def test_pausing_and_resuming_inside_a_window(kit, as_tensor, tmp_path):
    data = chunks(frames(SIZES[:8], virials=[0]), 2)
    first = feed(Run(kit, potential(kit), acc_freq=4), data[:2], as_tensor)
    with first.acc.paused():
        first.model(data[0])["energy"].sum().backward()
        state = through_disk(kit, first.acc.state_dict(), tmp_path)
    second = Run(kit, potential(kit), acc_freq=4)
    second.acc.load_state_dict(state)
    for run in (first, second):
        assert_equals(feed(run, data[2:], as_tensor), [data])
    assert (first.weights == second.weights).all()


def test_format_2_opens(kit):
    """Written after push(a=(1, 1), b=(4, 3)) at acc_freq=2."""
    line = Line(kit, acc_freq=2)
    line.acc.load_state_dict(kit.load(FIXTURES / f"state-format-2.{kit.name}"))
    assert push(line, a=(3, 1), b=(0, 1)).weight == 2 and line.applied == pytest.approx([2 + 3])


def test_the_noise_scale_sees_the_combined_gradient(kit):
    line = Line(kit, acc_freq=2, noise_scale=True)
    push(line, a=(2, 1), b=(3, 10))
    # The first micro-step's gradient is 5 and the window's 4, as in the case by hand without terms.
    assert push(line, a=(2, 1), b=(1, 10)).noise_scale == pytest.approx(18 / 7) and line.applied == [4]


def test_bad_terms_leave_the_window_whole(kit):
    line = Line(kit, acc_freq=2)
    push(line, a=(1, 1))
    for arguments, message in [
        (({"a": line.loss(9)}, {"b": 1}), r"the terms \['a'\], but weight has the terms \['b'\]"),
        ((line.loss(9), {"a": 1}), "loss has no terms"),
        (({"a": line.loss(9), "b": 2.0},), r"loss\['b'\] is a float"),
        (({"a": line.loss(9), "b": line.loss(9).detach()},), r"loss\['b'\] has no gradient"),
        (({"a": line.loss(9), "b": line.loss(9)}, {"a": 1, "b": -1}), r"weight\['b'\] is -1"),
        (({0: line.loss(9)},), "named 0"),
        ((line.loss(9),), "both plain losses and terms"),
    ]:
        with pytest.raises(accum.UsageError, match=message), line.acc.micro_step() as step:
            step.backward(*arguments)
    push(line, a=(3, 1))
    assert line.applied == [2]


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf])
def test_a_bad_tensor_weight_of_a_later_term(kit, bad):
    with pytest.raises(accum.UsageError, match="tensor weight"):
        push(Line(kit), a=(1, 1), b=(1, kit.tensor(bad)))


def test_terms_on_one_rank_and_a_plain_loss_on_another_fail_together(kit):
    def work(rank):
        line = Line(kit)
        with pytest.raises(accum.UsageError, match="both plain losses and terms"):
            push(line, a=(1, 1)) if rank else line.push(1)
        push(line, a=(1 + 2 * rank, 1))
        return line.applied

    assert World(kit, 2).run(work) == [[2], [2]]


def test_one_gradient_is_reduced_however_many_terms(kit):
    def work(_):
        line = Line(kit)
        push(line, a=(1, 1), b=(1, 1), c=(1, 1))  # in which the ranks learn the names
        before = world.calls
        push(line, a=(1, 1), b=(1, 1), c=(1, 1))
        return world.calls - before

    world = World(kit, 2)
    assert world.run(work)[0] == 2  # the weights, and the gradient
