"""What it takes to run PyTorch's forward pass in pieces, and again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..base import Tensor, Unread
from .gradients import TorchGradients


class TorchReplay:
    def __init__(self, model: Any, gradients: TorchGradients) -> None:
        self._gradients = gradients
        self._slots = [(m._buffers, name) for m in model.modules() for name, _ in m._buffers.items()]

    def random_state(self) -> Callable[[], None]:
        on_cpu = torch.get_rng_state()
        devices = [device for device in self._gradients.devices if device.type != "cpu"]
        others = [torch.get_device_module(device).get_rng_state(device) for device in devices]

        def restore() -> None:
            torch.set_rng_state(on_cpu)
            for device, state in zip(devices, others, strict=True):
                torch.get_device_module(device).set_rng_state(state, device)

        return restore

    def buffer_state(self) -> Callable[[], None]:
        held = [(table, name, table[name]) for table, name in self._slots]
        copies = [(buffer, buffer.detach().clone()) for _, _, buffer in held if buffer is not None]

        def restore() -> None:
            for table, name, buffer in held:
                if table[name] is not buffer:
                    table[name] = buffer
            for buffer, copy in copies:  # through `data`, so that a graph that saved the buffer stays valid
                if buffer.shape == copy.shape and buffer.is_contiguous():
                    buffer.data.copy_(copy)
                else:
                    buffer.data = copy

        return restore

    def detach(self, tensor: torch.Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def value(self, tensor: torch.Tensor) -> Tensor:
        return tensor.detach().clone()

    def join(self, parts: Sequence[torch.Tensor]) -> Tensor:
        with torch.no_grad():
            joined = torch.cat(list(parts))
        return joined.requires_grad_(any(part.requires_grad for part in parts))

    def pad(self, tensor: torch.Tensor, before: int, after: int) -> Tensor:
        return torch.constant_pad_nd(tensor, [0, 0] * (tensor.ndim - 1) + [before, after])

    def rows(self, tensor: torch.Tensor, start: int, stop: int) -> Tensor:
        return tensor[start:stop]

    def derivatives(self, loss: Tensor, seed: Tensor, leaves: list[Tensor]) -> list[Tensor | None]:
        return list(torch.autograd.grad(loss, leaves, seed, retain_graph=True, allow_unused=True))

    def differs(self, a: torch.Tensor, b: torch.Tensor) -> Unread:
        return self._gradients.scalars.of((a != b).any())
