"""What code inside a backward pass sees, and `on_gradients`."""

import math

import numpy as np
import pytest
from problems import Line, module

import accum

from .in_memory import World
from .test_scaler import make_scaler


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("acc_freq", "weight"), [(1, 5), (3, 7), (7, 0.1), (10, 4097)])
def test_equal_weights_give_the_pass_of_the_plain_loop(kit, acc_freq, weight, dtype, as_tensor):
    line, seen = Line(kit, dtype=dtype, acc_freq=acc_freq), []

    def loss():
        hidden = line.loss(0.3)
        hidden.register_hook(lambda grad: seen.append(grad.item()))
        return hidden * 0.7

    with line.acc.paused():
        (loss() / float(acc_freq)).backward()
    for _ in range(2 * acc_freq):
        with line.acc.micro_step() as step:
            step.backward(loss(), kit.tensor(weight) if as_tensor else weight)
    assert seen == seen[:1] * (1 + 2 * acc_freq)


def test_a_hook_that_clamps_clamps_where_it_does_in_the_plain_loop(kit):
    line = Line(kit)
    line.bare.p.register_hook(lambda grad: grad.clip(max=0.0625))
    line.push(1, weight=5)
    assert line.applied == [0.0625]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_gradients_are_masked_and_then_clipped(kit, dtype, ranks):
    def work(_):
        def mask():
            shown.append(kit.numpy(line.bare.p.grad).tolist())
            line.bare.p.grad = kit.tensor(shown[-1] * np.array([1, 0, 0, 0]), dtype)

        shown = []
        line = Line(kit, 4, dtype, acc_freq=2, max_grad_norm=1.5, scaler=make_scaler(kit), on_gradients=mask)
        line.push([6, 8, 8, 8], 1)
        update = line.push([2, 0, 4, 8], 3)
        assert (shown, update.grad_norm, line.seen) == ([[3, 2, 5, 8]], 3, [[1.5, 0, 0, 0]])

    work(0) if ranks == 1 else World(kit, 2, average=True).run(work)


def test_the_finite_check_follows_on_gradients_which_an_empty_window_does_not_reach(kit):
    values = [2.0, math.inf]
    line = Line(kit, on_gradients=lambda: setattr(line.bare.p, "grad", kit.tensor([values.pop(0)])))
    line.push(1, weight=0), line.push(math.nan)
    with pytest.raises(accum.NonFiniteError):
        line.push(1)
    assert line.applied == [2]


def test_an_error_in_on_gradients_counts_the_window_as_skipped(kit):
    line = Line(kit, on_gradients=lambda: line.optimizer.step())
    with pytest.raises(accum.UsageError, match="owns the update"):
        line.push(1)
    assert (line.position, line.bare.p.grad, line.acc.counters) == (0, None, accum.Counters(0, 1, 1, 1, 1))


MEDDLING = {
    "backward": lambda kit, model: model.large.sum().backward(),
    "backward into an unused one": lambda kit, model: model.unused.sum().backward(),
    "edit": lambda kit, model: kit.scale_grad(model.large, 0.5),
    "clear": lambda kit, model: kit.clear(kit.sgd([model.large])[0]),
    "zero": lambda kit, model: kit.clear(kit.sgd([model.large])[0], to_zero=True),
}


@pytest.mark.parametrize(
    ("name", "after"),
    [(name, after) for name in MEDDLING for after in (0, 1, 2) if (name, after) != ("zero", 2)],
)
def test_a_change_to_any_parameters_gradient_is_noticed(kit, name, after):
    model = module(kit, lambda m: m.small.sum() + m.large.sum(), small=[0], large=[0, 0], unused=[0])
    acc = accum.Accumulator(model, kit.sgd(model.parameters())[0], acc_freq=3)
    with pytest.raises(accum.UsageError, match=r"cleared or changed.*among the terms"):
        for i in range(3):
            with acc.micro_step() as step:
                step.backward(model())
                if i == after:
                    MEDDLING[name](kit, model)
    assert kit.numpy(model.small) == 0


def test_a_second_backward_points_to_terms(kit):
    line = Line(kit)
    with pytest.raises(accum.UsageError, match="pass them as terms"), line.acc.micro_step() as step:
        step.backward(line.loss(1)), step.backward(line.loss(1))


@pytest.mark.parametrize("again", [False, True])
def test_a_parameter_that_was_used_between_windows_and_frozen_again_keeps_no_gradient(kit, again):
    model = module(kit, lambda m: m.p.sum() + m.q.sum(), p=[0], q=[0])
    kit.freeze(model.q)
    acc = accum.Accumulator(model, kit.sgd(model.parameters())[0], acc_freq=2)
    kit.freeze(model.q, False)
    model().backward()
    for i in range(2):
        kit.freeze(model.q, not (again and i))
        with acc.micro_step() as step:
            step.backward(model())
    assert (kit.numpy(model.q), model.q.grad) == ([-0.5 * again], None)
