"""`backward_split`: pieces that accum chooses, in the memory that there is."""

import json
import sys
import weakref

import launch
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import Line, Run, chunks, module, weights

import accum

from .test_pieces import LOSSES, data, encoder, split


def one_batch(run, x, y, name="mean", forward=None):
    with run.acc.micro_step() as step:
        return step.backward_split(
            forward or (lambda at: run.model(x[at])),
            [1] * len(x),
            lambda out: LOSSES[name](run.model, out, y),
            len(x),
        )


@given(
    name=st.sampled_from(list(LOSSES)),
    batches=st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=6), min_size=1, max_size=4),
    acc_freq=st.integers(1, 3),
    max_size=st.sampled_from(["auto", None, 1, 5, 7.5]),
    fails_above=st.sampled_from([4, 9, 100]),
    fails_in_backward=st.booleans(),
)
def test_any_loss_in_any_memory_is_that_of_the_whole_batch(
    kit, name, batches, acc_freq, max_size, fails_above, fails_in_backward
):
    def no_memory(_=None):
        kit.lib.zeros([2**50])

    run, plain = Run(kit, encoder(kit), acc_freq=acc_freq, max_size=max_size), encoder(kit)
    optimizer, scheduler = kit.adamw(plain.parameters())
    for window in chunks(list(enumerate(batches)), acc_freq):
        for seed, sizes in window:
            (x, y), edges = data(kit, sum(sizes), seed), np.cumsum([0, *sizes]).tolist()

            def forward(at, x=x, edges=edges):
                out = run.model(x[edges[at.start] : edges[at.stop]])
                assert max_size in ("auto", None) or len(out) <= max_size or at.stop - at.start == 1
                if max_size is not None and len(out) > fails_above:
                    out.register_hook(no_memory) if fails_in_backward else no_memory()
                return out * 1.0

            expected = LOSSES[name](plain, plain(x), y)
            (expected * (len(x) / sum(sum(each) for _, each in window))).backward()
            with run.acc.micro_step() as step:
                loss = step.backward_split(
                    forward, sizes, lambda out, y=y: LOSSES[name](run.model, out, y), len(x)
                )
            assert loss.item() == pytest.approx(expected.item(), rel=1e-11) and not kit.has_graph(loss)
        optimizer.step(), scheduler.step(), kit.clear(optimizer)
    np.testing.assert_allclose(run.finish().weights, weights(kit, plain), rtol=0, atol=1e-12)
    assert run.acc.counters.micro_steps == len(batches)


def test_a_batch_that_fits_runs_whole_after_one_small_trial(kit):
    calls, (x, y) = [], data(kit, 10)
    run = Run(kit, encoder(kit, calls))
    for _ in range(3):
        one_batch(run, x, y)
    assert calls == [1, 10, 10, 10]


def test_the_limit_that_a_failure_has_taught_is_kept(kit, caplog):
    calls, (x, y) = [], data(kit, 8)
    run = Run(kit, encoder(kit), max_size=8)

    def forward(at):
        calls.append(at.stop - at.start)
        if calls[-1] > 2:
            raise RuntimeError("CUDA out of memory")
        return run.model(x[at])

    one_batch(run, x, y, forward=forward), one_batch(run, x, y, forward=forward)
    assert calls == [8, 4, *[2] * 8] and "going on with max_size 2" in caplog.text


@pytest.mark.filterwarnings("ignore:BatchNorm", "ignore:When training")
@pytest.mark.parametrize("most", [12, 6])
def test_trials_and_failures_leave_no_trace_in_generators_or_buffers(kit, most):
    def outcome(use_accum):
        def forward(model, x):
            model.seen = model.seen + 1.0
            out = kit.nn.functional.dropout(model.norm(x @ model.w), 0.5)
            if len(x) > most:
                raise MemoryError
            return out

        model = module(kit, forward, "float32", w=np.random.default_rng(0).normal(size=(3, 2)))
        model.norm = kit.batch_norm(2)
        model.register_buffer("seen", kit.tensor([0], "float32"))
        x, y = (kit.cast(t, "float32") for t in data(kit, 12))
        optimizer = kit.sgd([p for p in model.parameters() if kit.has_graph(p)])[0]
        kit.seed(3)
        if use_accum:
            with accum.Accumulator(model, optimizer).micro_step() as step:
                step.backward_split(lambda at: model(x[at]), [1] * 12, lambda out: LOSSES["mean"](0, out, y))
        else:
            LOSSES["mean"](0, kit.lib.concat([model(piece) for piece in split(x, most)]), y).backward()
            optimizer.step()
        return np.concatenate(
            [kit.numpy(t).ravel() for t in (*model.state_dict().values(), kit.lib.rand([2]))]
        )

    np.testing.assert_allclose(outcome(True), outcome(False), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("name", "told"), [("mean", 0), ("root", 1)])
def test_the_user_is_told_once_why_pieces_run_twice(kit, name, told, caplog):
    run = Run(kit, encoder(kit), max_size=3)
    for seed in range(6):
        one_batch(run, *data(kit, 8, seed), name)
    assert caplog.text.count("pieces run twice") == told == caplog.text.count("no sum or mean")


@pytest.mark.parametrize("max_size", ["auto", 4, None])
def test_what_cannot_fit_is_named_and_leaves_the_window_whole(kit, max_size):
    line = Line(kit, acc_freq=2, max_size=max_size)
    line.push(2)

    def forward(at):
        if at.start <= 1 < at.stop:
            raise MemoryError
        return line.bare.p * kit.tensor([5] * (at.stop - at.start))

    kind, text = (MemoryError, None) if max_size is None else (accum.AccumError, "Item 1 .* size 3, does not")
    with pytest.raises(kind, match=text), line.acc.micro_step() as step:
        step.backward_split(forward, [1, 3, 1], lambda out: out.sum())
    line.push(4)
    assert line.applied == [3]


