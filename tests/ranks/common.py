"""Scenarios for both backends, at any number of ranks."""

import logging
import math
from unittest import mock

import numpy as np
import pytest
from engine import test_in_pieces, test_terms
from engine.potential import frames, potential
from engine.test_scaler import make_scaler, scale_of
from engine.test_windows import regression
from problems import Line, Run, batches, chunks, large_batch, mean_loss, module, net, pooled

import accum
from accum import buckets

from .tools import assert_same_on_all_ranks, bytes_sent, counting, shards, train_and_compare


def check_ragged_batches_with_a_remainder(kit):
    for how in ({}, {"as_tensor": True}, {"reduction": "sum"}):
        train_and_compare(kit, shards(kit, [11] * 3), acc_freq=4, how=how)


def check_layers_in_pieces_under_the_wrapper(kit):
    """With accum, then with the wrapper's own reduction. The ranks have different numbers of pieces."""
    Network = test_in_pieces.Network
    for accumulate in (True, False):
        ours, reference, total = Network(kit), Network(kit), 0
        for layer in ours.layers:
            kit.freeze(layer.unused)
        graphs = [Network(kit, seed + 1).index for seed in range(kit.size)]
        ours.index, optimizer = graphs[kit.rank], kit.sgd(ours.trained, 0.125)[0]
        model = test_in_pieces.module(
            kit, lambda _, size, net=ours: net.loss(accum.in_pieces, size), inner=ours.model
        )
        model = kit.wrap(model)
        if accumulate:
            with accum.Accumulator(model, optimizer).micro_step() as step:
                step.backward(model(2 + kit.rank))
        else:
            model(2 + kit.rank).backward()
            optimizer.step()
        for reference.index in graphs:
            total = total + reference.loss(test_in_pieces.plain, None)
        (total / kit.tensor(kit.size)).backward()
        kit.sgd(reference.trained, 0.125)[0].step()
        test_in_pieces.assert_close(kit, ours.trained, reference.trained)


def check_uneven_shards(kit):
    run = train_and_compare(kit, shards(kit, [5, 3, 0]))
    assert (run.acc.counters.updates, run.acc.counters.micro_steps) == (3, 8)
    train_and_compare(kit, shards(kit, [0, 7, 2]))
    assert train_and_compare(kit, shards(kit, [0, 0, 0])).acc.flush() is None


def check_random_layouts(kit):
    rng = np.random.default_rng(0)
    for _ in range(12):
        heads = [tuple(rng.choice(["a", "b", "c", "tied"], 2)) for _ in range(3)]
        data = shards(kit, rng.integers(0, 8, 3), heads)
        train_and_compare(kit, data, acc_freq=rng.integers(1, 5, 3).tolist(), clip=rng.choice([None, 0.5]))


def check_another_epoch_follows_flush(kit):
    epochs = [shards(kit, [5, 3, 1]), shards(kit, [1, 4, 6])]
    run = Run(kit, wrap=kit.wrap, acc_freq=2)
    for data in epochs:
        assert run.feed(data[kit.rank]).acc.flush() in (None, run.updates[-1])
    run.assert_equals(large_batch(kit, [w for data in epochs for w in pooled(data, [2] * kit.size)]))


def check_different_heads(kit):
    for heads in ([("a",), ("b",)], [("a",), ("c",)], [("b", "a", "a", "a")], [("tied",), ("force",)]):
        run = train_and_compare(kit, shards(kit, [6] * 3, heads), acc_freq=4)
        assert (kit.numpy(run.bare.never) == kit.numpy(net(kit).never)).all()
    train_and_compare(kit, shards(kit, [5] * 3, [("force",)]))


def check_small_buckets_and_large_tensors(kit):
    with mock.patch.multiple(buckets, ALONE=15, BUCKET=12):
        train_and_compare(kit, shards(kit, [5, 3, 4], [("a", "tied"), ("c",)]))
    with mock.patch.multiple(buckets, ALONE=1):
        train_and_compare(kit, shards(kit, [2, 3, 4], [("tied",), ("c", "b")]))


