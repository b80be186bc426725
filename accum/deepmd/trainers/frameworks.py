"""The few things that the wrapper asks of PyTorch or Paddle directly."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import says_out_of_memory


def _noting(sizes: list[int]) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """Hooks for saved tensors. One that kept its graph would be kept by that graph for ever."""

    def note(tensor: Any) -> Any:
        sizes.append(math.prod(tensor.shape))
        return tensor.detach()

    return note, lambda tensor: tensor


def _index(start: int, stop: int, less: list[int]) -> tuple[slice, ...]:
    return slice(start, stop), *(slice(None, -size or None) for size in less)


class Torch:
    def __init__(self) -> None:
        import torch
        import torch.distributed as dist

        self.lib, self.dist = torch, dist

    def ranks(self) -> int:
        return self.dist.get_world_size() if self.dist.is_available() and self.dist.is_initialized() else 1

    def gather(self, value: Any) -> list[Any]:
        """Every rank's, in order. An object collective asks the group for a device that it carries."""
        values = [value] * self.ranks()
        if len(values) > 1:
            self.dist.all_gather_object(values, value)
        return values

    def numpy(self, tensor: Any) -> NDArray[Any]:
        tensor = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()
        return (tensor.float() if tensor.dtype == self.lib.bfloat16 else tensor).numpy()

    def concat(self, tensors: list[Any]) -> Any:
        return self.lib.cat(tensors) if len(tensors) > 1 else tensors[0]

    def pad(self, tensor: Any, shape: list[int], value: int) -> Any:
        """To `shape` after the first axis."""
        sizes = zip(reversed(shape), reversed(tensor.shape), strict=False)
        ends = [end for size, own in sizes for end in (0, size - own)]
        return self.lib.constant_pad_nd(tensor, ends, value) if any(ends) else tensor

    def crop(self, tensor: Any, start: int, stop: int, less: list[int]) -> Any:
        """Those rows, with the later axes shorter by `less`."""
        return tensor[_index(start, stop, less)].contiguous()

    def like(self, values: Any, tensor: Any) -> Any:
        """A tensor or an array, in the dtype and place of `tensor`."""
        return self.lib.as_tensor(values, dtype=tensor.dtype, device=tensor.device)

    def has_graph(self, tensor: Any) -> bool:
        return tensor.requires_grad

    def noting_saved(self, sizes: list[int]) -> AbstractContextManager[None]:
        """Adds the elements of each tensor that is saved for a backward pass meanwhile."""
        return self.lib.autograd.graph.saved_tensors_hooks(*_noting(sizes))

    def threads(self) -> int:
        return self.lib.get_num_threads()

    def clear_gradients(self, params: list[Any]) -> None:
        for param in params:
            param.grad = None

    def random_state(self) -> Callable[[], object]:
        """What takes the generators back to now."""
        on_cpu, on_gpu = self.lib.get_rng_state(), self.gpu.get_rng_state() if self.on_gpu() else None
        return lambda: (self.lib.set_rng_state(on_cpu), on_gpu is None or self.gpu.set_rng_state(on_gpu))

    def before_step(self, optimizer: Any, params: list[Any]) -> Callable[[], bool]:
        """What undoes a step of `optimizer` that failed, from a copy on the host. It says if it could."""
        from torch.utils._pytree import tree_map_only

        on_host = partial(tree_map_only, self.lib.Tensor, lambda t: t.detach().to("cpu", copy=True))
        weights, state = on_host(params), on_host(optimizer.state_dict())

        def undo() -> bool:
            for param, weight in zip(params, weights, strict=True):
                param.data.copy_(weight)
            optimizer.state.clear()
            optimizer.load_state_dict(state)
            return True

        return undo

    @contextmanager
    def precisions(self) -> Iterator[set[str]]:
        """The precisions below its parameters' in which the model computes meanwhile."""
        torch, seen = self.lib, set()

        def note(*_: Any) -> None:
            if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
                seen.add("half")
            if torch.get_float32_matmul_precision() != "highest" and self.on_gpu():
                seen.add("tf32")

        with torch.nn.modules.module.register_module_forward_hook(note):
            yield seen

    def is_out_of_memory(self, error: Exception) -> bool:
        from deepmd.pt.utils.auto_batch_size import AutoBatchSize

        return says_out_of_memory(error) or AutoBatchSize(silent=True).is_oom_error(error)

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

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = []
        if self.ranks() > 1:
            self.dist.all_gather_object(values, value)
        return values or [value]

    def numpy(self, tensor: Any) -> NDArray[Any]:
        return (tensor.cast("float32") if tensor.dtype == self.lib.bfloat16 else tensor).numpy()

    def concat(self, tensors: list[Any]) -> Any:
        return self.lib.concat(tensors) if len(tensors) > 1 else tensors[0]

    def pad(self, tensor: Any, shape: list[int], value: int) -> Any:
        for axis, size in enumerate(shape, 1):
            if missing := size - tensor.shape[axis]:
                filling = self.lib.full(
                    [*tensor.shape[:axis], missing, *tensor.shape[axis + 1 :]], value, tensor.dtype
                )
                tensor = self.lib.concat([tensor, filling], axis)
        return tensor

    def crop(self, tensor: Any, start: int, stop: int, less: list[int]) -> Any:
        return tensor[_index(start, stop, less)].contiguous()

    def like(self, values: Any, tensor: Any) -> Any:
        values = self.lib.to_tensor(values, place=tensor.place) if isinstance(values, np.ndarray) else values
        return values if values.dtype == tensor.dtype else values.cast(tensor.dtype)

    def has_graph(self, tensor: Any) -> bool:
        return not tensor.stop_gradient and tensor.is_floating_point()

    def noting_saved(self, sizes: list[int]) -> AbstractContextManager[None]:
        return self.lib.autograd.saved_tensors_hooks(*_noting(sizes))

    def threads(self) -> int:
        """Only its matrix products use more."""
        return 1

    def clear_gradients(self, params: list[Any]) -> None:
        for param in params:
            param.clear_gradient(False)

    def random_state(self) -> Callable[[], object]:
        return partial(self.lib.set_rng_state, self.lib.get_rng_state())

    def before_step(self, optimizer: Any, params: list[Any]) -> Callable[[], bool]:
        """Paddle makes all of an optimizer's state before it moves a weight, so there is nothing to undo."""
        weights = [self.numpy(param).copy() for param in params]
        return lambda: all(map(np.array_equal, weights, map(self.numpy, params)))

    @contextmanager
    def precisions(self) -> Iterator[set[str]]:
        yield {"tf32"} if self.on_gpu() else set()  # its default for float32

    def is_out_of_memory(self, error: Exception) -> bool:
        return says_out_of_memory(error)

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