def test_bad_sizes_and_limits_are_refused(kit):
    line = Line(kit)
    for sizes in ([], 3, [1, -1], [1, float("nan")], [[1], [2]], ["a"], None):
        with pytest.raises(accum.UsageError, match="a finite number >= 0"), line.acc.micro_step() as step:
            step.backward_split(lambda at: line.bare.p, sizes, lambda out: out.sum())
    with line.acc.micro_step() as step:
        step.backward_split(lambda at: line.bare.p * 3.0, kit.tensor([2]), lambda out: out.sum())
    assert line.applied == [3]
    for max_size in (0, "all", True, -1, float("inf")):
        with pytest.raises(accum.ConfigError, match="max_size"):
            Line(kit, max_size=max_size)


_HUNGRY = """
import json, os, resource, sys
import kits, numpy as np, problems, psutil
import accum

kit = kits.make(sys.argv[1])
model = problems.module(kit, lambda m, x: (x * m.w).tanh().exp().tanh().mean(1), w=np.full(2**18, 0.5))
x = kit.tensor(np.linspace(0, 1, 96)[:, None])  # whole, they take over a gigabyte
model(x[:1]).sum().backward()
given = psutil.Process().memory_info().rss // 2**20 + 300
os.environ["SLURM_MEM_PER_NODE"] = str(given)
with accum.Accumulator(model, kit.sgd(model.parameters())[0]).micro_step() as step:
    loss = step.backward_split(lambda at: model(x[at]), [1] * len(x), lambda out: out.mean())
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
print(json.dumps([given, peak, loss.item()]))
"""


@pytest.mark.slow
def test_auto_stays_under_a_limit_that_no_allocation_would_reveal(kit, tmp_path):
    output = launch.run([sys.executable, "-c", _HUNGRY, kit.name], tmp_path)[1]
    given, peak, loss = json.loads(output.splitlines()[-1])
    assert peak < given and "ran out of memory" not in output
    assert loss == pytest.approx(np.tanh(np.exp(np.tanh(0.5 * np.linspace(0, 1, 96)))).mean(), rel=1e-12)


@pytest.mark.parametrize(("max_size", "fails_above"), [("auto", 100), ("auto", 3), (4, 100), (None, 100)])
def test_forward_split_gives_outputs_and_forces_and_leaves_the_window(kit, max_size, fails_above):
    (x, y), rows = data(kit, 10), []
    run, undisturbed = (Run(kit, encoder(kit), acc_freq=2, max_size=max_size) for _ in range(2))

    def predict(at):
        inputs = x[at].detach()
        inputs.requires_grad_() if kit.name == "torch" else setattr(inputs, "stop_gradient", False)
        if len(inputs) > fails_above:
            kit.lib.zeros([2**50])
        rows.append(len(inputs))
        out = run.model(inputs)
        (out * out).sum().backward()  # which also reaches the weights
        return {"out": out, "force": -inputs.grad, "stress": None}

    for each in (run, undisturbed):
        one_batch(each, x, y)
    found = run.acc.forward_split(predict, [1] * 10)
    assert max(rows) <= (min(fails_above, 4) if max_size == 4 else fails_above)
    assert (rows[-1] == 10) == (max_size != 4 and fails_above > 10)
    fails_above = 100
    with run.acc.paused():
        expected = predict(slice(0, 10))
    assert found.keys() == expected.keys() and found.pop("stress") is None
    for name, value in found.items():
        assert not kit.has_graph(value)
        np.testing.assert_allclose(value.numpy(), expected[name].detach().numpy(), rtol=0, atol=1e-12)
    for each in (run, undisturbed):
        one_batch(each, x, y)
    assert run.acc.counters.updates == 1
    np.testing.assert_array_equal(weights(kit, run.model), weights(kit, undisturbed.model))


def test_forward_split_refuses_bad_calls(kit):
    run, (x, _) = Run(kit, encoder(kit)), data(kit, 4)
    for forward, sizes, text in (
        (x, [1] * 4, "takes a function"),
        (lambda at: run.model(x[at]), [], "sizes is"),
        (lambda at: run.model(x[at]).sum(), [1] * 4, "without an axis"),
    ):
        with pytest.raises(accum.UsageError, match=text):
            run.acc.forward_split(forward, sizes)
    run.acc.close()
    with pytest.raises(accum.UsageError, match=r"forward_split\(\) on an Accumulator that was closed"):
        run.acc.forward_split(lambda at: run.model(x[at]), [1] * 4)


def test_a_backward_pass_that_ran_out_of_memory_holds_nothing_at_the_next_try(torch_kit):
    """PyTorch's engine keeps the branches that it has yet to run."""
    (x, y), held, alive = data(torch_kit, 8), [], []
    run = Run(torch_kit, encoder(torch_kit), max_size=8)

    def run_out(_):
        raise RuntimeError("CUDA out of memory")

    def forward(at):
        alive.extend(each() is not None for each in held[:1])
        factor = torch_kit.lib.ones(())
        held.append(weakref.ref(factor))
        waiting, failing = run.model(x[at]) * factor, run.model(x[at])
        if at.stop - at.start == 8:
            failing.register_hook(run_out)
        return waiting + failing

    one_batch(run, x, y, forward=forward)
    assert alive and not any(alive)