def check_huge_gradients_in_several_buckets_are_clipped(kit):
    def forward(model, g):
        return (model.p * g).sum() + (model.q * g).sum()

    with mock.patch.multiple(buckets, ALONE=3):
        model = module(kit, forward, "float32", p=[0], q=[0, 0, 0])
        wrapped = kit.wrap(model)
        acc = accum.Accumulator(wrapped, kit.sgd(model.parameters())[0], 3, max_grad_norm=1.0)
        with acc.micro_step() as step:
            step.backward(wrapped(3e25), weight=5)
        assert acc.flush().grad_norm == pytest.approx(6e25, rel=1e-6)
    assert [*kit.numpy(model.p), *kit.numpy(model.q)] == pytest.approx([-0.5] * 4, rel=1e-6)


def check_mixed_dtypes(kit):
    def forward(model, g):
        return (model.p * g).sum() + kit.cast((model.q * g).sum(), "float64") * float(kit.rank == 1)

    model = module(kit, forward, {"q": "float32"}, p=[0], q=[0])
    wrapped = kit.wrap(model)
    optimizers = [kit.sgd([param])[0] for param in (model.p, model.q)]  # Paddle's take one dtype each
    with accum.Accumulator(wrapped, optimizers).micro_step() as step:
        step.backward(wrapped(1 / 3 + kit.rank), weight=1 + kit.rank)
    total = sum(range(1, kit.size + 1))
    mean = sum((1 + r) * (1 / 3 + r) for r in range(kit.size)) / total
    assert kit.numpy(model.p) == pytest.approx([-mean], rel=1e-15, abs=0)
    assert kit.numpy(model.q) == pytest.approx([-2 * (4 / 3) / total], rel=1e-6)
    assert model.q.dtype == kit.tensor(0, "float32").dtype


def world(kit):
    return kit.dist.group.WORLD if kit.name == "torch" else kit.dist.get_group()


def check_half_precision_is_reduced_in_float32(kit):
    for dtype in ("bfloat16", "float16"):
        line = Line(kit, dtype=dtype, acc_freq=300, group=world(kit))
        for _ in range(300):
            update = line.push(1.25, weight=257)
        assert (line.applied, update.weight) == ([1.25], 300 * 257 * kit.size)


def collective(kit, divisor, calls=None):
    def allreduce(tensors):
        if calls is not None:
            calls.append(len(tensors))
        for tensor in tensors:
            kit.dist.all_reduce(tensor)
            tensor.div_(divisor) if kit.name == "torch" else tensor.scale_(1 / divisor)

    return allreduce


def check_a_summing_and_an_averaging_collective_agree(kit):
    for divisor in (1, kit.size):
        calls = []
        data = shards(kit, [5, 3, 2], [("a",), ("c",)])
        train_and_compare(kit, data, allreduce=collective(kit, divisor, calls))
        assert len(calls) == 1 + 3  # the probe, and one for each update
        line = Line(kit, allreduce=collective(kit, divisor))
        line.push(*[(4, 1), (0, 3), (7, 0)][kit.rank])
        assert line.applied == pytest.approx([1], abs=1e-15)


def check_a_collective_that_does_neither_is_refused(kit):
    def maximum(tensors):
        kit.dist.all_reduce(tensors[0], op=kit.dist.ReduceOp.MAX)

    for allreduce in (maximum, lambda tensors: None, collective(kit, 5)):
        with pytest.raises(accum.ConfigError, match="neither sums nor averages"):
            Line(kit, wrap=kit.wrap, allreduce=allreduce)


def check_a_subgroup(kit):
    members = list(range(kit.size))[-2:]
    group = kit.dist.new_group(members)
    if kit.rank in members:
        data = [batches([2, 3, 1], seed=0), batches([4], seed=1, heads=("c",))]
        place = members.index(kit.rank)
        run = Run(kit, net(kit, seed=place), acc_freq=2, group=group).finish(data[place])
        run.assert_equals(large_batch(kit, pooled(data, [2, 2])))  # from the first member's weights


def check_a_bare_model_warns_that_it_trains_alone(kit):
    with mock.patch.object(logging.getLogger("accum"), "warning") as warning:
        line = Line(kit)
    line.push(kit.rank)
    assert line.applied == [kit.rank] and "trains alone" in warning.call_args.args[0]


