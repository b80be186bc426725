"""The PyTorch adapter: one model, bare or under DDP, and its optimizers."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..errors import ConfigError, UsageError
from .base import Link, Reducer, Scalar, Tensor
from .torch_fused import FusedScaling
from .torch_grads import TorchGradients
from .torch_ranks import DDPReducer, TorchLink

_HOOK_NEEDS_OVERLAP = (
    "DDP has a communication hook, which would never run because accum reduces the gradients itself. "
    "Pass overlap=True to reduce through the hook."
)


def _is_zero(optimizer: Any) -> bool:
    module = sys.modules.get("torch.distributed.optim")
    return isinstance(optimizer, getattr(module, "ZeroRedundancyOptimizer", ()))


class TorchBackend(TorchGradients):
    name = "torch"
    sharded = False
    step_methods: tuple[str, ...] = ("step",)
    clear_methods: tuple[str, ...] = ("zero_grad",)

    def __init__(self, model: Any, optimizers: list[Any], group: Any, distributed: bool) -> None:
        super().__init__()
        for optimizer in optimizers:
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise ConfigError(
                    f"The model is PyTorch's but the optimizer is a {type(optimizer).__name__}; "
                    "pass a torch.optim.Optimizer."
                )
        self.optimizers = optimizers
        self.guarded = optimizers + [o.optim for o in optimizers if _is_zero(o) and hasattr(o, "optim")]
        self._fused = FusedScaling(optimizers)
        self._modules = list(model.modules())
        self._wrappers = [m for m in self._modules if isinstance(m, DistributedDataParallel)]
        self._hooks_seen = sum(len(w._comm_hooks) for w in self._wrappers)
        self._reducer: DDPReducer | None = None
        holders = [m for w in self._wrappers if w.broadcast_buffers for m in w.modules()]
        self._buffer_slots = [
            (module, name)
            for module in (holders if self._wrappers else self._modules)
            for name in module._buffers
        ]
        group = self._default_group(distributed) if group is None else group
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ConfigError(f"group is {group!r}; pass a ProcessGroup that this rank belongs to.")
        self._group = group
        self.link: Link | None = None if group is None else TorchLink(group, self)

    def _default_group(self, distributed: bool) -> Any:
        for owner in (*self._wrappers, *filter(_is_zero, self.optimizers)):
            return owner.process_group
        return dist.group.WORLD if distributed and self.world_size() > 1 else None

    def world_size(self) -> int:
        return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1

    def refusal(self, overlap: bool, clips: bool, schedulers: Sequence[Any]) -> str | None:
        return next(self._refusals(overlap, schedulers), None)

    def _refusals(self, overlap: bool, schedulers: Sequence[Any]) -> Iterator[str]:
        for module in self._modules:
            kinds = {cls.__name__ for cls in type(module).__mro__}
            if "FullyShardedDataParallel" in kinds:
                yield "FullyShardedDataParallel (FSDP1) is not supported; use fully_shard (FSDP2)."
            if "DDP" in kinds and hasattr(module, "set_requires_gradient_sync"):
                yield "The composable replicate() is not supported; use DistributedDataParallel."
            if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse:
                yield "Sparse gradients are not supported; build the embedding with sparse=False."
        for param in self.params:
            if not self.sharded and hasattr(param, "device_mesh"):
                yield "Tensor parallelism (DTensor parameters) is not supported; use DDP or fully_shard."
            if hasattr(param, "_in_backward_optimizers"):
                yield "An optimizer applied in backward cannot accumulate; use an ordinary one."
        for optimizer in self.optimizers:
            if getattr(optimizer, "_overlap_with_ddp", False):
                yield "ZeroRedundancyOptimizer(overlap_with_ddp=True) steps in backward; turn that off."
        for scheduler in schedulers:
            target = getattr(scheduler, "optimizer", None)
            if target is not None and not any(target is o for o in self.guarded):
                yield f"The {type(scheduler).__name__} belongs to another optimizer; pass that one too."
        for wrapper in self._wrappers:
            if wrapper.static_graph:
                yield "DDP's static_graph=True cannot start under no_sync; build DDP without it."
            if wrapper.parameters_to_ignore:
                yield "DDP ignores or delays some parameters, which accum would reduce; remove that setting."
            if wrapper.process_group is not self._wrappers[0].process_group:
                yield "The model's DDP wrappers use different groups; give each an Accumulator of its own."
            if not overlap and wrapper._get_ddp_logging_data().get("comm_hook"):
                yield _HOOK_NEEDS_OVERLAP
        if overlap and (self._wrappers or self.link is not None):
            yield from self._overlap_refusals()

    def _overlap_refusals(self) -> Iterator[str]:
        if len(self._wrappers) != 1 or self._wrappers[0]._use_python_reducer:
            yield "overlap=True needs exactly one DistributedDataParallel wrapper, with its standard reducer."
            return
        if self._group is not self._wrappers[0].process_group:
            yield "overlap=True reduces over DDP's own group; leave `group` out."
        inside = set(map(id, self._wrappers[0].parameters()))
        if not inside.issuperset(map(id, self.params)):
            yield "overlap=True needs every trained parameter inside the DDP wrapper; move them, or drop it."

    def attach(self) -> None:
        self._fused.attach(self.device)
        for params in self.params_by_optimizer():
            for param in params:
                if not param.requires_grad:  # a gradient left from before it froze would be applied for ever
                    param.grad = None
        for wrapper in self._wrappers:
            # Both would otherwise happen, as collectives, in the first forward of a window.
            wrapper.reducer._rebuild_buckets()
            wrapper.require_forward_param_sync = False

    def detach(self) -> None:
        if self._reducer is not None:
            self._reducer.close()
        for wrapper in self._wrappers:
            wrapper.require_forward_param_sync = True

    def reducer(self) -> Reducer:
        self._reducer = DDPReducer(self._wrappers[0], self)
        return self._reducer

    def no_sync(self) -> AbstractContextManager[Any] | None:
        if not self._wrappers:
            return None
        return self._wrappers[0].no_sync() if len(self._wrappers) == 1 else self._no_sync_all()

    @contextmanager
    def _no_sync_all(self) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in self._wrappers:
                stack.enter_context(wrapper.no_sync())
            yield

    def prepare(self) -> None:
        hooks = 0
        for wrapper in self._wrappers:
            hooks += len(wrapper._comm_hooks)
            # A forward outside no_sync arms the reducer for the next backward, and the buffer broadcast
            # for the next forward.
            if wrapper.require_forward_param_sync:
                wrapper.require_forward_param_sync = False
            if self._reducer is None:
                wrapper.reducer._reset_state()
            elif self._reducer.armed_by_forward:
                # A reset here would have this rank alone rebuild its buckets, which is a collective.
                raise UsageError(
                    "The model ran outside micro_step() with gradients on, which arms DDP's reducer. "
                    "With overlap=True, run such passes under acc.paused() or torch.no_grad()."
                )
        if hooks != self._hooks_seen:
            raise UsageError(
                "A DDP communication hook was registered after the Accumulator was built. "
                "Register it first, and pass overlap=True."
            )

    def recover(self) -> None:
        if self._reducer is not None:
            self._wrappers[0].reducer._reset_state()

    def params_by_optimizer(self) -> list[list[Tensor]]:
        return [[p for group in o.param_groups for p in group["params"]] for o in self.optimizers]

    def count_params(self) -> int:
        return sum([len(group["params"]) for o in self.optimizers for group in o.param_groups])

    def buffers(self) -> list[Tensor]:
        found = (module._buffers[name] for module, name in self._buffer_slots)
        return [buffer for buffer in found if buffer is not None]

    def batch_norms(self) -> list[Any]:
        return [m for m in self._modules if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)]

    def rates(self) -> list[float]:
        return [float(group.get("lr") or 0.0) for o in self.optimizers for group in o.param_groups]

    def scales_in_step(self) -> bool:
        # `grad_scale` is a float32.
        return not self.sharded and self._float32 and self._fused.holds()

    def step(self, lr_scale: float, factor: float) -> None:
        groups = [g for o in self.optimizers for g in o.param_groups] if lr_scale != 1 else []
        rates = [group["lr"] for group in groups]
        try:
            for group in groups:
                group["lr"] = group["lr"] * lr_scale
            if factor != 1:
                self._fused.step(factor, self.device)
            else:
                for optimizer in self.optimizers:
                    optimizer.step()
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def is_scaler(self, scaler: Any) -> bool:
        return isinstance(scaler, torch.amp.GradScaler)

    def scaler_enabled(self, scaler: Any) -> bool:
        return scaler.is_enabled()

    def loss_scale(self, scaler: Any) -> Scalar:
        return self.to_scalar(scaler.scale(torch.ones((), dtype=torch.float32, device=self.device)))

    def update_scaler(self, scaler: Any, overflow: bool) -> None:
        # The real gradients were unscaled in the clip's pass. The scaler learns the verdict from a stand-in.
        param = torch.zeros((), dtype=torch.float32, device=self.device)
        param.grad = scaler.scale(torch.full_like(param, torch.inf if overflow else 0.0))
        scaler.unscale_(SimpleNamespace(param_groups=[{"params": [param]}]))
        scaler.update()
