"""No edit of a gradient inside a window reaches the weights, and looking at one is no edit."""

import copy
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kits import INSTALLED
from problems import module

import accum

K = 3
SHAPES = {
    "least": (2,),
    "short": (4, 4),
    "long": (40, 40),
    "whole": (64, 64),
    "wide": (130, 130),
    "turned": (40, 40),
}


class Problem:
    """Parameters of every size that is watched differently. One gets its gradient transposed."""

    def __init__(self, kit, dtype="float64", **settings):
        self.kit, rng = kit, np.random.default_rng(0)
        self.model = module(kit, None)
        for name, shape in SHAPES.items():
            setattr(self.model, name, kit.param(np.zeros(shape), dtype))
        self.slopes = {name: rng.normal(size=shape) for name, shape in SHAPES.items()}
        self.tensors = {name: kit.tensor(slope, dtype) for name, slope in self.slopes.items()}
        self.optimizer = kit.sgd(self.model.parameters())[0]
        self.acc = accum.Accumulator(self.model, self.optimizer, K, **settings)

    def loss(self):
        params = {name: getattr(self.model, name) for name in SHAPES}
        params["turned"] = params["turned"].t()
        return sum((params[name] * slope).sum() for name, slope in self.tensors.items())

    def window(self, done, then, factor=1.0):
        """`then` runs inside the block, after `done` backward passes."""
        for count in range(1, K + 1):
            with self.acc.micro_step() as step:
                step.backward(self.loss() * factor)
                if count == done:
                    then()

    def assert_moved(self, windows):
        for name, slope in self.slopes.items():
            expected = -windows * (slope.T if name == "turned" else slope)
            np.testing.assert_allclose(self.kit.numpy(getattr(self.model, name)), expected, rtol=1e-5)

    def assert_notices(self, done, edit, factor=1.0):
        with pytest.raises(accum.UsageError, match="cleared or changed"):
            self.window(done, edit, factor)
        self.assert_moved(0)
        self.acc.discard()


def assign(kit, p, change):
    p.grad = kit.tensor(np.ascontiguousarray(change(kit.numpy(p.grad).copy())), str(p.dtype).split(".")[1])


def bump(values, index=-1):
    values.flat[index] += 0.01
    return values


def swap(values):
    values.flat[0], values.flat[1] = values.flat[1], values.flat[0]
    return values


def flip_two(values):
    values.flat[:2] *= -1
    return values


def backward(kit, p):
    with kit.lib.enable_grad():
        p.sum().backward()


def half(p):
    return p.grad.detach() * 0.5


def unscale_torch(kit, p):
    scaler = kit.lib.amp.GradScaler("cpu")
    scaler.scale(kit.lib.ones(1))
    scaler.unscale_(kit.sgd([p])[0])


def unscale_paddle(kit, p):
    """The operator behind `GradScaler.unscale_`, which is off on the CPU."""
    kit.lib._C_ops.check_finite_and_unscale_([p.grad], kit.lib.full([1], 4.0, p.dtype))


def write_array(array):
    array[...] = 1


BOTH = {
    "assign half": lambda kit, p: setattr(p, "grad", half(p)),
    "assign zeros": lambda kit, p: assign(kit, p, np.zeros_like),
    "assign the negative": lambda kit, p: assign(kit, p, np.negative),
    "assign the reverse": lambda kit, p: assign(kit, p, np.flip),
    "change the first value": lambda kit, p: assign(kit, p, lambda values: bump(values, 0)),
    "change the last value": lambda kit, p: assign(kit, p, bump),
    "swap two values": lambda kit, p: assign(kit, p, swap),
    "flip two signs": lambda kit, p: assign(kit, p, flip_two),
    "copy_": lambda kit, p: p.grad.copy_(half(p), False),
    "copy_ to data": lambda kit, p: p.grad.data.copy_(half(p), False),
    "copy_ to detach()": lambda kit, p: p.grad.detach().copy_(half(p), False),
    "add_": lambda kit, p: p.grad.add_(half(p)),
    "add_ to data": lambda kit, p: p.grad.data.add_(half(p)),
    "add_ to detach()": lambda kit, p: p.grad.detach().add_(half(p)),
    "zero_": lambda kit, p: p.grad.zero_(),
    "zero_ of data": lambda kit, p: p.grad.data.zero_(),
    "fill_": lambda kit, p: p.grad.fill_(1.0),
    "clip_": lambda kit, p: p.grad.clip_(-0.01, 0.01),
    "set an item": lambda kit, p: p.grad.__setitem__(0, 1.0),
    "clip by norm": lambda kit, p: kit.lib.nn.utils.clip_grad_norm_([p], 0.01),
    "clear": lambda kit, p: kit.clear(kit.sgd([p])[0]),
    "clear to zeros": lambda kit, p: kit.clear(kit.sgd([p])[0], True),
    "backward": backward,
}
EDITS = {
    "torch": {
        **BOTH,
        "unscale": unscale_torch,
        "assign to data": lambda kit, p: setattr(p.grad, "data", half(p)),
        "through NumPy": lambda kit, p: write_array(p.grad.numpy()),
        "through DLPack": lambda kit, p: write_array(kit.lib.from_dlpack(p.grad)),
        "data of a view": lambda kit, p: p.grad[:1].data.zero_(),
        "as out": lambda kit, p: kit.lib.mul(half(p), 1, out=p.grad.data),
        "foreach": lambda kit, p: kit.lib._foreach_mul_([p.grad.data], 0.5),
        "assign None": lambda kit, p: setattr(p, "grad", None),
    },
    "paddle": {
        **BOTH,
        "unscale": unscale_paddle,
        "set_value": lambda kit, p: p.grad.set_value(half(p).numpy()),
        "paddle.assign": lambda kit, p: kit.lib.assign(half(p), p.grad),
        "scale_": lambda kit, p: p.grad.scale_(0.5),
        "the dense tensor's set": lambda kit, p: p.grad.get_tensor().set(half(p).numpy(), kit.lib.CPUPlace()),
        "_zero_grads": lambda kit, p: p._zero_grads(),
        "_copy_gradient_from": lambda kit, p: p._copy_gradient_from(half(p)),
        "_share_buffer_to": lambda kit, p: half(p)._share_buffer_to(p.grad),
    },
}


