"""Bad input gets a clear error, and changes nothing."""

import math

import numpy as np
import pytest
from dargs import Argument
from dargs.dargs import ArgumentError
from problems import Line, module, net

import accum


def build(kit, mapping, **objects):
    model = net(kit)
    return accum.Accumulator.from_config(model, kit.sgd(model.parameters())[0], mapping, **objects)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("acc_freq", v) for v in (0, -1, 2.5, True, "4")],
        *[("max_grad_norm", v) for v in (-1.0, math.nan, True)],
        *[("lr_scale", v) for v in (0, math.inf, None)],
        ("budget", 0),
        ("nonfinite", "ignore"),
        ("overlap", 1),
        ("noise_scale", "yes"),
    ],
)
def test_a_bad_value_is_named(kit, key, value):
    for attempt in (lambda: build(kit, {key: value}), lambda: Line(kit, **{key: value})):
        with pytest.raises(accum.ConfigError, match="must be") as caught:
            attempt()
        assert f"{key} is {value!r}" in str(caught.value)


def test_an_unknown_key_gets_the_nearest(kit):
    with pytest.raises(accum.ConfigError, match=r"'acc_frq' \(value 4\).*'acc_freq'"):
        build(kit, {"acc_frq": 4})
    with pytest.raises(accum.ConfigError, match=r"'schedular'.*'scheduler'"):
        build(kit, {}, schedular=None)
    with pytest.raises(accum.ConfigError, match="both"):
        build(kit, {"acc_freq": 2}, acc_freq=3)


def test_from_config_takes_settings_and_objects(kit):
    seen, model = [], module(kit, lambda m: (m.p * 8.0).sum(), p=[0])
    mapping = {"acc_freq": np.int64(2), "max_grad_norm": 2, "_comment": "ignored"}
    acc = accum.Accumulator.from_config(model, kit.sgd(model.parameters())[0], mapping, on_update=seen.append)
    for _ in range(2):
        with acc.micro_step() as step:
            step.backward(model())
    assert [u.micro_steps for u in seen] == [2]
    assert kit.numpy(model.p) == [-2]


def test_the_schema_nests_in_another():
    schema = Argument("trainer", dict, [Argument("accum", dict, accum.arguments())])
    assert schema.normalize_value({"accum": {"acc_freq": 3}})["accum"]["nonfinite"] == "auto"
    with pytest.raises(ArgumentError, match="acc_freq"):
        schema.check_value({"accum": {"acc_freq": 0}})


def test_the_errors_are_also_the_builtin_kinds():
    for error, builtin in [
        (accum.ConfigError, ValueError),
        (accum.UsageError, RuntimeError),
        (accum.NonFiniteError, FloatingPointError),
    ]:
        assert issubclass(error, builtin) and issubclass(error, accum.AccumError)


def test_bad_arguments_to_backward_leave_the_window_whole(kit):
    line = Line(kit, acc_freq=2)
    line.push(1)
    vector = line.bare.p * kit.tensor([1, 2])
    for arguments, message in [
        *[((line.loss(9), w), "weight is") for w in (-1, math.nan, math.inf, "2", None, True)],
        ((line.loss(9), kit.tensor([1, 2])), r"weight has the shape \[2\]"),
        ((vector,), r"loss has the shape \[2\]"),
        ((1.5,), "loss is a float"),
        ((line.loss(9).detach(),), "no gradient"),
        ((line.loss(9), 1, "avg"), "reduction is 'avg'"),
    ]:
        with pytest.raises(accum.UsageError, match=message), line.acc.micro_step() as step:
            step.backward(*arguments)
    assert line.push(3).micro_steps == 2
    assert line.applied == [2]


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf])
def test_a_bad_tensor_weight_is_caught_at_the_boundary(kit, bad):
    line = Line(kit, acc_freq=2, nonfinite="skip")
    line.push(1, kit.tensor(bad))
    with pytest.raises(accum.UsageError, match="tensor weight"):
        line.push(1, kit.tensor(5))
    line.push_all([2, 2])
    assert line.applied == [2]


