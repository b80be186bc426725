"""One owner of the update, and one clock."""

import copy
import functools
import math

import numpy as np
import pytest
from problems import Line, Run, batches, chunks, large_batch, mean_loss, module, net, weights

import accum


def test_a_second_step_raises_before_weights_change(kit):
    line = Line(kit, acc_freq=2)
    line.push(1)
    with pytest.raises(accum.UsageError, match="owns the update"):
        line.optimizer.step()
    assert line.position == 0
    line.push(1)
    with pytest.raises(accum.UsageError, match="owns the update"):
        line.optimizer.step()
    assert line.position == 1


@pytest.mark.parametrize("to_zero", [False, True])
def test_clearing_is_refused_in_a_window_and_harmless_between(kit, to_zero):
    line = Line(kit, acc_freq=2)
    for g in (1, 3):
        kit.clear(line.optimizer, to_zero)
        line.push(g)
        with pytest.raises(accum.UsageError, match="wipe the open window"):
            kit.clear(line.optimizer, to_zero)
        line.push(g)
    assert line.applied == [1, 3]


@pytest.mark.parametrize("to_zero", [False, True])
@pytest.mark.parametrize("rest", [[], [1], [1, 1]])
def test_a_wipe_by_another_route_is_detected(kit, to_zero, rest):
    line = Line(kit, acc_freq=3)
    line.push(1)
    kit.clear(line.model, to_zero)
    with pytest.raises(accum.UsageError, match="cleared or changed"):
        line.push_all(rest)
        line.acc.flush()
    assert line.position == 0
    line.acc.discard()
    line.push_all([2, 2, 2])
    assert line.applied == [2]


def test_a_wipe_of_one_layer_is_detected(kit):
    run = Run(kit, acc_freq=3).feed(batches([2]))
    kit.clear(kit.sgd([run.bare.a])[0])
    with pytest.raises(accum.UsageError, match="cleared or changed"):
        run.finish()


@pytest.mark.parametrize("before", [[], [1]])
def test_a_plain_backward_in_the_block_is_detected(kit, before):
    line = Line(kit, acc_freq=2)
    line.push_all(before)
    with pytest.raises(accum.UsageError, match="another backward"), line.acc.micro_step():
        line.loss(1).backward()


def test_a_pass_between_windows_is_no_part_of_the_next(kit):
    line = Line(kit)
    line.loss(100).backward()
    line.push(1)
    assert line.applied == [1]


def test_close_hands_the_optimizer_back(kit):
    line = Line(kit, acc_freq=2)
    line.push(1)
    with pytest.raises(accum.UsageError, match="open window"):
        line.acc.close()
    line.acc.flush()
    line.acc.close()
    line.loss(2).backward()
    line.optimizer.step()
    assert line.position == 3
    with pytest.raises(accum.UsageError, match="closed"):
        line.push(1)


def test_a_new_accumulator_takes_over_only_between_windows(kit):
    line = Line(kit, acc_freq=2)
    old = line.acc
    line.push(1)
    with pytest.raises(accum.UsageError, match="open window"):
        accum.Accumulator(line.model, line.optimizer)
    line.push(1)
    line.acc = accum.Accumulator(line.model, line.optimizer)
    old.close()
    line.push(5)
    assert line.position == 6
    for call in (old.flush, line.optimizer.step):
        with pytest.raises(accum.UsageError):
            call()


def test_a_torch_scheduler_may_be_built_later_and_a_copy_is_free(torch_kit):
    line = Line(torch_kit)
    scheduler = torch_kit.lib.optim.lr_scheduler.ExponentialLR(line.optimizer, 0.5)
    line.push(1), scheduler.step(), line.push(1)
    assert line.position == 1.5
    copy.deepcopy(line.optimizer).step()
    with pytest.raises(accum.UsageError):
        line.optimizer.step()
    line.acc.close()
    line.optimizer.step()


def test_two_optimizers_share_one_counter(kit):
    data, model = batches([2, 3, 1, 4] * 2), net(kit)
    params = list(model.parameters())
    optimizers, schedulers = zip(kit.adamw(params[:2]), kit.adamw(params[2:]), strict=True)
    acc = accum.Accumulator(
        model, list(optimizers), acc_freq=4, scheduler=list(schedulers), max_grad_norm=0.5
    )
    for batch in data:
        with acc.micro_step() as step:
            step.backward(mean_loss(kit, model, batch), len(batch.x))
    assert acc.counters == accum.Counters(2, 0, 8, 20, 8)
    expected = large_batch(kit, chunks(data, 4), 0.5).weights
    np.testing.assert_allclose(weights(kit, model), expected, rtol=0, atol=1e-12)


