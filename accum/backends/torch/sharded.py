"""The PyTorch adapter for FSDP2 (`fully_shard`). The core sees each gradient as this rank's shard of it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from ..base import Grads, Tensor
from .gradients import TorchGradients
from .model import TorchModel

_DIVIDE_FACTOR = ("gradient_divide_factor", "reduce_scatter_reduce_op")  # the second in older versions


def sharded_modules(model: Any) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in model.modules() if isinstance(module, kind)]


def _param_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return [group for group in groups if group is not None]


class ShardedModel(TorchModel):
    sharded = True

    def __init__(self, model: Any, *others: Any) -> None:
        self._sharded = sharded_modules(model)
        super().__init__(model, *others)
        self._buffer_slots = []  # FSDP2 leaves buffers to each rank

    def _default_group(self, distributed: bool) -> Any:
        meshes = (p.device_mesh for ps in self._optimizers.params() for p in ps if hasattr(p, "device_mesh"))
        return next((mesh.get_group(0) for mesh in meshes), None)

    def refusals(self, overlap: bool) -> Iterator[str]:
        if overlap:
            yield "overlap=True is for DDP. FSDP2 already reduces during backward; leave it out."
        managed = {
            id(param.sharded_param)
            for module in self._sharded
            for group in _param_groups(module)
            for param in group.fsdp_params
        }
        for param in self._gradients.params:
            if id(param) not in managed:
                yield (
                    "Some trained parameters are not FSDP2's shards. Apply fully_shard to the root module "
                    "too, and build the optimizer afterwards."
                )
            elif param.device_mesh.ndim != 1:
                yield "HSDP and tensor parallelism are not supported; give fully_shard a 1-D mesh."
            elif param.device_mesh.get_group(0) is not self._group:
                yield "FSDP2 reduces over its own mesh; use one mesh, and leave `group` out."
        for module in self._sharded:
            if any(vars(g).get(name) is not None for g in _param_groups(module) for name in _DIVIDE_FACTOR):
                yield "FSDP2's set_gradient_divide_factor is not supported; accum does the normalising."
        yield from super().refusals(False)

    def prepare(self) -> None:
        # With its sync off, FSDP2 keeps whole gradients where nothing can read or clear them.
        for module in self._sharded:
            module.set_requires_gradient_sync(True, recurse=False)

    def recover(self) -> None:
        # FSDP2 clears this state in a callback at the end of backward, which an exception skips.
        for module in self._sharded:
            state = module._get_fsdp_state()
            state._state_ctx.post_backward_final_callback_queued = False
            state._training_state = type(state._training_state).IDLE
            for group in _param_groups(module):
                group._training_state = state._training_state
                group.finalize_backward()
                for param in group.fsdp_params:
                    if hasattr(param, "_unsharded_param"):
                        param._unsharded_param.grad = None
            module.reshard()

    def updating(self) -> None:
        # A forward without a backward leaves the root gathered, and that copy would miss the update.
        for module in self._sharded:
            module.reshard()
        super().updating()


class ShardedGradients(TorchGradients):
    def adopt(self, params: list[Tensor]) -> None:
        super().adopt(params)
        self._suspects = []  # a shard is the output of FSDP2's own collective

    def get(self) -> Grads:
        return [None if p.grad is None else p.grad.to_local() for p in self.params]

    def set(self, grads: list[Any]) -> None:
        from torch.distributed.tensor import DTensor

        for p, grad in zip(self.params, grads, strict=False):
            p.grad = (
                None
                if grad is None
                else DTensor.from_local(
                    grad.to(p.dtype), p.device_mesh, p.placements, shape=p.shape, stride=p.stride()
                )
            )
