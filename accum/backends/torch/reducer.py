"""DDP's own reducer, for `overlap=True`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ...errors import UsageError
from .gradients import TorchGradients, custom_nodes


class _Anchor(torch.autograd.Function):  # type: ignore[misc]
    """Reaches every parameter and adds nothing, so that the reducer waits for none that the loss left out."""

    @staticmethod
    def forward(ctx: Any, *params: torch.Tensor) -> torch.Tensor:
        ctx.count = len(params)
        return params[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count


def _note_arming(wrapper: Any, *_: object) -> None:
    if wrapper.require_forward_param_sync:
        wrapper._accum_armed = True


class DDPReducer:
    """Arms DDP's reducer just before a backward pass. Every forward can then stay under `no_sync`."""

    def __init__(self, wrapper: Any, gradients: TorchGradients) -> None:
        self._reducer = wrapper.reducer
        self._gradients = gradients
        self._params = [p for p in wrapper.parameters() if p.requires_grad]
        self._known = set(map(id, self._params))
        self._wrapper = wrapper
        self._hook = wrapper.register_forward_hook(_note_arming)
        wrapper._accum_armed = False

    @property
    def armed_by_forward(self) -> bool:
        return self._wrapper._accum_armed

    def close(self) -> None:
        self._hook.remove()

    def check(self, loss: torch.Tensor) -> None:
        if any("Checkpoint" in node.name() for node in custom_nodes([loss])):
            raise UsageError(
                "Reentrant activation checkpointing runs backward passes of its own, which DDP's reducer "
                "cannot follow. Pass use_reentrant=False to checkpoint(), or leave overlap out."
            )

    def covers(self, params: Sequence[torch.Tensor]) -> bool:
        return self._known.issuperset(map(id, params))

    def _run(self, roots: list[torch.Tensor], seeds: list[torch.Tensor]) -> None:
        frozen = [p for p in self._params if not p.requires_grad]
        try:
            for param in frozen:
                param.requires_grad_(True)
            with torch.enable_grad():
                roots = [*roots, _Anchor.apply(*self._params)]
            self._reducer.prepare_for_forward()
            self._reducer.prepare_for_backward(roots)
            torch.autograd.backward(roots, [*seeds, torch.ones_like(roots[-1])])
        finally:
            for param in frozen:
                param.requires_grad_(False)

    def backward(self, roots: list[torch.Tensor], seeds: list[torch.Tensor]) -> list[int]:
        params = self._gradients.params
        unused = {i for i, p in enumerate(params) if p.grad is None}

        def note_use(index: int, grad: torch.Tensor | None) -> None:
            if grad is not None:
                unused.discard(index)

        hooks = [params[i].register_hook(partial(note_use, i)) for i in unused if params[i].requires_grad]
        for param in self._params:
            if param.grad is None:
                param.grad = torch.zeros_like(param)
        try:
            self._run(roots, seeds)
        finally:
            for hook in hooks:
                hook.remove()
        # A collective, once in DDP's life. Left to DDP, it would fall inside the next window.
        self._reducer._rebuild_buckets()
        return sorted(unused)

    def probe(self, value: float) -> float:
        for param in self._params:
            param.grad = torch.full_like(param, value)
        self._run([], [])
        result = self._params[0].grad.flatten()[0].item()
        for param in self._params:
            param.grad = None
        self._reducer._reset_state()  # so that the buckets take their order from a real backward pass
        return result