def test_a_gan_keeps_each_loss_out_of_the_others_window(kit):
    maker = module(kit, lambda m, z: m.g * z, g=[2.0])
    critic = module(kit, lambda m, x: (m.d * x).sum(), d=[3.0])
    acc_g = accum.Accumulator(maker, kit.sgd(maker.parameters())[0], acc_freq=2)
    acc_d = accum.Accumulator(critic, kit.sgd(critic.parameters())[0], acc_freq=2)
    for z in (1.0, 3.0):
        with acc_d.micro_step() as step:
            step.backward(critic(maker(z).detach()))
        with acc_d.paused(), acc_g.micro_step() as step:
            step.backward(-critic(maker(z)))
    # The critic moves by mean(2z) = 4 to -1, between the maker's two passes: its gradients are -3 and +3.
    assert (kit.numpy(critic.d), kit.numpy(maker.g)) == ([-1], [2])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("lr_scale", [1, 4])
@pytest.mark.parametrize("schedule", ["exponential", "multistep", None])
def test_the_rates_are_those_of_the_manual_loop(kit, schedule, lr_scale, compiled):
    class Layer(kit.base):
        def forward(self, x, head):
            return (x @ self.w).tanh()

    def model():
        layer = Layer()
        layer.w = kit.param(np.random.default_rng(0).normal(size=(3, 2)))
        return layer

    data = batches([2] * 12)
    expected = large_batch(kit, chunks(data, 2), model=model(), schedule=schedule, lr=0.05 * lr_scale)
    run = Run(kit, model(), kit.compile if compiled else None, schedule, acc_freq=2, lr_scale=lr_scale)
    steps, step = [], run.optimizer.step
    run.optimizer.step = functools.wraps(step)(lambda: steps.append(kit.rate(run.optimizer)) or step())
    run.finish(data).assert_equals(expected)
    assert [u.lrs[0] for u in run.updates] == steps == expected.rates
    assert kit.rate(run.optimizer) <= 0.05


def test_a_scheduler_that_needs_a_metric_is_refused(kit):
    model = net(kit)
    if kit.name == "torch":
        optimizer = kit.sgd(model.parameters())[0]
        scheduler = kit.lib.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    else:
        scheduler = kit.lib.optimizer.lr.ReduceOnPlateau(0.1)
        optimizer = kit.sgd(model.parameters(), scheduler)[0]
    with pytest.raises(accum.ConfigError, match=r"metrics.*step it yourself"):
        accum.Accumulator(model, optimizer, scheduler=scheduler)


def test_an_optimizer_that_needs_a_closure_is_refused(kit):
    model = net(kit)
    if kit.name == "torch":
        optimizer = kit.lib.optim.LBFGS(model.parameters())
    else:
        optimizer = kit.lib.optimizer.LBFGS(parameters=model.parameters())
    with pytest.raises(accum.ConfigError, match=r"LBFGS.*closure.*AdamW"):
        accum.Accumulator(model, optimizer)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("nonfinite", ["auto", "raise"])
def test_a_gradient_that_is_not_finite_raises_before_weights_change(kit, nonfinite, bad):
    line = Line(kit, acc_freq=2, nonfinite=nonfinite)
    with pytest.raises(accum.NonFiniteError, match="update 0"):
        line.push_all([1, bad])
    assert (line.position, line.acc.counters.skipped) == (0, 1)
    line.push_all([2, 2])
    assert line.applied == [2]


def test_nan_does_not_outlive_its_window(kit, caplog):
    line = Line(kit, acc_freq=2, nonfinite="skip")
    updates = line.push_all([1, math.nan, 2, 2])
    assert [(u.index, u.applied) for u in updates[1::2]] == [(0, False), (0, True)]
    assert (line.applied, line.acc.counters) == ([2], accum.Counters(1, 1, 4, 4, 4))
    assert "not finite" in caplog.text


def test_a_skipped_window_advances_neither_optimizer_nor_scheduler(kit):
    data = batches([2] * 6)
    data[2] = data[2]._replace(y=data[2].y * math.inf)
    Run(kit, acc_freq=2, nonfinite="skip").finish(data).assert_equals(large_batch(kit, [data[:2], data[4:]]))


def test_drop_loses_only_the_micro_step(kit):
    line = Line(kit, acc_freq=3, nonfinite="drop")
    update = line.push_all([1, math.nan, 3])[-1]
    assert (update.micro_steps, update.weight, line.applied) == (3, 2, [2])
    with line.acc.micro_step(last=True) as step:  # a finite loss whose gradient is not
        step.backward((line.bare.p - line.bare.p.detach()).sqrt().sum())
    assert not step.update.applied


def test_a_hundred_skips_in_a_row_raise(kit):
    line = Line(kit, nonfinite="skip")
    line.push_all([math.nan] * 99 + [1] + [math.nan] * 99)
    with pytest.raises(accum.NonFiniteError, match="100 windows in a row"):
        line.push(math.nan)
