"""Tensors keep their dtype, sums keep their digits, and nothing leaks."""

import gc
import weakref

import numpy as np
import pytest
from problems import Line, Run, batches, module

import accum

from .test_scaler import make_scaler


@pytest.mark.parametrize("kind", ["normal", "constant"])
def test_the_norm_of_16m_float32_values(kit, kind):
    size = 2**24 + 7
    g = np.random.default_rng(0).normal(size=size) if kind == "normal" else np.full(size, 0.7)
    g = g.astype(np.float32).astype(np.float64)
    update = Line(kit, size, "float32", on_update=None).push(g)
    assert update.grad_norm == pytest.approx(np.sqrt((g * g).sum()), rel=1e-6)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float32", 3e25), ("float32", 5e37), ("float32", 1e-30), ("float64", 1e60), ("float64", 1e250)],
)
def test_extreme_gradients_are_clipped_properly(kit, dtype, size):
    clip = min(1e-3, size)
    line = Line(kit, 2, dtype, acc_freq=2, max_grad_norm=clip)
    update = line.push_all([[3 * size, 4 * size]] * 2)[-1]
    assert update.grad_norm == pytest.approx(5 * size, rel=1e-6, abs=0)
    assert line.seen[0] == pytest.approx([0.6 * clip, 0.8 * clip], rel=1e-6, abs=0)


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_1024_half_precision_micro_steps_round_once(kit, dtype, as_tensor):
    rng = np.random.default_rng(0)
    gs = kit.numpy(kit.tensor(rng.uniform(1, 2, (1024, 16)), dtype))
    weights = rng.integers(1, 5000, 1024)
    line = Line(kit, 16, dtype, acc_freq=1024)
    for g, weight in zip(gs, weights, strict=True):
        line.push(g, kit.tensor(weight) if as_tensor else int(weight))
    exact = np.average(gs, axis=0, weights=weights)
    one_rounding = abs(kit.numpy(kit.tensor(exact, dtype)) - exact)
    assert (abs(line.seen[0] - exact) <= one_rounding + 1e-5).all()


def test_a_float64_run_is_never_narrowed(kit):
    line = Line(kit, acc_freq=2, max_grad_norm=0.1 / 3)
    line.push(1 / 3, 0.1)
    update = line.push(1 / 7, kit.tensor(1 / 3))
    assert update.grad_norm == pytest.approx((0.1 / 3 + 1 / 21) / (0.1 + 1 / 3), rel=1e-15, abs=0)
    assert line.applied == pytest.approx([0.1 / 3], rel=1e-15, abs=0)


def torch_float64_sizes(kit, work):
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    sizes = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            tensors = [t for t in tree_leaves((args, result)) if isinstance(t, kit.lib.Tensor)]
            if any(t.dtype == kit.lib.float64 for t in tensors):
                sizes.append(max(t.numel() for t in tensors))
            return result

    with Spy():
        work()
    return sizes


def paddle_float64_sizes(kit, work):
    """Paddle has no dispatch hook, so this looks at every tensor that any Python frame holds or returns."""
    import sys

    sizes = []

    def look(frame, event, value):
        if event == "return":
            for t in (value, *frame.f_locals.values()):
                if isinstance(t, kit.lib.Tensor) and t._is_initialized() and t.dtype == kit.lib.float64:
                    sizes.append(int(np.prod(t.shape)))

    sys.setprofile(look)
    try:
        work()
    finally:
        sys.setprofile(None)
    return sizes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_float64_weight_promotes_nothing(kit, dtype):
    kinds = []
    line = Line(
        kit, 4096, dtype, acc_freq=2, max_grad_norm=0.1, noise_scale=True,
        on_update=lambda _: kinds.append(line.bare.p.grad.dtype),
    )  # fmt: skip
    g, weight = kit.tensor(np.ones(4096), "float32"), kit.tensor([3.0])

    def work():
        for _ in range(2):
            with line.acc.micro_step() as step:
                step.backward(line.model(g), weight)

    sizes = (torch_float64_sizes if kit.name == "torch" else paddle_float64_sizes)(kit, work)
    assert sizes and max(sizes) < 64
    assert kinds == [line.bare.p.dtype]


@pytest.mark.parametrize("as_tensor", [False, True])
def test_nothing_is_read_back_inside_a_window(kit, as_tensor, monkeypatch):
    run, reads = Run(kit, acc_freq=4, max_grad_norm=1, noise_scale=True), []
    for name in ("item", "numpy", "tolist", "__float__", "__bool__"):
        original = getattr(kit.lib.Tensor, name)
        monkeypatch.setattr(kit.lib.Tensor, name, lambda *a, f=original: reads.append(1) or f(*a))
    run.feed(batches([1, 2, 300]), as_tensor)
    assert not reads
    run.feed(batches([1]), as_tensor)
    assert reads


