"""An accumulated update is the large batch's update."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import Line, Run, batches, chunks, large_batch, mean_loss, module, net, weights

import accum

RAGGED = [3, 1, 7, 2, 5, 1, 1, 4, 6, 2, 3]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_ragged_batches_with_remainder_clip_and_schedule(kit, as_tensor, reduction):
    data = batches(RAGGED, heads=("a", "c", "tied", "a", "b"))
    expected = large_batch(kit, chunks(data, 4), clip=0.5)
    assert min(expected.norms) > 0.5
    run = Run(kit, acc_freq=4, max_grad_norm=0.5).finish(data, as_tensor=as_tensor, reduction=reduction)
    run.assert_equals(expected)
    assert [u.lrs for u in run.updates] == [(rate,) for rate in expected.rates]
    assert [(u.index, u.micro_steps, u.weight) for u in run.updates] == [(0, 4, 13), (1, 4, 11), (2, 3, 11)]
    assert run.acc.counters == accum.Counters(3, 0, 11, 35, 11)


def test_the_backends_agree(torch_kit, paddle_kit):
    data = batches(RAGGED * 3, heads=("a", "c"))
    a, b = (Run(k, acc_freq=4, max_grad_norm=0.5).finish(data).weights for k in (torch_kit, paddle_kit))
    np.testing.assert_allclose(a, b, rtol=0, atol=1e-9)


@given(
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=12),
    acc_freq=st.integers(1, 6),
    clip=st.sampled_from([None, 0.3, 1e3]),
    as_tensor=st.booleans(),
)
def test_any_lengths_match_the_large_batch(kit, sizes, acc_freq, clip, as_tensor):
    data = batches(sizes, heads=("a", "b", "c"))
    run = Run(kit, acc_freq=acc_freq, max_grad_norm=clip).finish(data, as_tensor=as_tensor)
    run.assert_equals(large_batch(kit, chunks(data, acc_freq), clip))


@given(
    pairs=st.lists(
        st.tuples(st.floats(-9, 9), st.just(0.0) | st.floats(1e-12, 1e12)), min_size=1, max_size=14
    ),
    acc_freq=st.integers(1, 5),
)
def test_any_weights_give_the_weighted_mean(kit, pairs, acc_freq):
    line = Line(kit, acc_freq=acc_freq)
    for g, weight in pairs:
        line.push(g, weight)
    line.acc.flush()
    windows = [np.array(w) for w in chunks(pairs, acc_freq) if any(weight for _, weight in w)]
    assert line.applied == pytest.approx([np.average(w[:, 0], weights=w[:, 1]) for w in windows], abs=1e-13)
    assert line.acc.counters.skipped == len(chunks(pairs, acc_freq)) - len(windows)


def test_the_loss_is_scaled(kit):
    line = Line(kit, acc_freq=4)
    assert [update is not None for update in line.push_all([1] * 4)] == [False, False, False, True]
    assert line.position == 1


def test_a_remainder_is_divided_by_its_own_size(kit):
    line = Line(kit, acc_freq=4)
    line.push_all([1] * 5)
    assert line.acc.flush().micro_steps == 1
    assert line.acc.flush() is None
    assert line.applied == [1, 1]


def test_no_mean_of_means(kit):
    line = Line(kit, acc_freq=2)
    line.push(4, weight=1), line.push(0, weight=3)
    assert line.position == 1


def test_the_loss_may_be_overwritten_after_its_backward(kit):
    line = Line(kit, acc_freq=2)
    with line.acc.micro_step() as step:
        loss = line.loss(1) + kit.tensor(6)
        step.backward(loss)
        loss.detach().zero_()
    assert line.push(1).loss == 3


@pytest.mark.parametrize("as_tensor", [False, True])
def test_the_loss_of_a_long_window(kit, as_tensor):
    data = batches([1, 3, 2] * 17)
    run = Run(kit, acc_freq=50).finish(data, as_tensor=as_tensor)
    run.assert_equals(large_batch(kit, chunks(data, 50)))


def test_force_only_loss_through_double_backward(kit):
    data = batches(RAGGED, heads=("force",))
    Run(kit, acc_freq=4).finish(data).assert_equals(large_batch(kit, chunks(data, 4)))


def test_an_unused_parameter_is_left_alone(kit):
    run = Run(kit, acc_freq=2).finish(batches([2, 2], heads=("b",)))
    before = kit.numpy(run.bare.b), kit.numpy(run.bare.a)
    run.finish(batches([2, 2], heads=("a",)))
    assert (kit.numpy(run.bare.b) == before[0]).all()
    assert (kit.numpy(run.bare.a) != before[1]).all()


def test_last_overrides_acc_freq(kit):
    line = Line(kit, acc_freq=2)
    line.push(5, last=True)
    for g in (1, 2, 3):
        assert line.push(g, last=False) is None
    line.push(6)
    assert line.applied == [5, 3]


def test_weight_zero_and_a_block_without_backward_add_only_length(kit):
    line = Line(kit, acc_freq=3)
    line.push(2), line.push(math.nan, weight=0)
    with line.acc.micro_step() as step:
        pass
    assert (step.update.micro_steps, step.update.weight, line.position) == (3, 1, 2)


def test_a_window_of_no_weight_is_skipped(kit, caplog):
    line = Line(kit)
    assert not line.push(3, weight=0).applied
    assert not line.push(3, weight=kit.tensor(0)).applied
    assert line.acc.counters == accum.Counters(0, 2, 2, 0, 2)
    assert line.position == 0
    assert "weight is 0" in caplog.text


def test_the_clip_covers_all_groups_and_optimizers_together(kit):
    model = module(
        kit, lambda m: (m.p * 3.0).sum() + (m.q * 4.0).sum() + (m.r * 12.0).sum(), p=[0], q=[0], r=[0]
    )
    optimizers = [kit.sgd([{"params": [model.p]}, {"params": [model.q]}])[0], kit.sgd([model.r])[0]]
    acc = accum.Accumulator(model, optimizers, max_grad_norm=6.5)
    with acc.micro_step() as step:
        step.backward(model())
    assert (step.update.grad_norm, step.update.lrs) == (13, (1, 1, 1))
    assert weights(kit, model).tolist() == [-1.5, -2, -6]


def test_paddles_own_clip_sees_the_whole_gradient_once(paddle_kit):
    kit, seen = paddle_kit, []

    class Clip(kit.nn.ClipGradByGlobalNorm):
        def _dygraph_clip(self, pairs):
            seen.append(kit.numpy(pairs[0][1]).item())
            return super()._dygraph_clip(pairs)

    model = module(kit, lambda m, g: (m.p * g).sum(), p=[0])
    optimizer = kit.lib.optimizer.SGD(1.0, parameters=model.parameters(), grad_clip=Clip(2.0))
    with pytest.raises(accum.ConfigError, match=r"max_grad_norm.*grad_clip"):
        accum.Accumulator(model, optimizer, max_grad_norm=1)
    acc = accum.Accumulator(model, optimizer, acc_freq=2)
    for g in (7.0, 1.0):
        with acc.micro_step() as step:
            step.backward(model(g))
    assert seen == [4]
    assert weights(kit, model) == pytest.approx([-2])


def test_on_update_runs_after_the_scheduler_and_before_the_clear(kit):
    seen = []

    def note(update):
        seen.append((run.acc.counters.updates, kit.rate(run.optimizer), run.bare.w.grad is not None))
        assert "window" not in run.acc.state_dict()
        with pytest.raises(dataclasses.FrozenInstanceError):
            update.loss = 0

    run = Run(kit, acc_freq=2, on_update=note)
    run.feed(batches([1, 1]))
    assert seen == [(1, 0.05 * 0.75, True)]
    assert run.bare.w.grad is None


def test_layers_may_be_unfrozen_later(kit):
    data = batches(RAGGED)
    run = Run(kit, schedule=None, acc_freq=3, max_grad_norm=0.5).feed(data[:1])
    run.acc.discard()
    kit.freeze(run.bare.frozen, False)
    thawed = net(kit)
    kit.freeze(thawed.frozen, False)
    run.finish(data).assert_equals(large_batch(kit, chunks(data, 3), 0.5, thawed, schedule=None))


def test_a_transposed_gradient(kit):
    model = module(kit, lambda m, g: (m.p.T * g).sum(), p=np.zeros((2, 3)))
    acc = accum.Accumulator(model, kit.sgd(model.parameters())[0], acc_freq=3)
    g = np.arange(6.0).reshape(3, 2)
    for factor in (1, 2, 6):
        with acc.micro_step() as step:
            step.backward(model(kit.tensor(g * factor)))
    assert kit.numpy(model.p) == pytest.approx(-3 * g.T)


def test_batch_norm_warns_once(kit):
    model = net(kit)
    model.norm = kit.batch_norm(2)
    with pytest.warns(UserWarning, match="BatchNorm") as caught:
        Run(kit, model, acc_freq=2).finish(batches([2] * 5))
    assert len([w for w in caught if "BatchNorm" in str(w.message)]) == 1


@pytest.mark.parametrize("to_zero", [False, True])
def test_evaluation_does_not_disturb_the_window(kit, to_zero):
    data = batches(RAGGED, heads=("a", "b"))
    run = Run(kit, acc_freq=4)
    for batch in data:
        run.feed([batch])
        with run.acc.paused():
            mean_loss(kit, run.model, batches([2], 9, ("c",))[0]).backward()
            kit.clear(run.optimizer, to_zero)
            with run.acc.paused():
                mean_loss(kit, run.model, batch).backward()
            kit.clear(run.optimizer, to_zero)
    run.finish().assert_equals(large_batch(kit, chunks(data, 4)))


def test_discard_drops_the_window_and_its_count(kit):
    line = Line(kit, acc_freq=3)
    line.push_all([1, 1, 1, 50, 50])
    line.acc.discard()
    assert line.acc.counters.local_micro_steps == 3
    line.push_all([2, 2, 2])
    assert line.applied == [1, 2]


def test_recovering_from_out_of_memory_keeps_the_whole_batch(kit):
    (batch,) = batches([8])
    run, size = Run(kit), 8
    while not run.updates:
        try:
            for start in range(0, 8, size):
                piece = batch._replace(x=batch.x[start : start + size], y=batch.y[start : start + size])
                with run.acc.micro_step(last=start + size >= 8) as step:
                    loss = mean_loss(kit, run.model, piece)
                    step.backward(kit.failing(loss) if size > 2 and start + size >= 8 else loss, size)
        except Exception as error:
            assert "division by zero" in str(error)
            run.acc.discard()
            size //= 2
    assert size == 2
    run.assert_equals(large_batch(kit, [[batch]]))


def test_a_frozen_parameters_stale_gradient_is_not_applied(kit):
    model = net(kit)
    mean_loss(kit, model, batches([2])[0]).backward()
    kit.freeze(model.w)
    Run(kit, model).finish(batches([2]))
    assert (kit.numpy(model.w) == kit.numpy(net(kit).w)).all()
