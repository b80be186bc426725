"""Any loss, in the memory of one piece."""

import collections
import math
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import Line, Run, chunks, module, weights

import accum

from .potential import counts, frames, one_batch_each, potential, terms
from .test_scaler import make_scaler
from .test_terms import SIZES, assert_equals


def encoder(kit, calls=None):
    def forward(model, x):
        (calls if calls is not None else []).append(len(x))
        return (x @ model.w).tanh()

    return module(kit, forward, w=np.random.default_rng(0).normal(size=(3, 2)), heat=[0.7], idle=[1.0])


def contrastive(model, out, y):
    scores = (out @ out.T * model.heat).exp()
    return (scores.sum(1).log() - (out * y).sum(1)).mean()


LOSSES = {
    "mean": lambda model, out, y: ((out - y) * (out - y)).mean(),
    "own parameter": lambda model, out, y: ((out * model.heat - y) * (out - y)).mean() + model.heat.sum(),
    "root": lambda model, out, y: ((out - y) * (out - y)).mean().sqrt(),
    "contrastive": contrastive,
    "needs real rows": lambda model, out, y: (out * y).sum() * (1 / bool((out.detach().abs() > 0).all())),
}
SUMS = ("mean", "own parameter")


def data(kit, rows, seed=0):
    rng = np.random.default_rng(seed)
    return kit.tensor(rng.normal(size=(rows, 3))), kit.tensor(rng.normal(size=(rows, 2)))


def split(x, size):
    return [x[i : i + size] for i in range(0, len(x), size)]


@given(
    name=st.sampled_from(list(LOSSES)),
    sizes=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4)), min_size=1, max_size=6),
    acc_freq=st.integers(1, 3),
    as_tensor=st.booleans(),
    scaled=st.booleans(),
)
def test_any_loss_is_that_of_the_joined_batch(kit, name, sizes, acc_freq, as_tensor, scaled):
    run = Run(kit, encoder(kit), acc_freq=acc_freq, scaler=make_scaler(kit) if scaled else None)
    plain = encoder(kit)
    optimizer, scheduler = kit.adamw(plain.parameters())
    for window in chunks(list(enumerate(sizes)), acc_freq):
        for seed, (rows, size) in window:
            x, y = data(kit, rows, seed)
            expected = LOSSES[name](plain, plain(x), y)
            (expected * (rows / sum(n for _, (n, _) in window))).backward()
            with run.acc.micro_step() as step:
                weight = kit.tensor(rows) if as_tensor else rows
                loss = step.backward_pieces(
                    run.model, split(x, size), lambda out, y=y: LOSSES[name](run.model, out, y), weight
                )
            assert loss.item() == pytest.approx(expected.item(), rel=1e-11) and not kit.has_graph(loss)
        optimizer.step(), scheduler.step(), kit.clear(optimizer)
    np.testing.assert_allclose(run.finish().weights, weights(kit, plain), rtol=0, atol=1e-12)
    assert run.acc.counters.micro_steps == len(sizes)


@pytest.mark.parametrize("name", LOSSES)
def test_a_sum_takes_one_pass_and_anything_else_two(kit, name):
    calls, (x, y) = [], data(kit, 10)
    run = Run(kit, encoder(kit, calls))
    with run.acc.micro_step() as step:
        step.backward_pieces(run.model, split(x, 4), lambda out: LOSSES[name](run.model, out, y))
    again = [] if name in SUMS else [4, 4] if name == "needs real rows" else [4, 4, 2]  # a graph may be left
    assert calls == [4, 4, 2, *again]


def test_one_pass_is_checked_on_every_batch(kit):
    """The loss is a sum until it meets its ceiling."""
    line, x = Line(kit, acc_freq=4), kit.tensor(np.ones((4, 1)))
    with kit.no_grad():
        line.bare.p.add_(kit.tensor([1.0]))
    for ceiling in (10.0, 10.0, 3.0, 10.0):
        with line.acc.micro_step() as step:
            step.backward_pieces(
                lambda x: x * line.bare.p, split(x, 2), lambda out, c=ceiling: out.sum().clip(max=c)
            )
    assert line.applied == [(4 + 4 + 0 + 4) / 4]


@pytest.mark.parametrize("by_terms", [False, True])
def test_forces_on_frames_of_mixed_size(kit, by_terms):
    data, calls = chunks(frames(SIZES, virials=[3]), 5), []
    run = Run(kit, potential(kit), acc_freq=2 if by_terms else 1)
    for batch in data:

        def loss(outputs, batch=batch):
            first, *rest = (found := terms(kit, outputs, batch)).values()
            return found if by_terms else sum(rest, first)

        def forward(piece):
            return calls.append(1) or run.model(piece["frames"])

        pieces = [{"frames": part, "atoms": counts(part)["force"]} for part in chunks(batch, 2)]
        calls.clear()
        with run.acc.micro_step() as step:
            step.backward_pieces(forward, pieces, loss, counts(batch) if by_terms else 1)
    assert len(calls) == len(pieces)  # once it has seen which size each output follows
    if by_terms:
        assert_equals(run.finish(), chunks(data, 2))
    else:
        np.testing.assert_allclose(run.weights, one_batch_each(kit, data)[0], rtol=0, atol=1e-12)


