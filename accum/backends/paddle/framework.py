"""Paddle's tensors, ranks and files, for a trainer's wrapper."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from numpy.typing import NDArray


class PaddleFramework:
    lib = paddle

    def ranks(self) -> int:
        return dist.get_world_size() if dist.is_initialized() else 1

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = []
        if self.ranks() > 1:
            dist.all_gather_object(values, value)
        return values or [value]

    def sum_over_ranks(self, tensor: Any) -> None:
        dist.all_reduce(tensor)

    def transfer(self, sent: Mapping[int, Any], received: Mapping[int, Any]) -> None:
        """Paddle's gloo has only calls that block, so all ranks go through the pairs in one order."""
        rank = dist.get_rank()
        for peer in sorted({*sent, *received}):
            for move, tensors in [(dist.send, sent), (dist.recv, received)][:: 1 if rank < peer else -1]:
                if peer in tensors:
                    move(tensors[peer], peer)

    def load(self, path: str) -> Any:
        return paddle.load(path, return_numpy=True)

    def numpy(self, tensor: Any) -> NDArray[Any]:
        return (tensor.cast("float32") if tensor.dtype == paddle.bfloat16 else tensor).numpy()

    def tensor(self, array: NDArray[Any]) -> Any:
        return paddle.to_tensor(array)

    def beside(self, array: NDArray[Any], tensor: Any) -> Any:
        return paddle.to_tensor(np.ascontiguousarray(array), place=tensor.place)

    def like(self, values: Any, tensor: Any) -> Any:
        values = self.beside(values, tensor) if isinstance(values, np.ndarray) else values
        return values if values.dtype == tensor.dtype else values.cast(tensor.dtype)

    def double(self, tensor: Any) -> Any:
        return tensor if tensor.dtype == paddle.float64 else tensor.cast("float64")

    def concat(self, tensors: Sequence[Any]) -> Any:
        return paddle.concat(list(tensors)) if len(tensors) > 1 else tensors[0]

    def split(self, tensor: Any, rows: Sequence[int]) -> Sequence[Any]:
        return paddle.split(tensor, list(rows)) if len(rows) > 1 else [tensor]

    def take(self, tensor: Any, rows: Any) -> Any:
        return paddle.gather(tensor, rows)

    def sum_rows(self, tensor: Any, places: Any, rows: int) -> Any:
        return paddle.index_add(paddle.zeros([rows, *tensor.shape[1:]], tensor.dtype), places, 0, tensor)

    def pad(self, tensor: Any, shape: list[int], value: int) -> Any:
        for axis, size in enumerate(shape, 1):
            if missing := size - tensor.shape[axis]:
                filling = [*tensor.shape[:axis], missing, *tensor.shape[axis + 1 :]]
                tensor = paddle.concat([tensor, paddle.full(filling, value, tensor.dtype)], axis)
        return tensor

    def has_graph(self, tensor: Any) -> bool:
        return not tensor.stop_gradient and tensor.is_floating_point()

    def seed(self, seed: int) -> None:
        paddle.seed(seed)

    def random_state(self) -> Callable[[], object]:
        return partial(paddle.set_rng_state, paddle.get_rng_state())

    @contextmanager
    def precisions(self) -> Iterator[set[str]]:
        yield {"tf32"} if paddle.get_device().startswith("gpu") else set()  # its default for float32