@pytest.mark.parametrize(("framework", "edit"), [(name, edit) for name in INSTALLED for edit in EDITS[name]])
def test_every_kind_of_edit_of_any_gradient_is_noticed(framework, edit, request):
    kit = request.getfixturevalue(f"{framework}_kit")
    problem = Problem(kit)
    for name in SHAPES:
        for done in range(1, K + 1):
            problem.assert_notices(done, lambda name=name: apply(kit, edit, getattr(problem.model, name)))
    problem.window(1, int)
    problem.assert_moved(1)


def apply(kit, edit, param):
    with kit.lib.no_grad():
        EDITS[kit.name][edit](kit, param)


def test_a_change_of_any_one_value_is_noticed(kit):
    problem = Problem(kit, "float32")

    @given(st.sampled_from(list(SHAPES)), st.integers(0, 64 * 64), st.integers(1, K))
    def check(name, index, done):
        param = getattr(problem.model, name)

        def edit():
            values = bump(kit.numpy(param.grad).copy(), index % math.prod(SHAPES[name]))
            with kit.lib.no_grad():
                param.grad.data.copy_(kit.tensor(values, "float32"), False)

        problem.assert_notices(done, edit)

    check()


@pytest.mark.parametrize("done", [1, K])
def test_wiping_an_overflow_away_is_noticed_and_an_overflow_alone_is_not(kit, done):
    problem = Problem(kit, nonfinite="skip")

    def wipe():
        with kit.lib.no_grad():
            for param in problem.model.parameters():
                param.grad.data.copy_(kit.lib.zeros_like(param), False)

    with pytest.raises(accum.UsageError, match="cleared or changed"):
        for count in range(1, K + 1):
            with problem.acc.micro_step() as step:
                step.backward(problem.loss() * (math.nan if count == 1 else 1.0))
                if count == done:
                    wipe()
    problem.acc.discard()
    problem.window(done, lambda: [kit.numpy(p.grad) for p in problem.model.parameters()], math.nan)
    problem.window(done, int)
    problem.assert_moved(1)


@pytest.mark.parametrize("between", ["paused", "state_dict"])
@pytest.mark.parametrize("first", [False, True])
def test_an_edit_beside_a_pause_or_a_save_is_noticed(kit, between, first):
    problem = Problem(kit)

    def other():
        if between == "state_dict":
            return problem.acc.state_dict()
        with problem.acc.paused():
            return None

    steps = [lambda: apply(kit, "copy_ to data", problem.model.long), other]
    problem.assert_notices(1, lambda: [step() for step in (steps if first else steps[::-1])])


@pytest.mark.parametrize("done", range(1, K + 1))
def test_reading_is_no_edit(kit, done):
    problem = Problem(kit, noise_scale=True)

    def read():
        for name, slope in problem.slopes.items():
            grad = getattr(problem.model, name).grad
            for values in (grad.data, grad.detach(), grad * 1):
                expected = (slope.T if name == "turned" else slope) * done / K
                np.testing.assert_allclose(kit.numpy(values), expected, rtol=1e-12)

    problem.window(done, read)
    problem.assert_moved(1)


def test_pytorchs_gradients_are_plain_tensors_to_whoever_uses_them(torch_kit):
    kinds, torch = [], torch_kit.lib
    problem = Problem(torch_kit, on_gradients=lambda: kinds.extend(type(p.grad) for p in model.parameters()))
    model = problem.model

    def use():
        stored = pickle.dumps(model.short.grad)
        assert b"accum" not in stored
        kinds.extend(map(type, [pickle.loads(stored), copy.deepcopy(model.long.grad), model.whole.grad * 2]))

    problem.window(1, use)
    assert kinds == [torch.Tensor] * (3 + len(SHAPES))
    problem.assert_moved(1)


@pytest.mark.parametrize("done", [1, 20, 39])
def test_an_edit_is_noticed_in_a_long_window(kit, done):
    problem = Problem(kit)
    with pytest.raises(accum.UsageError, match="cleared or changed"):
        for count in range(1, 41):
            with problem.acc.micro_step(last=count == 40) as step:
                step.backward(problem.loss())
            if count == done:
                apply(kit, "change the last value", problem.model.long)
    problem.assert_moved(0)
