"""Leaves the scaling of the gradients to PyTorch's fused Adam, which saves a pass over them.

A fused optimizer divides by its `grad_scale` as it reads each gradient, and writes the quotient back.
`GradScaler` unscales the same way.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch

_KINDS = (torch.optim.Adam, torch.optim.AdamW)
_HOOKS = sys.modules[torch.optim.Optimizer.__module__]


@functools.cache
def works(kind: type, device: Any) -> bool:
    """Whether a step with `grad_scale` leaves the weights and gradients that scaling beforehand does."""
    results = []
    try:
        for divisor in (None, torch.full((), 4.0, dtype=torch.float32, device=device)):
            param = torch.ones(19, dtype=torch.float32, device=device)
            param.grad = torch.full_like(param, 0.5 if divisor is None else 2.0)
            optimizer = kind([param], lr=0.5, eps=1.0, weight_decay=0.25, fused=True)
            optimizer.grad_scale = divisor
            inspect.unwrap(type(optimizer).step)(optimizer)  # beneath the hooks, which may count steps
            results.append((param.tolist(), param.grad.tolist()))
    except Exception:  # whatever has changed, scaling beforehand still works
        return False
    return results[0] == results[1]


def _unwrapped(optimizer: Any) -> bool:
    own = vars(optimizer).get("step")
    return own is None or hasattr(own, "_wrapped_by_lr_sched")


class FusedScaling:
    """For one plain fused Adam, and only while nothing can see the gradients on their way into its `step`."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._optimizer: Any = optimizers[0] if len(optimizers) == 1 else None
        self._plain = type(self._optimizer) in _KINDS and _unwrapped(self._optimizer)
        self._step = None

    def attach(self, device: Any) -> None:
        """Run the start-up check. The accumulator's guard must be in place."""
        if self._plain:
            kind: type = type(self._optimizer)
            self._plain = self._fused() and works(kind, device)
            self._step = vars(self._optimizer).get("step")

    def _fused(self) -> bool:
        return all(group.get("fused") for group in self._optimizer.param_groups)

    def holds(self) -> bool:
        return (
            self._plain
            and vars(self._optimizer).get("step") is self._step
            and not getattr(self._optimizer, "_optimizer_step_pre_hooks", True)
            and not getattr(_HOOKS, "_global_optimizer_pre_hooks", True)
            and self._fused()
        )

    def step(self, factor: float, device: Any) -> None:
        self._optimizer.grad_scale = torch.full((), 1 / factor, dtype=torch.float32, device=device)
        try:
            self._optimizer.step()
        finally:
            del self._optimizer.grad_scale