def check_collectives_are_only_at_the_boundary_and_do_not_grow(kit):
    at_boundary = []
    for acc_freq in (1, 3, 12):
        model = net(kit)
        model.register_buffer("mean", kit.tensor([0.0]))
        run = Run(kit, model, kit.wrap, acc_freq=acc_freq)
        for _ in range(2):
            with counting(kit) as calls:
                before = bytes_sent()
                run.feed(batches([2] * (acc_freq - 1)))
                assert (calls, bytes_sent()) == ([], before)
                run.feed(batches([2]))
            at_boundary.append((calls.count("all_reduce"), len(calls), bytes_sent() - before))
    assert len(set(at_boundary)) == 1 and at_boundary[0][:2] == (1, 2) and at_boundary[0][2] > 0, at_boundary
    unowned = Line(kit, wrap=kit.wrap)
    unowned.acc.close()
    with counting(kit) as calls:  # the wrapper's own reducer, which Python does not see, would be noticed
        loss, before = unowned.loss(1), bytes_sent()
        loss.backward()
    assert "all_reduce" not in calls and bytes_sent() > before


def check_validation_on_one_rank_with_and_without_paused(kit):
    data = shards(kit, [6] * 3)
    run = Run(kit, wrap=kit.wrap, acc_freq=4)
    for i, batch in enumerate(data[kit.rank]):
        run.feed([batch])
        if kit.rank == 0 and i % 2:
            with run.acc.paused():
                mean_loss(kit, run.model, batch).backward()
                kit.clear(run.optimizer, to_zero=True)
        elif kit.rank == 0:
            mean_loss(kit, run.model, batch)  # a forward that would arm the reducer
    run.finish().assert_equals(large_batch(kit, pooled(data, [4] * kit.size)))


def check_close_gives_the_wrapper_its_sync_back(kit):
    line = Line(kit, wrap=kit.wrap)
    line.push(1 + 2 * kit.rank)
    line.acc.close()
    line.loss(1 + 2 * kit.rank).backward()
    assert [line.position, kit.numpy(line.bare.p.grad)[0]] == pytest.approx([kit.size] * 2)


def check_buffers_stay_in_step(kit):
    def forward(model, x):
        model.seen = model.seen + 1.0 + kit.rank
        return (model.norm(x) * model.p).sum()

    model = module(kit, forward, "float32", p=[1, 2])
    model.norm = kit.batch_norm(2)
    model.register_buffer("seen", kit.tensor([0], "float32"))
    wrapped = kit.wrap(model)
    model.scratch = kit.tensor([0] * (1 + kit.rank))  # a plain attribute is each rank's own
    acc = accum.Accumulator(wrapped, kit.sgd(model.parameters(), 0.01)[0], acc_freq=2)
    with pytest.warns(UserWarning, match="BatchNorm"):
        for i in range(2 + 2 * kit.rank):
            with acc.micro_step() as step:
                step.backward(
                    wrapped(kit.tensor(np.random.default_rng(i + kit.rank).normal(size=(4, 2)), "float32"))
                )
    acc.flush()
    assert_same_on_all_ranks(kit, np.concatenate([kit.numpy(t).ravel() for t in model.state_dict().values()]))
    assert kit.numpy(model.seen) == [[2 + 4], [2 + 4 + 6]][kit.size - 2]  # rank 0's, then the next that runs


def check_all_ranks_decide_on_nonfinite_together(kit):
    mine = math.nan if kit.rank == 1 else 1
    line = Line(kit, wrap=kit.wrap)
    with pytest.raises(accum.NonFiniteError):
        line.push(mine)
    line.push(2)
    skipping, dropping = (Line(kit, wrap=kit.wrap, nonfinite=policy) for policy in ("skip", "drop"))
    skipping.push_all([mine, 2]), dropping.push_all([mine, 2])
    assert line.applied + skipping.applied + dropping.applied == pytest.approx([2, 2, 1, 2])
    assert line.acc.counters == skipping.acc.counters == accum.Counters(1, 1, 2 * kit.size, 2 * kit.size, 2)


def check_the_scaler_stays_in_step_on_a_rank_with_no_batch(kit):
    scaler = make_scaler(kit)
    line = Line(kit, wrap=kit.wrap, scaler=scaler)
    if kit.rank == 1:
        line.push(math.inf), line.push(3, 4096)
    line.acc.flush()
    assert (line.applied, scale_of(scaler)) == (pytest.approx([3]), 512)


