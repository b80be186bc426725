"""PyTorch's optimizers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...errors import ConfigError
from ..base import Tensor
from ..wrappers import holders, within
from .gradients import TorchGradients

_KIND = torch.optim.Optimizer


def _params(optimizer: Any) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def is_zero(optimizer: Any) -> bool:
    module = sys.modules.get("torch.distributed.optim")
    return isinstance(optimizer, getattr(module, "ZeroRedundancyOptimizer", ()))


class TorchOptimizers:
    step_methods: tuple[str, ...] = ("step",)
    clear_methods: tuple[str, ...] = ("zero_grad",)

    def __init__(self, optimizers: list[Any], gradients: TorchGradients) -> None:
        self.stepped = optimizers
        self.guarded = [inner for optimizer in optimizers for inner in within(optimizer, _KIND)]
        # ZeRO copies its own rates to the optimizer within at every step.
        self._holders = [[o] if is_zero(o) else holders(o, _KIND, _params) for o in optimizers]
        for optimizer, found in zip(optimizers, self._holders, strict=True):
            if not found or not hasattr(optimizer, "step"):
                raise ConfigError(
                    f"The model is PyTorch's but the optimizer is a {type(optimizer).__name__}; "
                    "pass a torch.optim.Optimizer."
                )
        self._gradients = gradients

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
        return [group for found in self._holders for holder in found for group in holder.param_groups]

    def params(self) -> list[list[Tensor]]:
        return [[param for holder in found for param in _params(holder)] for found in self._holders]

    def count_params(self) -> int:
        return sum(
            [len(g["params"]) for found in self._holders for holder in found for g in holder.param_groups]
        )

    def rates(self) -> list[float]:
        return [float(group.get("lr") or 0.0) for group in self._groups()]

    def _with_rates(self) -> list[dict[str, Any]]:
        """A wrapper's groups too, as it may pass their rates on."""
        groups = (group for o in self.guarded for group in getattr(o, "param_groups", ()))
        return list({id(group): group for group in groups if group.get("lr") is not None}.values())

    def settings(self) -> list[Any]:
        return [group["lr"] for group in self._with_rates()]

    def configure(self, settings: list[Any]) -> None:
        for group, rate in zip(self._with_rates(), settings, strict=True):
            group["lr"] = rate