def test_calls_at_the_wrong_moment(kit):
    line = Line(kit, acc_freq=2)
    with line.acc.micro_step() as step:
        for call in (line.acc.flush, line.acc.close, lambda: line.push(9)):
            with pytest.raises(accum.UsageError, match="inside a micro_step"):
                call()
        step.backward(line.loss(1))
        with pytest.raises(accum.UsageError, match="at most once"):
            step.backward(line.loss(9))
    with pytest.raises(accum.UsageError, match="at most once"):
        step.backward(line.loss(9))
    with line.acc.paused(), pytest.raises(accum.UsageError, match="paused"):
        line.push(9)
    line.push(3)
    assert line.applied == [2]


def test_on_update_cannot_start_another_update(kit):
    line = Line(kit, on_update=lambda _: line.acc.flush())
    with pytest.raises(accum.UsageError, match="on_update"):
        line.push(1)
    assert line.position == 1
    assert line.bare.p.grad is None


def test_an_exception_before_backward_leaves_the_window_whole(kit):
    line = Line(kit, acc_freq=2)
    line.push(1)
    with pytest.raises(KeyError), line.acc.micro_step():
        raise KeyError
    line.push(3)
    assert line.applied == [2]


def test_an_exception_after_the_closing_backward_only_delays_the_update(kit):
    line = Line(kit, acc_freq=2)
    line.push(1)
    with pytest.raises(KeyError), line.acc.micro_step() as step:
        step.backward(line.loss(3))
        raise KeyError
    assert line.applied == []
    line.push_all([5, 5])
    assert line.applied == [2, 5]


def test_after_an_exception_inside_backward_only_discard_goes_on(kit):
    line = Line(kit, acc_freq=2)
    with pytest.raises(Exception, match="division by zero"), line.acc.micro_step() as step:
        step.backward(kit.failing(line.loss(1)))
    for call in (lambda: line.push(1), line.acc.flush, line.acc.state_dict):
        with pytest.raises(accum.UsageError, match="discard"):
            call()
    line.acc.discard()
    line.push_all([4, 4])
    assert line.applied == [4]


def test_objects_of_the_wrong_kind(kit):
    model = net(kit)
    optimizer = kit.sgd(model.parameters())[0]
    other = kit.adamw(net(kit).parameters())[1]
    for arguments, options, message in [
        ((object(), optimizer), {}, "The model is a object"),
        ((model, "adam"), {}, "optimizer is a str"),
        ((model, []), {}, "no trainable"),
        ((model, [optimizer, kit.sgd([model.w])[0]]), {}, "two optimizers"),
        ((model, optimizer), {"scaler": 2.0}, "GradScaler"),
        ((model, optimizer), {"scheduler": 0.1}, r"step\(\) method"),
        ((model, optimizer), {"scheduler": other}, "optimizer"),
        ((model, optimizer), {"on_update": 1}, "function"),
        ((model, optimizer), {"group": "world"}, "group is 'world'"),
        ((model, optimizer), {"allreduce": print}, "process group"),
    ]:
        with pytest.raises(accum.ConfigError, match=message):
            accum.Accumulator(*arguments, **options)
    optimizer.step()  # no refused accumulator kept hold of it


def test_sparse_gradients_are_refused(kit):
    model = kit.nn.Embedding(4, 2, sparse=True)
    with pytest.raises(accum.ConfigError, match="Sparse"):
        accum.Accumulator(model, kit.sgd(model.parameters())[0])
    model = module(kit, lambda m: kit.sparse_lookup(m.p).sum(), p=np.ones((4, 2)))
    acc = accum.Accumulator(model, kit.sgd(model.parameters())[0])
    with pytest.raises(accum.UsageError, match="Sparse"), acc.micro_step() as step:
        step.backward(model())
    assert (kit.numpy(model.p) == 1).all()


def test_paddle_refuses_overlap(paddle_kit):
    with pytest.raises(accum.ConfigError, match="overlap=True needs PyTorch"):
        Line(paddle_kit, overlap=True)
