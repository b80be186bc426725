"""The wire and the pooling of windows, with ranks joined in memory."""

import math
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import Line, Run, batches, large_batch, mean_loss, module, pooled

import accum
from accum import buckets
from accum.ranks.wire import Message

from .in_memory import World
from .test_scaler import make_scaler


@given(
    rows=st.lists(
        st.tuples(st.floats(), st.floats(), st.lists(st.booleans(), min_size=5, max_size=5)),
        min_size=1,
        max_size=7,
    ),
    average=st.booleans(),
)
def test_the_wire_carries_any_float64_exactly(kit, rows, average):
    def work(rank):
        backend = Line(kit).acc._backend
        number, unread, flags = rows[rank]
        message = Message(backend.model.link, [number, backend.scalars.of(kit.tensor(unread))], flags)
        backend.model.link.allreduce([tensor := message.encode()])
        return message.decode(tensor, len(rows) if average else 1)

    for values, flags in World(kit, len(rows), average).run(work):
        np.testing.assert_array_equal(values, [row[:2] for row in rows])
        assert flags == np.any([row[2] for row in rows], axis=0).tolist()


@given(
    ranks=st.lists(
        st.tuples(st.lists(st.integers(1, 40), max_size=5), st.integers(1, 3), st.sampled_from("abc")),
        min_size=2,
        max_size=5,
    ),
    average=st.booleans(),
    as_tensor=st.booleans(),
    small_buckets=st.booleans(),
)
def test_any_ranks_give_the_large_batch(kit, ranks, average, as_tensor, small_buckets):
    data = [batches(sizes, seed=r, heads=(head, "a")) for r, (sizes, _, head) in enumerate(ranks)]
    lengths = [length for _, length, _ in ranks]

    def work(rank):
        return Run(kit, acc_freq=lengths[rank], max_grad_norm=0.5).finish(data[rank], as_tensor=as_tensor)

    with mock.patch.multiple(
        buckets, **({"ALONE": 15, "BUCKET": 12} if small_buckets else {"ALONE": buckets.ALONE})
    ):
        runs = World(kit, len(ranks), average).run(work)
    runs[0].assert_equals(large_batch(kit, pooled(data, lengths), 0.5))
    assert all((run.weights == runs[0].weights).all() and run.updates == runs[0].updates for run in runs)


@pytest.mark.parametrize("alone", [1, 100])
def test_a_rank_whose_tensor_weight_is_0_adds_nothing(kit, alone):
    def work(rank):
        model, seen = module(kit, lambda m: m.q.sum() * math.nan if rank else m.p.sum(), p=[0], q=[0]), []
        acc = accum.Accumulator(
            model, kit.sgd(model.parameters())[0], on_update=lambda _: seen.append(model.q.grad)
        )
        with acc.micro_step() as step:
            step.backward(model(), kit.tensor(0 if rank else 3))
        return kit.numpy(model.p).item(), seen

    with mock.patch.object(buckets, "ALONE", alone):
        assert World(kit, 2).run(work) == [(-1, [None])] * 2


def test_ranks_may_notice_unfrozen_parameters_in_different_orders(kit):
    def work(rank):
        model = module(kit, lambda m: m.a.sum() + 2.0 * m.b.sum() + 4.0 * m.c.sum(), a=[0], b=[0], c=[0])
        kit.freeze(model.b), kit.freeze(model.c)
        acc = accum.Accumulator(model, kit.sgd(model.parameters())[0], acc_freq=2)
        for param in (model.b, model.c) if rank else (model.c, model.b):
            kit.freeze(param, False)
            with acc.micro_step() as step:
                step.backward(model())
        return [kit.numpy(p).item() for p in model.parameters()]

    assert World(kit, 2).run(work) == [[-1, -1.5, -3]] * 2


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("how", ["number", "tensor", "terms", "scaler"])
def test_an_update_reads_the_device_once_alone_and_twice_on_several_ranks(kit, how, ranks, monkeypatch):
    reads = []

    def spy(real):
        def method(*arguments, **options):
            reads.append(sys._getframe(1).f_globals["__name__"].startswith("accum."))
            return real(*arguments, **options)

        return method

    def work(rank):
        scaler = make_scaler(kit) if how == "scaler" else None
        run = Run(kit, acc_freq=20, max_grad_norm=0.5, noise_scale=True, scaler=scaler)
        for batch in batches([2, 3] * 20, rank):
            with run.acc.micro_step() as step:
                loss, weight = mean_loss(kit, run.model, batch), len(batch.x)
                weight = weight if how == "number" else kit.tensor(weight)
                step.backward(*(({"a": loss, "b": loss * 2.0}, weight) if how == "terms" else (loss, weight)))

    for name in ("item", "numpy", "tolist", "__float__", "__bool__"):
        monkeypatch.setattr(kit.lib.Tensor, name, spy(getattr(kit.lib.Tensor, name)))
    with mock.patch.multiple(buckets, ALONE=10, BUCKET=8):
        World(kit, ranks).run(work) if ranks > 1 else work(0)
    probe, learning_names = 1, how == "terms"
    assert sum(reads) == (2 if ranks == 1 else ranks * (probe + learning_names + 2 * 2))


@pytest.mark.parametrize("named", [False, True])
def test_sparse_gradients_on_every_rank_are_refused_on_every_rank(kit, named):
    def work(_):
        model = module(kit, lambda m: kit.sparse_lookup(m.p).sum(), p=np.ones((4, 2)))
        acc = accum.Accumulator(model, kit.sgd(model.parameters())[0])
        with pytest.raises(accum.UsageError, match="Sparse"), acc.micro_step() as step:
            step.backward({"a": model()} if named else model())
        return kit.numpy(model.p).sum()

    assert World(kit, 2).run(work) == [8, 8]
