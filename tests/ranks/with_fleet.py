"""Scenarios that need `fleet.init`, which is reliable at two ranks only."""

from unittest import mock

import pytest
from problems import Run, large_batch, net, pooled

import accum

from .tools import counting, shards, train_and_compare


def check_hcg_as_the_group(kit):
    hcg = kit.dist.fleet.get_hybrid_communicate_group()
    train_and_compare(kit, shards(kit, [5, 3], [("a",), ("b",)]), wrap=lambda model: model, group=hcg)


def check_distributed_model_and_optimizer_reduce_once(kit):
    fleet, data = kit.dist.fleet, shards(kit, [4, 4], [("a",), ("c",)])
    run = Run(kit, wrap=fleet.distributed_model)
    optimizer = fleet.distributed_optimizer(run.optimizer)
    run.acc = accum.Accumulator(
        run.model, optimizer, 2, scheduler=run.scheduler, max_grad_norm=0.5, on_update=run.updates.append
    )
    with counting(kit) as calls:
        run.feed(data[kit.rank])
    assert calls == ["all_reduce"] * 2
    run.assert_equals(large_batch(kit, pooled(data, [2, 2]), 0.5))
    for call in (optimizer.step, run.optimizer.step):
        with pytest.raises(accum.UsageError):
            call()


def check_the_inner_clip_is_seen_through_fleets_optimizer(kit):
    model = net(kit)
    inner = kit.lib.optimizer.SGD(parameters=model.parameters(), grad_clip=kit.nn.ClipGradByGlobalNorm(1.0))
    with pytest.raises(accum.ConfigError, match="grad_clip"):
        accum.Accumulator(model, kit.dist.fleet.distributed_optimizer(inner), max_grad_norm=1)


def check_hybrid_layouts_are_refused(kit):
    from paddle.distributed.fleet.meta_parallel import PipelineLayer

    hcg = kit.dist.fleet.get_hybrid_communicate_group()
    for part, name in (
        ("pipe", "Pipeline"),
        ("model", "Tensor"),
        ("sharding", "Sharding"),
        ("sep", "Segment"),
    ):
        degree = mock.patch.object(hcg, f"get_{part}_parallel_world_size", lambda: 2)
        with degree, pytest.raises(accum.ConfigError, match=name):
            Run(kit, group=hcg)
    stages = PipelineLayer.__new__(PipelineLayer)  # its constructor needs a GPU
    kit.base.__init__(stages)
    with pytest.raises(accum.ConfigError, match="Pipeline"):
        Run(kit, wrap=lambda _: stages)
