"""PyTorch's optimizers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...errors import ConfigError
from ..base import Tensor
from .gradients import TorchGradients

_HOOKS = sys.modules[torch.optim.Optimizer.__module__]


def is_zero(optimizer: Any) -> bool:
    module = sys.modules.get("torch.distributed.optim")
    return isinstance(optimizer, getattr(module, "ZeroRedundancyOptimizer", ()))


class TorchOptimizers:
    step_methods: tuple[str, ...] = ("step",)
    clear_methods: tuple[str, ...] = ("zero_grad",)

    def __init__(self, optimizers: list[Any], gradients: TorchGradients) -> None:
        for optimizer in optimizers:
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise ConfigError(
                    f"The model is PyTorch's but the optimizer is a {type(optimizer).__name__}; "
                    "pass a torch.optim.Optimizer."
                )
        self.stepped = optimizers
        self.guarded = optimizers + [o.optim for o in optimizers if is_zero(o) and hasattr(o, "optim")]
        self._gradients = gradients
        self._float32: tuple[object, bool] = None, False

    def refusals(self, clips: bool, schedulers: Sequence[Any]) -> Iterator[str]:
        if any(hasattr(param, "_in_backward_optimizers") for param in self._gradients.params):
            yield "An optimizer applied in backward cannot accumulate; use an ordinary one."
        if any(getattr(optimizer, "_overlap_with_ddp", False) for optimizer in self.guarded):
            yield "ZeroRedundancyOptimizer(overlap_with_ddp=True) steps in backward; turn that off."
        for scheduler in schedulers:
            target = getattr(scheduler, "optimizer", None)
            if target is not None and not any(target is o for o in self.guarded):
                yield f"The {type(scheduler).__name__} belongs to another optimizer; pass that one too."

    def before_step(self, optimizer: Any, check: Callable[[], object]) -> Callable[[], None] | None:
        # A wrapper that skips Optimizer.__init__, as Accelerate's does, has no hooks.
        if "_optimizer_step_pre_hooks" not in vars(optimizer):
            return None

        def hook(*_: object) -> None:
            check()

        return optimizer.register_step_pre_hook(hook).remove

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.stepped for group in optimizer.param_groups]

    def params(self) -> list[list[Tensor]]:
        return [[p for group in o.param_groups for p in group["params"]] for o in self.stepped]

    def count_params(self) -> int:
        return sum([len(group["params"]) for group in self._groups()])

    def rates(self) -> list[float]:
        return [float(group.get("lr") or 0.0) for group in self._groups()]

    def settings(self) -> list[Any]:
        return [group["lr"] for group in self._groups()]

    def configure(self, settings: list[Any]) -> None:
        for group, rate in zip(self._groups(), settings, strict=True):
            group["lr"] = rate

    def can_scale(self) -> bool:
        """One plain fused Adam in float32, while nothing but accum's own hook runs before its `step`.

        It divides by its `grad_scale` as it reads each gradient, and writes the quotient back, which is how
        `GradScaler` unscales.
        """
        optimizer = self.stepped[0]
        if len(self.stepped) > 1 or type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            return False
        if self._float32[0] is not (params := self._gradients.params):
            self._float32 = (
                params,
                all(p.dtype == torch.float32 and not hasattr(p, "device_mesh") for p in params),
            )
        own = vars(optimizer).get("step")
        return (
            self._float32[1]
            and all(group.get("fused") for group in optimizer.param_groups)
            and (own is None or hasattr(own, "_wrapped_by_lr_sched"))
            and len(optimizer._optimizer_step_pre_hooks) == 1
            and not _HOOKS._global_optimizer_pre_hooks
        )

    def step(self, factor: float) -> None:
        if factor == 1:
            for optimizer in self.stepped:
                optimizer.step()
            return
        (optimizer,), device = self.stepped, self._gradients.scalars.device
        optimizer.grad_scale = torch.full((), 1 / factor, dtype=torch.float32, device=device)
        try:
            optimizer.step()
        finally:
            del optimizer.grad_scale
