"""The memory of the device on which a Paddle model lies."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import paddle

from ...plan.memory import Room
from ..base import GPU_THREADS, SavedTensor


class PaddleDevice:
    def __init__(self, model: Any) -> None:
        self._model = model

    @property
    def on_host(self) -> bool:
        return not any(p.place.is_gpu_place() for p in self._model.parameters())

    def threads(self) -> int:
        """On the host only its matrix products use more than one."""
        return 1 if self.on_host else GPU_THREADS

    def weight_bytes(self) -> int:
        return sum(math.prod(p.shape) * p.element_size() for p in self._model.parameters() if p.trainable)

    def room(self) -> Room:
        cuda = paddle.device.cuda
        cached = cuda.memory_reserved() - cuda.memory_allocated()
        return Room(paddle.base.core.gpu_memory_available() + cached, "the GPU's memory", True)

    def held(self) -> int:
        return paddle.device.cuda.memory_allocated()

    @contextmanager
    def peak(self) -> Iterator[Callable[[], int]]:
        """Paddle 2.6 cannot reset its mark. One that has not risen tells nothing."""
        cuda = paddle.device.cuda
        before, mark = cuda.memory_allocated(), cuda.max_memory_allocated()
        yield lambda: most - before if (most := cuda.max_memory_allocated()) > mark else 0

    def most_held(self) -> int:
        return paddle.device.cuda.max_memory_allocated()

    def noting_saved(self, saved: list[SavedTensor]) -> AbstractContextManager[None]:
        """It sees none: under Paddle's hooks a second derivative fails, and on 2.6 crashes."""
        return nullcontext()

    def wait(self) -> None:
        if not self.on_host:
            paddle.device.synchronize()

    def release(self) -> None:
        """A `paddle.grad` that failed leaves its graph in a global, which only one that succeeds clears."""
        leaf = paddle.to_tensor([0.0], stop_gradient=False)
        with paddle.set_grad_enabled(True):
            paddle.grad([leaf * 2], [leaf], allow_unused=True)
        if not self.on_host:
            paddle.device.cuda.empty_cache()
