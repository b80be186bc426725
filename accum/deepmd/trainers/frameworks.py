"""The few things that the wrapper asks of PyTorch or Paddle directly."""

from __future__ import annotations

import gc
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|bad_alloc|ResourceExhausted|ALLOC_FAILED"
    r"|CUSOLVER_STATUS_INTERNAL_ERROR",
    re.I,
)


def _says_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


class Torch:
    def __init__(self) -> None:
        import torch
        import torch.distributed as dist

        self.lib, self.dist = torch, dist

    def ranks(self) -> int:
        return self.dist.get_world_size() if self.dist.is_available() and self.dist.is_initialized() else 1

    def sum(self, values: list[float]) -> list[float]:
        """An object collective, which asks the group for a device that it carries."""
        return np.sum(self.gather(values), axis=0).tolist()

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.ranks()
        self.dist.all_gather_object(values, value)
        return values

    def numpy(self, tensor: Any) -> NDArray[Any]:
        tensor = tensor.detach().cpu()
        return (tensor.float() if tensor.dtype == self.lib.bfloat16 else tensor).numpy()

    def concat(self, tensors: list[Any]) -> Any:
        return self.lib.cat(tensors).detach().requires_grad_(tensors[0].requires_grad)

    def is_out_of_memory(self, error: Exception) -> bool:
        from deepmd.pt.utils.auto_batch_size import AutoBatchSize

        return _says_out_of_memory(error) or AutoBatchSize(silent=True).is_oom_error(error)

    def tensor(self, array: NDArray[Any]) -> Any:
        return self.lib.from_numpy(array)

    def seed(self, seed: int) -> None:
        self.lib.default_generator.manual_seed(seed)  # torch.manual_seed takes a hundred times as long
        if self.on_gpu():
            self.lib.cuda.manual_seed(seed)

    def load(self, path: str) -> Any:
        return self.lib.load(path, map_location="cpu", weights_only=True)

    def on_gpu(self) -> bool:
        return self.lib.cuda.is_initialized()

    def free_memory(self) -> None:
        gc.collect()
        if self.on_gpu():
            self.lib.cuda.empty_cache()

    @property
    def gpu(self) -> Any:
        return self.lib.cuda


class Paddle:
    def __init__(self) -> None:
        import paddle
        import paddle.distributed as dist

        self.lib, self.dist = paddle, dist

    def ranks(self) -> int:
        return self.dist.get_world_size() if self.dist.is_initialized() else 1

    def sum(self, values: list[float]) -> list[float]:
        tensor = self.lib.to_tensor(np.array(values, np.float64))
        self.dist.all_reduce(tensor)
        return tensor.numpy().tolist()

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = []
        self.dist.all_gather_object(values, value)
        return values

    def numpy(self, tensor: Any) -> NDArray[Any]:
        return (tensor.cast("float32") if tensor.dtype == self.lib.bfloat16 else tensor).numpy()

    def concat(self, tensors: list[Any]) -> Any:
        return self.lib.concat(tensors).detach()

    def is_out_of_memory(self, error: Exception) -> bool:
        return _says_out_of_memory(error)

    def tensor(self, array: NDArray[Any]) -> Any:
        return self.lib.to_tensor(array)

    def seed(self, seed: int) -> None:
        self.lib.seed(seed)

    def load(self, path: str) -> Any:
        return self.lib.load(path, return_numpy=True)

    def on_gpu(self) -> bool:
        return self.lib.get_device().startswith("gpu")

    def free_memory(self) -> None:
        gc.collect()
        if self.on_gpu():
            self.gpu.empty_cache()

    @property
    def gpu(self) -> Any:
        return self.lib.device.cuda


Framework = Torch | Paddle