def check_a_fault_on_one_rank_is_raised_on_all(kit):
    line = Line(kit, wrap=kit.wrap, acc_freq=2)
    with pytest.raises(accum.UsageError, match="rank 1: A tensor weight"):
        line.push(1), line.push(1, kit.tensor(-1 if kit.rank == 1 else 1))
    line.push(1)
    if kit.rank == 0:
        kit.clear(line.bare, to_zero=True)
    with pytest.raises(accum.UsageError, match=r"rank 0: .*cleared"):
        line.acc.flush()
    assert line.position == 0


def check_discard_on_one_rank(kit):
    line = Line(kit, wrap=kit.wrap, acc_freq=2)
    if kit.rank == 0:
        line.push(100)
        line.acc.discard()
    line.push_all([1, 3])
    assert line.applied == pytest.approx([2])


def check_state_loaded_on_one_rank_only_is_caught(kit):
    line = Line(kit, wrap=kit.wrap)
    fresh = line.acc.state_dict()
    line.push(1)
    if kit.rank == 1:
        line.acc.load_state_dict(fresh)
    with pytest.raises(accum.UsageError, match="every rank"):
        line.push(1)


def check_ranks_that_disagree_fail_together(kit):
    odd = kit.rank == 1
    for options, name in [
        ({"size": 3}, r"parameter shapes.*\[1\] float64 on rank 0, but \[3\] float64 on rank 1"),
        ({"max_grad_norm": 2}, "max_grad_norm: None on rank 0, but 2.0 on rank 1"),
        ({"nonfinite": "skip"}, "nonfinite"),
        ({"lr_scale": 2}, "lr_scale"),
        ({"overlap": True}, "overlap"),
        ({"scaler": make_scaler(kit)}, "having a scaler"),
    ]:
        with pytest.raises(accum.ConfigError, match=f"disagree on {name}"):
            Line(kit, group=world(kit), **(options if odd else {}))


def check_ranks_reach_a_budget_at_different_lengths(kit):
    data = [batches([[1] * 9, [6, 3, 3, 2], [4, 4]][r], seed=r) for r in range(kit.size)]
    own = [chunks(data[0], 6), [data[1][:1], data[1][1:3], data[1][3:]], [data[-1]]][: kit.size]
    windows = [[b for mine in own if i < len(mine) for b in mine[i]] for i in range(3)]
    Run(kit, wrap=kit.wrap, budget=6).finish(data[kit.rank]).assert_equals(large_batch(kit, windows))


def check_a_ramp_and_the_rates(kit):
    data = shards(kit, [21] * 3)
    windows = [[b for shard in data for b in shard[n * (n + 1) // 2 :][: n + 1]] for n in range(6)]
    expected = large_batch(kit, windows, schedule="multistep", lr=0.1)
    run = Run(kit, wrap=kit.wrap, schedule="multistep", acc_freq=lambda n: n + 1, lr_scale=2)
    run.finish(data[kit.rank]).assert_equals(expected)
    assert [u.lrs[0] for u in run.updates] == expected.rates


def check_the_noise_scale(kit):
    ratio = regression(kit, [8, 32], seed=kit.rank, windows=600, wrap=kit.wrap)
    assert_same_on_all_ranks(kit, [ratio])
    assert ratio == pytest.approx(1, abs=0.1)


def check_terms_on_uneven_ranks(kit):
    data = [chunks(frames([2, 9, 4, 1, 7, 3, 3][: 7 - 3 * r], r, [2] * (r == 1)), 2) for r in range(kit.size)]
    for options in ({}, {"allreduce": collective(kit, 1)}, {"scaler": make_scaler(kit)}):
        run = Run(kit, potential(kit), kit.wrap, acc_freq=2, max_grad_norm=0.5, **options)
        test_terms.feed(run, data[kit.rank], as_tensor="scaler" in options).finish()
        assert_same_on_all_ranks(kit, run.weights)
        test_terms.assert_equals(run, pooled(data, [2] * kit.size), 0.5)


def check_ranks_cut_their_batches_differently(kit):
    for options in ({}, {"overlap": True})[: 1 + (kit.name == "torch")]:
        line = Line(kit, wrap=kit.wrap, acc_freq=2, **options)
        for _ in range(4):
            with line.acc.micro_step() as step:
                step.backward_pieces(
                    lambda g, line=line: (line.loss(g) + 1.0 - line.loss(g).detach()).reshape([1]),
                    [2.0] * (1 + 2 * kit.rank),
                    lambda out: out.mean() if kit.rank == 1 else (out * out).mean().sqrt(),
                )
        assert line.applied == pytest.approx([2, 2])