def test_tuples_nones_integers_and_one_tensor_twice(kit):
    Outputs = collections.namedtuple("Outputs", "a nothing again index unused")
    line, x = Line(kit), kit.tensor([[1], [2], [3]])

    def forward(x):
        out = x * line.bare.p
        return Outputs(out, None, out, kit.cast(x, "int64"), out * 5.0)

    def loss(out):
        assert out.nothing is None
        return (out.a + out.again * kit.cast(out.index, "float64")).sum()

    with line.acc.micro_step() as step:
        step.backward_pieces(forward, iter(split(x, 2)), loss)
    assert line.applied == [6 + 14]


@pytest.mark.filterwarnings("ignore:BatchNorm", "ignore:When training")
@pytest.mark.parametrize("name", ["mean", "root"])
def test_random_layers_repeat_and_running_statistics_move_once(kit, name):
    def outcome(use_accum):
        def forward(model, x):
            model.seen = model.seen + 1.0
            return kit.nn.functional.dropout(model.norm(x @ model.w), 0.5)

        def loss(out):
            model.seen = model.seen * 2.0
            return LOSSES[name](model, model.after(out), y)

        model = module(kit, forward, "float32", w=np.random.default_rng(0).normal(size=(3, 2)))
        model.norm, model.after = kit.batch_norm(2), kit.batch_norm(2) if name == "root" else lambda out: out
        model.register_buffer("seen", kit.tensor([0], "float32"))
        x, y = (kit.cast(t, "float32") for t in data(kit, 12))
        optimizer = kit.sgd([p for p in model.parameters() if kit.has_graph(p)])[0]
        kit.seed(3)
        if use_accum:
            acc = accum.Accumulator(model, optimizer)
        for _ in range(3):  # by the third batch it has given up on one pass for a root
            if use_accum:
                with acc.micro_step() as step:
                    step.backward_pieces(model, split(x, 4), loss)
            else:
                loss(kit.lib.concat([model(piece) for piece in split(x, 4)])).backward()
                optimizer.step(), kit.clear(optimizer)
        return np.concatenate(
            [kit.numpy(t).ravel() for t in (*model.state_dict().values(), kit.lib.rand([2]))]
        )

    np.testing.assert_allclose(outcome(True), outcome(False), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["mean", "root", "needs real rows"])
def test_one_graph_is_alive_at_a_time(kit, name):
    class Token:
        def __call__(self, grad):
            return grad

    run, alive, most, (x, y) = Run(kit, encoder(kit)), weakref.WeakSet(), [], data(kit, 8)

    def forward(x):
        most.append(len(alive))
        hidden = run.model(x)
        hidden.register_hook(token := Token())  # the graph holds it
        alive.add(token)
        return hidden * 1.0

    with run.acc.micro_step() as step:
        step.backward_pieces(forward, split(x, 2), lambda out: LOSSES[name](run.model, out, y))
    assert max(most) == 0 == len(alive)


def in_pieces(line, gs, weight=1):
    def forward(g):
        return line.kit.cast(line.bare.p, line.wide) * line.kit.tensor([g], line.wide)

    with line.acc.micro_step() as step:
        return step.backward_pieces(forward, gs, lambda out: out.mean(), weight)


def test_half_precision_pieces_are_summed_in_float32(kit):
    line = Line(kit, dtype="bfloat16", acc_freq=2)
    in_pieces(line, [1.25] * 512, 3), line.push(0.25)
    assert line.applied == [1]


@pytest.mark.parametrize("gs", [[1, math.nan], [math.nan]])
def test_drop_and_a_weight_of_0_leave_the_batch_out(kit, gs):
    line = Line(kit, acc_freq=4, nonfinite="drop")
    assert math.isnan(in_pieces(line, gs).item())
    line.push(2)
    assert in_pieces(line, [7, 9], 0).item() == 0
    in_pieces(line, gs)
    assert (line.applied, line.acc.counters) == ([2], accum.Counters(1, 0, 4, 1, 4))


@pytest.mark.parametrize("before", [0, 1])
def test_bad_pieces_leave_the_window_whole(kit, before):
    line, x = Line(kit, acc_freq=before + 1), kit.tensor([[1], [2]])
    line.push_all([2] * before)

    def good(x):
        return x * line.bare.p

    def total(out):
        return out.sum()

    for arguments, message in [
        ((good, [], total), "at least one piece"),
        ((good, [x], 1.0), "a function of the joined"),
        ((lambda x: good(x).sum(), [x, x], total), "a tensor without an axis"),
        ((lambda x: {"a": 1.5}, [x, x], total), "a float at 'a'"),
        ((good, [x, x.T], total), "cannot be joined"),
        ((good, [x, x], lambda out: out), r"loss has the shape \[4, 1\]"),
        ((good, [x, x], lambda out: out.sum().detach()), "no gradient"),
    ]:
        with pytest.raises(accum.UsageError, match=message), line.acc.micro_step() as step:
            step.backward_pieces(*arguments)
    line.push(2)
    assert line.applied == [2]


def test_an_error_in_the_loss_is_not_hidden_and_needs_discard(kit):
    line = Line(kit)
    with pytest.raises(ZeroDivisionError), line.acc.micro_step() as step:
        step.backward_pieces(lambda x: x * line.bare.p, [kit.tensor([1])] * 2, lambda out: 1 / 0)
    with pytest.raises(accum.UsageError, match="discard"):
        line.push(1)
    line.acc.discard()
    assert line.push(3).grad_norm == 3
