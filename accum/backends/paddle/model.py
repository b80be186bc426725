"""A Paddle model, bare or under DataParallel or fleet."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import paddle
import paddle.distributed as dist

from ...errors import ConfigError
from ..base import Link, Tensor
from .gradients import PaddleGradients
from .link import PaddleLink, is_hcg
from .optimizers import PaddleOptimizers

_LAYOUTS = {
    "PipelineLayer": "Pipeline parallelism",
    "PipelineParallel": "Pipeline parallelism",
    "TensorParallel": "Tensor parallelism",
    "SegmentParallel": "Segment (sep) parallelism",
    "ShardingParallel": "Sharding",
    "GroupShardedStage2": "Sharding (group_sharded_parallel)",
    "GroupShardedStage3": "Sharding (group_sharded_parallel)",
    "GroupShardedOptimizerStage2": "Sharding (group_sharded_parallel)",
    "DygraphShardingOptimizer": "Sharding",
    "DygraphShardingOptimizerV2": "Sharding",
    "MixPrecisionLayer": "main_grad (MixPrecisionLayer)",
    "MixPrecisionOptimizer": "main_grad (MixPrecisionOptimizer)",
}
_DEGREES = {
    "get_pipe_parallel_world_size": "Pipeline parallelism",
    "get_model_parallel_world_size": "Tensor parallelism",
    "get_sharding_parallel_world_size": "Sharding",
    "get_sep_parallel_world_size": "Segment (sep) parallelism",
}
_NO_OVERLAP = "overlap=True needs PyTorch's DDP. On Paddle, leave it out."
_UNSUPPORTED = "{} is not supported; accum on Paddle needs plain data parallelism."


def _refuse_layouts(objects: Sequence[Any], hcgs: Sequence[Any]) -> None:
    found = [_LAYOUTS[c.__name__] for o in objects for c in type(o).__mro__ if c.__name__ in _LAYOUTS]
    found += [name for hcg in hcgs for getter, name in _DEGREES.items() if getattr(hcg, getter)() > 1]
    if found:
        raise ConfigError(_UNSUPPORTED.format(found[0]))


class PaddleModel:
    sharded = False

    def __init__(
        self,
        model: Any,
        optimizers: PaddleOptimizers,
        gradients: PaddleGradients,
        group: Any,
        distributed: bool,
    ) -> None:
        self._gradients = gradients
        self.world_size: int = dist.get_world_size()
        hcgs = [group] if is_hcg(group) else []
        hcgs += [o._hcg for o in optimizers.guarded if "_hcg" in getattr(o, "__dict__", ())]
        self._layers = model.sublayers(include_self=True)
        _refuse_layouts([*self._layers, *optimizers.guarded], hcgs)
        self._wrappers = [m for m in self._layers if isinstance(m, paddle.DataParallel)]
        # Any tensor that is assigned to a layer becomes a buffer, but not a persistable one.
        self._buffer_slots = [
            (layer, name)
            for layer in self._layers
            for name in layer._buffers
            if name not in layer._non_persistable_buffer_names_set
        ]
        # Paddle keeps BatchNorm's running statistics as frozen parameters.
        self.statistics = [t for norm in self.batch_norms() for t in (norm._mean, norm._variance)]
        if group is None and self.world_size > 1:
            group = next(iter(hcgs + [w.group for w in self._wrappers]), None)
            if group is None and distributed and dist.is_initialized():
                group = dist.get_group()
        self.link: Link | None = None if group is None else PaddleLink(group, gradients)

    def refusals(self, overlap: bool) -> Iterator[str]:
        if overlap:
            yield _NO_OVERLAP
        for param in self._gradients.params:
            if getattr(param, "is_distributed", False) or param.is_dist():
                yield _UNSUPPORTED.format("Tensor or auto parallelism")
            if getattr(param, "no_sync", False):
                yield _UNSUPPORTED.format("Expert parallelism (a parameter marked no_sync)")

    def reducer(self) -> NoReturn:
        raise ConfigError(_NO_OVERLAP)

    def attach(self) -> None:
        # Any forward outside no_sync, validation included, arms Paddle's reducer, and nothing disarms it.
        # So the wrapper's sync stays off for as long as an accumulator holds it.
        for wrapper in self._wrappers:
            vars(wrapper).setdefault("_accum_holders", set()).add(id(self))
            wrapper.grad_need_sync = False

    def detach(self) -> None:
        for wrapper in self._wrappers:
            wrapper._accum_holders.discard(id(self))
            wrapper.grad_need_sync = not wrapper._accum_holders

    def no_sync(self) -> None:
        """The sync is off already."""

    def prepare(self) -> None:
        """Nothing can have armed the reducer."""

    def recover(self) -> None:
        """An unarmed reducer keeps no state."""

    def updating(self) -> None:
        """Paddle keeps no copies."""

    def buffers(self) -> list[Tensor]:
        found = (layer._buffers[name] for layer, name in self._buffer_slots)
        return [b for b in found if b is not None] + self.statistics

    def batch_norms(self) -> list[Any]:
        return [m for m in self._layers if {"_mean", "_variance"} <= m._parameters.keys()]

    def has_sparse_layer(self) -> bool:
        return any(isinstance(layer, paddle.nn.Embedding) and layer._sparse for layer in self._layers)
