"""Scenarios for DDP's own reducer, FSDP2 and ZeRO."""

import math
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
from engine.test_scaler import make_scaler, scale_of
from problems import Line, Run, batches, large_batch, mean_loss, module, net, pooled

import accum
from accum import buckets

from .tools import assert_same_on_all_ranks, bytes_sent, shards, train_and_compare


def hooked(kit, calls, divisor=1, **options):
    def hook(_, bucket):
        calls.append(1)
        work = kit.dist.all_reduce(bucket.buffer().div_(divisor), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    def wrap(model):
        wrapper = kit.wrap(model, **options)
        wrapper.register_comm_hook(None, hook)
        return wrapper

    return wrap


def check_overlap(kit):
    heads = [("b", "a", "a"), ("c", "force")]
    for options in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}):
        for counts, acc_freq in (([7] * 3, 3), ([5, 2, 0], 2), ([3] * 3, 1)):
            data, wrap = shards(kit, counts, heads), partial(kit.wrap, **options)
            train_and_compare(kit, data, acc_freq, wrap=wrap, overlap=True, how={"as_tensor": acc_freq == 2})


def check_overlap_runs_a_hook_once_in_the_closing_backward(kit):
    for divisor in (1, kit.size):
        calls = []
        train_and_compare(kit, shards(kit, [7] * 3), 3, wrap=hooked(kit, calls, divisor), overlap=True)
        assert len(calls) == 1 + 3  # the probe, two windows and the remainder
        line = Line(kit, wrap=hooked(kit, calls, divisor), acc_freq=2, overlap=True)
        for _ in range(3):
            calls.clear()
            before = bytes_sent()
            line.push(1)
            assert bytes_sent() == before
            with line.acc.micro_step() as step:
                step.backward(line.loss(3))
                assert calls == [1]
        assert line.applied == pytest.approx([2] * 3)


def check_overlap_with_weight_zero_a_budget_and_a_scaler(kit):
    line = Line(kit, wrap=kit.wrap, budget=10, overlap=True, scaler=make_scaler(kit))
    if kit.rank == 0:
        line.push(math.nan, 0, last=True)
    else:
        line.push(4, 1), line.push(0, 15)
    assert line.applied == pytest.approx([0.25])


def check_a_hook_needs_overlap(kit):
    with pytest.raises(accum.ConfigError, match="overlap=True"):
        Line(kit, wrap=hooked(kit, []))
    with pytest.raises(accum.ConfigError, match="hook neither sums nor averages"):
        Line(kit, wrap=hooked(kit, [], divisor=7), overlap=True)
    line = Line(kit, wrap=kit.wrap)
    line.model.register_comm_hook(None, lambda _, bucket: None)
    with pytest.raises(accum.UsageError, match="overlap=True"):
        line.push(1)


def check_overlap_refuses_what_it_cannot_reduce(kit):
    with pytest.raises(accum.ConfigError, match="half precision"):
        Line(kit, dtype="bfloat16", wrap=kit.wrap, overlap=True)
    line = Line(kit, wrap=kit.wrap, overlap=True)
    line.loss(1)
    with kit.no_grad():
        line.loss(1)
    with pytest.raises(accum.UsageError, match="paused"):
        line.push(1)


def check_static_graph_and_tensor_parallelism_are_refused(kit):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    with pytest.raises(accum.ConfigError, match="static_graph"):
        Line(kit, wrap=partial(kit.wrap, static_graph=True))
    model = parallelize_module(kit.nn.Linear(6, 6), init_device_mesh("cpu", (kit.size,)), ColwiseParallel())
    with pytest.raises(accum.ConfigError, match="Tensor parallelism"):
        accum.Accumulator(model, kit.sgd(model.parameters())[0])


def check_a_compiled_wrapper(kit):
    train_and_compare(kit, shards(kit, [5, 3, 4]), wrap=lambda model: kit.compile(kit.wrap(model)))


def check_channels_last_with_a_fused_optimizer(kit):
    torch = kit.lib

    def trained(use_accum):
        torch.manual_seed(0)
        model = torch.nn.Conv2d(3, 4, 2).double().to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        x = torch.randn(kit.size, 3, 4, 4).double()
        if use_accum:
            with accum.Accumulator(model, optimizer, group=kit.dist.group.WORLD).micro_step() as step:
                step.backward(model(x[kit.rank, None]).square().mean())
        else:
            model(x).square().mean().backward()
            optimizer.step()
        return kit.numpy(model.weight)

    for alone in (buckets.ALONE, 1):
        with mock.patch.object(buckets, "ALONE", alone):
            np.testing.assert_allclose(trained(True), trained(False), rtol=0, atol=1e-12)


def check_zero_redundancy_optimizer(kit):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    data, model = shards(kit, [5, 3, 4], [("a",), ("c", "b")]), net(kit)
    wrapper = kit.wrap(model)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), kit.lib.optim.AdamW, lr=0.025, weight_decay=0.125, betas=(0.875, 0.9375)
    )
    scheduler = kit.lib.optim.lr_scheduler.ExponentialLR(optimizer, 0.75)
    run = Run(kit, group=kit.dist.group.WORLD)
    run.bare, run.model = model, wrapper
    run.acc = accum.Accumulator(
        wrapper,
        optimizer,
        2,
        scheduler=scheduler,
        max_grad_norm=0.5,
        lr_scale=2,
        on_update=run.updates.append,
    )
    run.feed(batches([9])).acc.discard()
    run.finish(data[kit.rank]).assert_equals(large_batch(kit, pooled(data, [2] * kit.size), 0.5))
    with pytest.raises(accum.UsageError):
        optimizer.optim.step()


