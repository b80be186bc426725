"""`in_pieces` on layers that break its rule, that have a state, or that checkpoint: right, or refused."""

import importlib

import numpy as np
import pytest

import accum

from .test_in_pieces import WIDTH, assert_close, grad, integers, module, plain, rows_of, summed

COUNT, EDGES = 23, 70


def graph(kit, seed=0, dtype="float64"):
    rng = np.random.default_rng(seed)
    x, e = (kit.param(rng.normal(size=(rows, WIDTH)), dtype) for rows in (COUNT, EDGES))
    return x, e, integers(kit, rng.integers(0, COUNT, (2, EDGES)))


def messages(kit, x, e, index, into=1):
    return summed(kit, rows_of(kit, x, index[1 - into]) * e, index[into], x.shape[0])


def degrees(kit, x, e, ends):
    return 1 + summed(kit, e * 0 + 1, ends, x.shape[0])


UNLAWFUL = {
    "sums into the senders": (lambda kit, x, e, i: x + messages(kit, x, e, i, into=0), r"edge_index\[0\]"),
    "in-degrees": (
        lambda kit, x, e, i: messages(kit, x / degrees(kit, x, e, i[1]), e, i),
        "senders' degrees",
    ),
    "out-degrees": (
        lambda kit, x, e, i: messages(kit, x / degrees(kit, x, e, i[0]), e, i),
        "senders' degrees",
    ),
    "two steps": (lambda kit, x, e, i: messages(kit, messages(kit, x, e, i), e, i), "messages twice"),
    "a norm over nodes": (lambda kit, x, e, i: (x - x.mean(0)) / x.std(0), "a mean, a norm"),
    "a softmax over edges": (lambda kit, x, e, i: messages(kit, x, e.exp() / e.exp().sum(0), i), "a softmax"),
    "the number of nodes": (lambda kit, x, e, i: x / x.shape[0], "the number or the order"),
}


@pytest.mark.parametrize("name", UNLAWFUL)
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_layer_that_is_not_local_is_refused_with_the_cause(kit, name, dropout):
    function, cause = UNLAWFUL[name]
    layer = module(kit, lambda self, *given: self.drop(function(kit, *given)), drop=kit.nn.Dropout(dropout))
    for seed in range(3):
        with pytest.raises(accum.ConfigError, match=cause):
            accum.in_pieces(layer, *graph(kit, seed), 5)


def test_a_layer_that_begins_at_zero_is_refused_once_it_is_not(kit):
    layer = module(kit, lambda self, x, e, i: x + self.gain * x.mean(0), gain=np.zeros(1))
    accum.in_pieces(layer, *graph(kit), 5)
    layer.gain = kit.param([0.1])
    with pytest.raises(accum.ConfigError, match="distant nodes"):
        accum.in_pieces(layer, *graph(kit), 5)


