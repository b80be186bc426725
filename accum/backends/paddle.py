"""The PaddlePaddle adapter: one model, bare or under DataParallel or fleet, and its optimizers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.optimizer.lr import LRScheduler

from ..errors import ConfigError
from .base import Link, Reducer, Scalar, Tensor
from .paddle_grads import PaddleGradients
from .paddle_ranks import PaddleLink, is_hcg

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
_UNSUPPORTED = "{} is not supported; accum on Paddle needs plain data parallelism."


def _refuse_layouts(objects: Sequence[Any], hcgs: Sequence[Any]) -> None:
    found = [_LAYOUTS[c.__name__] for o in objects for c in type(o).__mro__ if c.__name__ in _LAYOUTS]
    found += [name for hcg in hcgs for getter, name in _DEGREES.items() if getattr(hcg, getter)() > 1]
    if found:
        raise ConfigError(_UNSUPPORTED.format(found[0]))


def _groups(optimizer: Any) -> list[dict[str, Any]]:
    groups = optimizer._param_groups
    return groups if groups and isinstance(groups[0], dict) else [{"params": groups or []}]


class _StandIn:
    """An optimizer of one parameter that does nothing, through which a scaler learns of an overflow."""

    def __init__(self, grad: Tensor) -> None:
        self._param_groups = [{"params": [self]}]
        self._grad = grad

    def _grad_ivar(self) -> Tensor:
        return self._grad

    def step(self) -> None:
        """There is nothing to update."""


class PaddleBackend(PaddleGradients):
    name = "paddle"
    sharded = False
    step_methods: tuple[str, ...] = ("step", "minimize")
    clear_methods: tuple[str, ...] = ("clear_grad", "clear_gradients")

    def __init__(self, model: Any, optimizers: list[Any], group: Any, distributed: bool) -> None:
        super().__init__()
        self.optimizers, self.guarded = [], []
        hcgs = [group] if is_hcg(group) else []
        for optimizer in optimizers:
            # fleet's wrapper is no Optimizer, and its step() can reduce a second time.
            while "_inner_opt" in getattr(optimizer, "__dict__", ()):
                self.guarded.append(optimizer)
                hcgs += [optimizer._hcg] if "_hcg" in vars(optimizer) else []
                optimizer = optimizer._inner_opt
            self.guarded.append(optimizer)
            self.optimizers.append(optimizer)
        self._layers = model.sublayers(include_self=True)
        _refuse_layouts([*self._layers, *self.guarded], hcgs)
        for optimizer in self.optimizers:
            if not isinstance(optimizer, paddle.optimizer.Optimizer):
                raise ConfigError(
                    f"The model is Paddle's but the optimizer is a {type(optimizer).__name__}; "
                    "pass a paddle.optimizer.Optimizer."
                )
        self._wrappers = [m for m in self._layers if isinstance(m, paddle.DataParallel)]
        # Any tensor that is assigned to a layer becomes a buffer, but not a persistable one.
        self._buffer_slots = [
            (layer, name)
            for layer in self._layers
            for name in layer._buffers
            if name not in layer._non_persistable_buffer_names_set
        ]
        # Paddle keeps BatchNorm's running statistics as frozen parameters.
        self._statistics = [t for norm in self.batch_norms() for t in (norm._mean, norm._variance)]
        if group is None and self.world_size() > 1:
            group = next(iter(hcgs + [w.group for w in self._wrappers]), None)
            if group is None and distributed and dist.is_initialized():
                group = dist.get_group()
        self.link: Link | None = None if group is None else PaddleLink(group, self)

    def world_size(self) -> int:
        return dist.get_world_size()

    def refusal(self, overlap: bool, clips: bool, schedulers: Sequence[Any]) -> str | None:
        return next(self._refusals(overlap, clips, schedulers), None)

    def _refusals(self, overlap: bool, clips: bool, schedulers: Sequence[Any]) -> Iterator[str]:
        if overlap:
            yield "overlap=True needs PyTorch's DDP. On Paddle, leave it out."
        for layer in self._layers:
            if isinstance(layer, paddle.nn.Embedding) and layer._sparse:
                yield "Sparse gradients are not supported; build the embedding with sparse=False."
        for param in self.params:
            if getattr(param, "is_distributed", False) or param.is_dist():
                yield _UNSUPPORTED.format("Tensor or auto parallelism")
            if getattr(param, "no_sync", False):
                yield _UNSUPPORTED.format("Expert parallelism (a parameter marked no_sync)")
        for optimizer in self.optimizers:
            if clips and (optimizer._grad_clip or any(g.get("grad_clip") for g in _groups(optimizer))):
                yield "Both max_grad_norm and the optimizer's grad_clip are set; keep one of them."
        for scheduler in schedulers:
            if isinstance(scheduler, LRScheduler) and all(
                scheduler is not o._learning_rate for o in self.optimizers
            ):
                yield f"No optimizer reads the {type(scheduler).__name__}; make it the `learning_rate`."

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

    def reducer(self) -> Reducer:
        raise ConfigError("overlap=True needs PyTorch's DDP. On Paddle, leave it out.")

    def no_sync(self) -> AbstractContextManager[Any] | None:
        return None

    def prepare(self) -> None:
        """Nothing can have armed the reducer."""

    def recover(self) -> None:
        """An unarmed reducer keeps no state."""

    def params_by_optimizer(self) -> list[list[Tensor]]:
        return [[p for group in _groups(o) for p in group["params"]] for o in self.optimizers]

    def count_params(self) -> int:
        return sum([len(group["params"]) for o in self.optimizers for group in _groups(o)])

    def buffers(self) -> list[Tensor]:
        found = (layer._buffers[name] for layer, name in self._buffer_slots)
        return [b for b in found if b is not None] + self._statistics

    def batch_norms(self) -> list[Any]:
        return [m for m in self._layers if {"_mean", "_variance"} <= m._parameters.keys()]

    def rates(self) -> list[float]:
        # A group's `learning_rate` multiplies the optimizer's.
        return [float(o.get_lr() * g.get("learning_rate", 1.0)) for o in self.optimizers for g in _groups(o)]

    def scales_in_step(self) -> bool:
        return False

    def step(self, lr_scale: float, factor: float) -> None:
        for optimizer in self.optimizers:
            if lr_scale == 1:
                optimizer.step()
                continue
            rate = optimizer.get_lr()
            try:
                self._set_rate(optimizer, rate * lr_scale)
                optimizer.step()
            finally:
                self._set_rate(optimizer, rate)

    @staticmethod
    def _set_rate(optimizer: Any, rate: float) -> None:
        if isinstance(optimizer._learning_rate, LRScheduler):
            optimizer._learning_rate.last_lr = rate
        else:
            optimizer.set_lr(rate)

    def is_scaler(self, scaler: Any) -> bool:
        return isinstance(scaler, paddle.amp.GradScaler)

    def scaler_enabled(self, scaler: Any) -> bool:
        return scaler.is_enable()

    def loss_scale(self, scaler: Any) -> Scalar:
        return self.to_scalar(scaler.scale(paddle.ones([1], "float32")))

    def update_scaler(self, scaler: Any, overflow: bool) -> None:
        # The real gradients were unscaled in the clip's pass.
        scaler.step(_StandIn(paddle.full([1], float("inf") if overflow else 0.0, "float32")))
        if not scaler.is_enable():  # it turns itself off under bfloat16
            return
        # Backing off prints float(scale), which NumPy 2.4 allows only for a 0-d value.
        scaler._scale = scaler._scale.reshape([])
        scaler.update()
        scaler._scale = scaler._scale.reshape([1])