def shard(model, **options):
    from torch.distributed.fsdp import fully_shard

    if not hasattr(sys.modules["torch.cpu"].Stream, "record_event"):
        pytest.skip("this PyTorch cannot run FSDP2 on the CPU")
    return fully_shard(model, **options)


def untied(kit):
    model = net(kit)
    del model.twin
    return model


def check_fsdp2(kit):
    data = shards(kit, [8] * 3, [("a", "c", "c", "force")])
    expected = large_batch(kit, pooled(data, [3] * kit.size), 0.5)
    for reshard, how in ((True, {}), (False, {"as_tensor": True, "reduction": "sum"})):
        run = Run(kit, shard(untied(kit), reshard_after_forward=reshard), acc_freq=3, max_grad_norm=0.5)
        run.model.set_requires_gradient_sync(False)
        run.feed(batches([9, 9])).acc.discard()
        with pytest.raises(ZeroDivisionError), run.acc.micro_step() as step:
            step.backward(kit.failing(mean_loss(kit, run.model, data[0][0])))
        run.acc.discard()
        run.feed(data[kit.rank][:4], **how)
        state = run.acc.state_dict()
        run.feed(batches([9])).acc.load_state_dict(state)
        run.feed(data[kit.rank][4:], **how)
        with run.acc.paused():
            mean_loss(kit, run.model, data[0][0])
        run.finish()
        with kit.no_grad():
            loss = mean_loss(kit, run.model, data[0][0]).item()
        run.model.reshard()
        run.assert_equals(expected)
        assert_same_on_all_ranks(kit, [loss])
        with kit.no_grad():
            assert mean_loss(kit, run.model, data[0][0]).item() == loss  # the first saw no stale weights


def check_fsdp2_with_a_scaler_and_an_extreme_norm(kit):
    scaler = make_scaler(kit)
    line = Line(kit, 4, "float32", shard, scaler=scaler, max_grad_norm=1)
    line.push([0, math.inf if kit.rank else 0, 0, 0], 4096)
    update = line.push([3e25, 0, 0, 4e25], 4096 * (kit.rank != 1))
    assert (scale_of(scaler), update.grad_norm) == (512, pytest.approx(5e25))
    assert line.seen == [pytest.approx([0.6, 0, 0, 0.8])]


def check_fsdp2_noise_scale(kit):
    # The first micro-step of all ranks has the gradient (3, 4, 0), and the window 0.8 times that.
    line = Line(kit, 3, wrap=shard, acc_freq=2, noise_scale=True)
    line.push([3, 4, 0])
    assert line.push([1.8, 2.4, 0]).noise_scale == pytest.approx(kit.size * 18 / 7)


def check_fsdp2_states_its_limits(kit):
    for options in ({"overlap": True}, {"budget": 3}, {"nonfinite": "drop"}):
        with pytest.raises(accum.ConfigError, match="FSDP2"):
            Line(kit, 4, wrap=shard, **options)
    with pytest.raises(accum.UsageError, match="needs a backward"), Line(kit, 4, wrap=shard).acc.micro_step():
        pass
    # Heads of one size, in another order on each rank, would be mixed without a word.
    model = shard(module(kit, lambda m, head: getattr(m, head).sum(), a=np.zeros(6), b=np.zeros(6)))
    acc = accum.Accumulator(model, kit.sgd(model.parameters())[0], acc_freq=2)
    with pytest.raises(accum.UsageError, match="same parameters"):
        for head in "ab" if kit.rank else "ba":
            with acc.micro_step() as step:
                step.backward(model(head))


def refused(line, message, call):
    with pytest.raises(accum.UsageError, match=message), line.acc.micro_step() as step:
        call(step)


def check_overlap_refuses_terms_and_reentrant_checkpointing_before_any_gradient_changes(kit):
    from torch.utils.checkpoint import checkpoint

    def checkpointed(reentrant):
        return checkpoint(line.model, kit.tensor(3).requires_grad_(), use_reentrant=reentrant)

    line = Line(kit, wrap=kit.wrap, acc_freq=2, overlap=True)
    line.push(1)
    refused(line, "overlap=True.*terms", lambda step: step.backward({"a": line.loss(9)}))
    refused(line, "Reentrant activation checkpointing", lambda step: step.backward(checkpointed(True)))
    with line.acc.micro_step() as step:
        step.backward(checkpointed(False))
    assert line.applied == pytest.approx([2])


def check_fsdp2_refuses_terms_and_pieces_before_any_gradient_changes(kit):
    line = Line(kit, 4, wrap=shard, acc_freq=2)
    line.push(1)
    refused(line, "FSDP2.*terms", lambda step: step.backward({"a": kit.tensor(1).requires_grad_()}))
    refused(line, "FSDP2.*backward_pieces", lambda step: step.backward_pieces(abs, [1], abs))
    line.push(3)
    assert line.applied == pytest.approx([2])


def check_fsdp2_sees_the_pass_of_the_plain_loop(kit):
    line, seen = Line(kit, 4, wrap=shard, acc_freq=3), []
    for _ in range(3):
        with line.acc.micro_step() as step:
            loss = line.loss(1)
            loss.register_hook(lambda grad: seen.append(grad.item()))
            step.backward(loss, 5)
    assert seen == [1 / 3] * 3
