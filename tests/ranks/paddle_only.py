"""Scenarios for fleet's fused collective."""

from unittest import mock

import pytest
from problems import Line

import accum

from .tools import shards, train_and_compare


def check_fleets_collective_runs_once_an_update(kit):
    from paddle.distributed.fleet.utils import hybrid_parallel_util as util

    line = Line(kit, wrap=kit.wrap, acc_freq=3)
    with mock.patch.object(util, "fused_allreduce_gradients", wraps=util.fused_allreduce_gradients) as fused:
        line.push_all([1, 1, 1])
    assert (line.applied, fused.call_count) == (pytest.approx([1]), 1)


def check_fleets_collective_when_it_sums(kit):
    from paddle.distributed.fleet.utils import hybrid_parallel_util as util

    def summing(params, hcg):  # what it does in align mode
        util.fused_allreduce_gradients_with_group(params, None, scale=1.0)

    with mock.patch.object(util, "fused_allreduce_gradients", summing):
        train_and_compare(kit, shards(kit, [5, 3, 1]))


def check_a_collective_that_leaves_its_result_in_new_memory(kit):
    def allreduce(tensors):
        for tensor in tensors:
            result = tensor.clone()
            kit.dist.all_reduce(result)
            result._share_buffer_to(tensor)

    train_and_compare(kit, shards(kit, [5, 3, 1], [("a",), ("c",)]), allreduce=allreduce)


def check_expert_and_tensor_parallel_parameters_are_refused(kit):
    for flag, name in (("no_sync", "Expert"), ("is_distributed", "Tensor")):
        with pytest.raises(accum.ConfigError, match=f"{name}.*parallelism"):
            Line(kit, wrap=lambda model, flag=flag: setattr(model.p, flag, True) or model)
