"""A PyTorch model, bare or under DDP."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ...errors import ConfigError, UsageError
from ..base import Link, Reducer, Tensor
from .gradients import TorchGradients
from .link import TorchLink
from .optimizers import TorchOptimizers, is_zero
from .reducer import DDPReducer

_HOOK_NEEDS_OVERLAP = (
    "DDP has a communication hook, which would never run because accum reduces the gradients itself. "
    "Pass overlap=True to reduce through the hook."
)


class TorchModel:
    sharded = False

    def __init__(
        self,
        model: Any,
        optimizers: TorchOptimizers,
        gradients: TorchGradients,
        group: Any,
        distributed: bool,
    ) -> None:
        self._optimizers, self._gradients = optimizers, gradients
        self.world_size: int = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        self._modules = list(model.modules())
        self._wrappers = [m for m in self._modules if isinstance(m, DistributedDataParallel)]
        self._hooks_seen = sum(len(w._comm_hooks) for w in self._wrappers)
        self._reducer: DDPReducer | None = None
        holders = [m for w in self._wrappers if w.broadcast_buffers for m in w.modules()]
        self._buffer_slots = [
            (module, name)
            for module in (holders if self._wrappers else self._modules)
            for name, _ in module._buffers.items()  # TorchScript's table cannot be iterated
        ]
        group = self._default_group(distributed) if group is None else group
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ConfigError(f"group is {group!r}; pass a ProcessGroup that this rank belongs to.")
        self._group = group
        self.link: Link | None = None if group is None else TorchLink(group, gradients)

    def _default_group(self, distributed: bool) -> Any:
        for owner in (*self._wrappers, *filter(is_zero, self._optimizers.guarded)):
            return owner.process_group
        return dist.group.WORLD if distributed and self.world_size > 1 else None

    def refusals(self, overlap: bool) -> Iterator[str]:
        for module in self._modules:
            kinds = {cls.__name__ for cls in type(module).__mro__}
            if "FullyShardedDataParallel" in kinds:
                yield "FullyShardedDataParallel (FSDP1) is not supported; use fully_shard (FSDP2)."
            if "DDP" in kinds and hasattr(module, "set_requires_gradient_sync"):
                yield "The composable replicate() is not supported; use DistributedDataParallel."
        if not self.sharded and any(hasattr(param, "device_mesh") for param in self._gradients.params):
            yield "Tensor parallelism (DTensor parameters) is not supported; use DDP or fully_shard."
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
        if not inside.issuperset(map(id, self._gradients.params)):
            yield "overlap=True needs every trained parameter inside the DDP wrapper; move them, or drop it."

    def reducer(self) -> Reducer:
        self._reducer = DDPReducer(self._wrappers[0], self._gradients)
        return self._reducer

    def attach(self) -> None:
        for wrapper in self._wrappers:
            # Both would otherwise happen, as collectives, in the first forward of a window.
            wrapper.reducer._rebuild_buckets()
            wrapper.require_forward_param_sync = False

    def detach(self) -> None:
        if self._reducer is not None:
            self._reducer.close()
        for wrapper in self._wrappers:
            wrapper.require_forward_param_sync = True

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

    def updating(self) -> None:
        torch.clear_autocast_cache()

    def buffers(self) -> list[Tensor]:
        found = (module._buffers[name] for module, name in self._buffer_slots)
        return [buffer for buffer in found if buffer is not None]

    def batch_norms(self) -> list[Any]:
        kind = torch.nn.modules.batchnorm._BatchNorm
        return [
            m for m in self._modules if isinstance(m, kind) or "BatchNorm" in getattr(m, "original_name", "")
        ]

    def has_sparse_layer(self) -> bool:
        return any(
            isinstance(m, torch.nn.Embedding | torch.nn.EmbeddingBag) and m.sparse for m in self._modules
        )
