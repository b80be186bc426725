"""Loss scaling, with each framework's real GradScaler."""

import math
import warnings
from unittest import mock

import pytest
from problems import Line, Run, batches, chunks, large_batch

import accum


def make_scaler(kit, scale=1024.0, grow_after=1000):
    if kit.name == "torch":
        return kit.lib.amp.GradScaler("cpu", init_scale=scale, growth_interval=grow_after)
    # Paddle turns its scaler off unless it sees a GPU and float16. Its kernels do run on the CPU.
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
        scaler = kit.lib.amp.GradScaler(init_loss_scaling=scale, incr_every_n_steps=grow_after)
    kit.lib.amp.grad_scaler.amp_global_state().amp_dtype = "float16"
    return scaler


def scale_of(scaler):
    return scaler.get_scale() if hasattr(scaler, "get_scale") else scaler._scale.item()


@pytest.mark.parametrize("as_tensor", [False, True])
def test_the_scale_is_removed_before_the_clip(kit, as_tensor):
    data, scaler = batches([1, 7, 2, 30, 1, 4, 3]), make_scaler(kit, 1000.0, grow_after=1)
    run = Run(kit, acc_freq=3, max_grad_norm=0.5, scaler=scaler).finish(data, as_tensor=as_tensor)
    run.assert_equals(large_batch(kit, chunks(data, 3), 0.5))
    assert scale_of(scaler) == 8000


def test_an_overflow_skips_backs_off_and_holds_the_scheduler(kit):
    data, scaler = batches([2] * 6), make_scaler(kit)
    data[3] = data[3]._replace(y=data[3].y * math.inf)
    run = Run(kit, acc_freq=2, scaler=scaler).finish(data)
    run.assert_equals(large_batch(kit, [data[:2], data[4:]]))
    assert (run.scheduler.last_epoch, scale_of(scaler), run.acc.counters.skipped) == (2, 512, 1)


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("weights", [[1] * 4, [4096] * 4, [1, 3000, 5, 4096]])
def test_large_weights_cause_no_extra_back_offs(kit, weights, as_tensor):
    scaler = make_scaler(kit, 2.0**20)
    line = Line(kit, dtype="float32", acc_freq=4, scaler=scaler)
    for weight in weights * 6:
        with line.acc.micro_step() as step:  # a gradient of 1 passes through float16, which ends at 65504
            loss = kit.cast(kit.cast(line.loss(1), "float16"), "float32")
            step.backward(loss, kit.tensor(weight) if as_tensor else weight)
    assert (line.acc.counters.skipped, scale_of(scaler)) == (3, 2.0**17)
    assert line.applied == pytest.approx([1] * 3, rel=1e-3)


def test_a_shared_scaler_may_change_inside_a_window(kit):
    scaler = make_scaler(kit, grow_after=1)
    slow, fast = Line(kit, acc_freq=2, scaler=scaler), Line(kit, scaler=scaler)
    slow.push(1), fast.push(1), slow.push(3)
    assert (slow.applied, scale_of(scaler)) == ([2], 4096)


def test_float16_parameters_under_a_scaler(kit):
    line = Line(kit, dtype="float16", acc_freq=2, scaler=make_scaler(kit))
    line.push(0.5, 1000), line.push(1.5 * 3000, 3000, reduction="sum")
    assert line.applied == [1.25]


def test_a_disabled_scaler_counts_as_none(kit):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scaler = (
            kit.lib.amp.GradScaler("cpu", enabled=False) if kit.name == "torch" else kit.lib.amp.GradScaler()
        )
    line = Line(kit, scaler=scaler)
    line.push(3)
    assert line.applied == [3]
    with pytest.raises(accum.NonFiniteError):
        line.push(math.nan)