@pytest.mark.parametrize("inner", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("noise", ["none", "dropout", "always"])
def test_rounding_and_dropout_are_lawful(kit, inner, noise):
    def forward(self, x, e, index):
        heard = kit.cast(
            kit.cast(messages(kit, x, e, index) / degrees(kit, x, e, index[1]), inner), "float64"
        )
        if noise == "always":
            return heard * kit.cast(kit.lib.rand(heard.shape) > 0.5, "float64")
        return self.drop(heard)

    layer = module(kit, forward, drop=kit.nn.Dropout(0.5 * (noise == "dropout")))
    for seed in range(3):
        found = kit.numpy(accum.in_pieces(layer, *graph(kit, seed), 5))
        whole = messages(kit, *graph(kit, seed)) / degrees(kit, *graph(kit, seed)[:2], graph(kit, seed)[2][1])
        expected = kit.numpy(whole) * (2 if noise == "dropout" else 1)
        np.testing.assert_allclose(found, expected * (noise == "none" or found != 0), rtol=0.01, atol=1e-12)
        assert found.any() and layer.drop.training


def test_the_check_runs_nothing_as_large_as_a_piece(kit):
    rng, seen = np.random.default_rng(0), []
    layer = module(kit, lambda self, x, e, i: seen.append(e.shape[0]) or messages(kit, x, e, i))
    x, e = kit.tensor(rng.normal(size=(200, 1))), kit.tensor(rng.normal(size=(2000, 1)))
    accum.in_pieces(layer, x, e, integers(kit, rng.integers(0, 200, (2, 2000))), 20)
    assert len(seen) > 10 and max(seen[:-10]) < min(seen[-10:])


def write(kit, tensor, values):
    """As a layer does that goes round the framework's count of changes."""
    tensor.data.copy_(values) if kit.name == "torch" else tensor.set_value(values)


def stateful(kit, change, holder="buffer", first=True):
    def forward(self, x, e, index):
        if first:
            change(self, x)
        result = (messages(kit, x, e, index) * self.w * (self.k * 1)).tanh()
        if not first:
            change(self, x)
        return result

    layer = module(kit, forward, w=np.array([0.5]))
    if holder == "buffer":
        layer.register_buffer("k", kit.tensor([1.0]))
    else:
        layer.k = 1.0 if holder == "number" else kit.tensor([1.0])
    return layer


def two_calls(kit, layer, call, between=lambda layer: None):
    """The loss on forces of two calls of one layer, its gradients, and the layer's state."""
    x, e, index = graph(kit)
    energy = call(layer, call(layer, x * 1, e * 1, index, 5), e * 1, index, 5).sum()
    between(layer)
    loss = energy + (grad(kit, energy, [x], True)[0] ** 2).sum()
    loss.backward()
    return [loss, x.grad, layer.w.grad, layer.k * kit.tensor([1.0])]


CHANGES = {
    "assigned": lambda kit, layer: setattr(layer, "k", 0.9 * layer.k + 0.2),
    "in place": lambda kit, layer: layer.k.add_(kit.tensor([0.25])),
    "written": lambda kit, layer: write(kit, layer.k, 0.9 * layer.k + 0.2),
}
WAYS = [(change, holder) for change in CHANGES for holder in ("buffer", "tensor")] + [("assigned", "number")]


@pytest.mark.parametrize(("change", "holder"), WAYS)
@pytest.mark.parametrize("when", ["before use", "after use", "before the backward pass"])
def test_a_state_that_moves_gives_the_plain_calls_gradient(kit, change, holder, when):
    def move(layer, x=None):
        CHANGES[change](kit, layer)

    def results(call):
        if when == "before the backward pass":
            return two_calls(kit, stateful(kit, lambda *_: None, holder), call, move)
        return two_calls(kit, stateful(kit, move, holder, when == "before use"), call)

    assert_close(kit, results(accum.in_pieces), results(plain))


@pytest.mark.parametrize("written", [False, True])
def test_a_state_that_follows_the_rows_is_refused_and_left_alone(kit, written):
    def follow(layer, x):
        value = 0.9 * layer.k + x.detach().mean()
        write(kit, layer.k, value) if written else setattr(layer, "k", value)

    layer = stateful(kit, follow, first=False)
    with pytest.raises(accum.ConfigError, match="`k`, to a value that depends on its arguments"):
        accum.in_pieces(layer, *graph(kit), 5)
    assert kit.numpy(layer.k) == 1


def test_a_parameter_that_moves_is_refused_and_one_that_is_clamped_is_not(kit):
    layer = stateful(kit, lambda self, x: write(kit, self.w, self.w.detach() * 0.9), first=False)
    with pytest.raises(accum.ConfigError, match="changes one of its parameters"):
        accum.in_pieces(layer, *graph(kit), 5)
    assert kit.numpy(layer.w) == 0.5

    def clamped():
        return stateful(kit, lambda self, x: write(kit, self.w, self.w.detach().clip(max=0.25)))

    assert_close(kit, *([call(clamped(), *graph(kit), 5)] for call in (accum.in_pieces, plain)))


def test_a_value_outside_the_layer_that_changes_stops_the_backward_pass(kit):
    scale = [1.0]
    result = accum.in_pieces(module(kit, lambda self, x, e, i: x * scale[0]), *graph(kit), 5)
    scale[0] = 2.0
    with pytest.raises(Exception, match="another result when the backward pass"):  # Paddle wraps it
        result.sum().backward()


def test_paddles_batch_norm_that_never_uses_its_running_statistics(kit):
    if kit.name == "paddle":
        norm = kit.nn.BatchNorm1D(WIDTH, use_global_stats=False)
    else:
        norm = kit.nn.BatchNorm1d(WIDTH, track_running_stats=False)
    layer = module(kit, lambda self, x, e, i: self.norm(x), norm=norm)
    layer.eval()
    with pytest.raises(accum.ConfigError, match="holds a BatchNorm1"):
        accum.in_pieces(layer, *graph(kit, dtype="float32"), 5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_a_layer(kit, reentrant):
    home = "torch.utils.checkpoint" if kit.name == "torch" else "paddle.distributed.fleet.utils"
    checkpoint = getattr(importlib.import_module(home), "checkpoint" if kit.name == "torch" else "recompute")

    def layer(checkpoints):
        def forward(self, x, e, index):
            def inner(x, e):
                return (messages(kit, x, e, index) * self.w).tanh()

            return (checkpoint(inner, x, e, use_reentrant=reentrant) if checkpoints else inner(x, e)) * self.w

        return module(kit, forward, w=np.array([0.5]), k=1.0)

    assert_close(kit, two_calls(kit, layer(True), accum.in_pieces), two_calls(kit, layer(False), plain))
    calls, x = [], kit.param([1.0])
    checkpoint(lambda x: calls.append(1) or x * x, x * 1, use_reentrant=True).sum().backward()
    assert len(calls) == 2, "outside a piece, a checkpoint must recompute as before"