@pytest.mark.parametrize("length", [1, 16, 17, 40])
@pytest.mark.parametrize("dtypes", [["float32"], ["float64"], ["float32", "float64"]], ids="+".join)
def test_the_reported_loss_is_summed_in_float64_from_what_backward_saw(kit, dtypes, length):
    line, rng = Line(kit, dtype=dtypes[0], acc_freq=length), np.random.default_rng(length)
    losses, weights = rng.normal(size=length).astype(np.float32).tolist(), rng.integers(1, 9, length).tolist()
    for i, (value, weight) in enumerate(zip(losses, weights, strict=True)):
        with line.acc.micro_step() as step:
            loss = kit.cast(line.loss(1) + kit.tensor(value, dtypes[0]), dtypes[i % len(dtypes)])
            step.backward(loss, weight)
            loss.detach().add_(loss.detach())  # as an all-reduce for the log would change it
    assert step.update.loss == pytest.approx(np.average(losses, weights=weights), rel=1e-13)
    assert step.update.grad_norm == pytest.approx(1, rel=1e-5)


def live_tensors(kit):
    gc.collect()
    return sum(issubclass(type(o), kit.lib.Tensor) for o in gc.get_objects())


@pytest.mark.parametrize("acc_freq", [4, 20_000])
def test_live_tensors_do_not_grow_over_10000_micro_steps(kit, acc_freq):
    line, g = Line(kit, acc_freq=acc_freq, on_update=None), kit.tensor(1e-3)
    counts = []
    for steps in (110, 10_000):
        for i in range(steps):
            with line.acc.micro_step() as step:
                step.backward(line.model(g), g if i % 2 else 1 + i % 7)
        counts.append(live_tensors(kit))
    assert counts[1] <= counts[0] + 2


def test_no_graph_outlives_its_micro_step(kit):
    class Token:
        def __call__(self, grad):
            return grad

    line, token = Line(kit, acc_freq=4), Token()
    alive = weakref.ref(token)
    with line.acc.micro_step() as step:
        loss = line.loss(1)
        loss.register_hook(token)  # the graph holds it
        step.backward(loss * 1.0)
    del loss, token
    assert alive() is None


def test_a_gradient_in_a_reused_buffer_is_copied(torch_kit):
    """A CUDA graph returns the same memory from every replay. This does the same on the CPU."""
    torch = torch_kit.lib
    buffer = torch.zeros(1, dtype=torch.float64)

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(ctx, p, g):
            ctx.g = g
            return p.sum() * g

        @staticmethod
        def backward(ctx, seed):
            return buffer.copy_(seed * ctx.g).detach(), None

    model = module(torch_kit, lambda m, g: Replay.apply(m.p, g), p=[0])
    acc = accum.Accumulator(model, torch_kit.sgd(model.parameters())[0], acc_freq=2)
    for g in (1.0, 3.0, 10.0, 30.0):
        with acc.micro_step() as step:
            step.backward(model(g))
    assert model.p.item() == -22


@pytest.mark.parametrize("inside", [False, True])
def test_a_half_precision_parameter_that_is_unfrozen_later_is_summed_in_float32(kit, inside):
    def forward(model):
        return model.p.sum() + kit.cast(model.q, "float32").sum()

    model, seen = module(kit, forward, {"p": "float32", "q": "bfloat16"}, p=[0], q=[0]), []
    kit.freeze(model.q)
    optimizer = kit.sgd(model.parameters())[0]
    if kit.name == "paddle":
        optimizer.step = lambda: None  # Paddle has no half-precision optimizer on the CPU

    def note(_):
        seen.append([kit.numpy(p.grad).item() for p in model.parameters()])

    acc = accum.Accumulator(model, optimizer, 1024, on_update=note)
    for i in range(2048):
        kit.freeze(model.q, i < 256 * inside)
        with acc.micro_step() as step:
            step.backward(model())
    assert seen == [[1, 0.75 if inside else 1], [1, 1]]


def test_a_gradient_that_a_graph_holds_only_weakly_is_copied(torch_kit):
    """Inductor's CUDA graph trees hold their outputs weakly, and spoil them at the next forward."""
    from torch.multiprocessing.reductions import StorageWeakRef

    torch, outputs = torch_kit.lib, []

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, p):
            for ref in outputs:
                if storage := torch.UntypedStorage._new_with_weak_ptr(ref.cdata):
                    storage.fill_(0)
            return p.sum()

        @staticmethod
        def backward(ctx, seed):
            grad = seed.expand(1).clone()
            outputs.append(StorageWeakRef(grad.untyped_storage()))
            return grad

    model = module(torch_kit, lambda m: Graphed.apply(m.p), p=[0])
    acc = accum.Accumulator(model, torch_kit.sgd(model.parameters())[0], acc_freq=2)
    for i in range(4):
        with acc.micro_step() as step:
            step.backward(model())
        if i == 2:  # none of this may raise a false alarm
            held = model.p.grad.detach()
            with acc.paused():
                pass
            acc.load_state_dict(acc.state_dict())
    assert (model.p.item(), held.item()) == (-2, 0.5)


def test_paddles_master_gradients_reach_the_optimizer_in_float32(paddle_kit, monkeypatch):
    line = Line(paddle_kit, dtype="float16", acc_freq=2, scaler=make_scaler(paddle_kit, 2.0**20))
    state = (
        paddle_kit.lib.amp.grad_scaler.amp_global_state()
    )  # as decorate(master_grad=True) sets it on a GPU
    monkeypatch.setattr(state, "use_master_grad", True)
    monkeypatch.setattr(state, "model_parameters", line.bare.parameters())
    line.push_all([1e-8] * 4)
    assert line.applied == pytest.approx([1e-8] * 2, rel=1e-3, abs=0)
