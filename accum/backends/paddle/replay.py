"""What it takes to run Paddle's forward pass in pieces, and again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import paddle

from ..base import Tensor, Unread
from .scalars import ops, to_scalar


class PaddleReplay:
    def __init__(self, model: Any, statistics: list[paddle.Tensor]) -> None:
        self._statistics = statistics
        self._slots = [(m._buffers, name) for m in model.sublayers(include_self=True) for name in m._buffers]

    def random_state(self) -> Callable[[], None]:
        return partial(paddle.set_rng_state, paddle.get_rng_state())

    def buffer_state(self) -> Callable[[], None]:
        held = [(table, name, table.get(name)) for table, name in self._slots]
        buffers = [buffer for _, _, buffer in held if buffer is not None and buffer._is_initialized()]
        copies = [(b, b.detach().clone()) for b in (*buffers, *self._statistics) if b.is_contiguous()]

        def restore() -> None:
            for table, name, buffer in held:
                table[name] = buffer
            for buffer, copy in copies:  # this bumps no version, so a graph that saved the buffer stays valid
                copy._share_buffer_to(buffer)

        return restore

    def detach(self, tensor: paddle.Tensor) -> Tensor:
        copy = tensor.detach().clone()
        copy.stop_gradient = tensor.stop_gradient
        return copy

    def value(self, tensor: paddle.Tensor) -> Tensor:
        return tensor.detach().clone()

    def join(self, parts: Sequence[paddle.Tensor]) -> Tensor:
        joined = ops.concat([part.detach() for part in parts if part.shape[0]] or [parts[0].detach()], 0)
        joined.stop_gradient = all(part.stop_gradient for part in parts)
        return joined

    def pad(self, tensor: paddle.Tensor, before: int, after: int) -> Tensor:
        def zeros(rows: int) -> list[paddle.Tensor]:
            return [paddle.zeros([rows, *tensor.shape[1:]], tensor.dtype)] if rows else []

        return ops.concat([*zeros(before), tensor, *zeros(after)], 0)

    def rows(self, tensor: paddle.Tensor, start: int, stop: int) -> Tensor:
        return tensor[start:stop].clone()

    def derivatives(self, loss: Tensor, seed: Tensor, leaves: list[Tensor]) -> list[Tensor | None]:
        return paddle.grad([loss], leaves, [seed], retain_graph=True, allow_unused=True)

    def differs(self, a: paddle.Tensor, b: paddle.Tensor) -> Unread:
        return to_scalar((a != b).any())
