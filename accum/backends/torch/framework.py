"""PyTorch's tensors, ranks and files, for a trainer's wrapper."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray

from .copies import upload
from .exiting import pause_at_exit


class TorchFramework:
    lib = torch

    def ranks(self) -> int:
        return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1

    def gather(self, value: Any) -> list[Any]:
        """An object collective asks the group for a device that it carries."""
        values = [value] * self.ranks()
        if len(values) > 1:
            pause_at_exit()
            dist.all_gather_object(values, value)
        return values

    def sum_over_ranks(self, tensor: Any) -> None:
        dist.all_reduce(tensor)

    def transfer(self, sent: Mapping[int, Any], received: Mapping[int, Any]) -> None:
        moves = [dist.P2POp(dist.isend, tensor, peer) for peer, tensor in sent.items()]
        moves += [dist.P2POp(dist.irecv, tensor, peer) for peer, tensor in received.items()]
        for request in dist.batch_isend_irecv(moves) if moves else ():
            request.wait()

    def load(self, path: str) -> Any:
        return torch.load(path, map_location="cpu", weights_only=True)

    def numpy(self, tensor: Any) -> NDArray[Any]:
        tensor = (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()

    def tensor(self, array: NDArray[Any]) -> Any:
        return torch.from_numpy(array)

    def beside(self, array: NDArray[Any], tensor: Any) -> Any:
        return upload(torch.from_numpy(array), tensor.device)

    def like(self, values: Any, tensor: Any) -> Any:
        values = values if isinstance(values, torch.Tensor) else self.beside(values, tensor)
        return values.to(tensor.device, tensor.dtype)

    def double(self, tensor: Any) -> Any:
        return tensor.double()

    def concat(self, tensors: Sequence[Any]) -> Any:
        return torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]

    def split(self, tensor: Any, rows: Sequence[int]) -> Sequence[Any]:
        return tensor.split_with_sizes(rows) if len(rows) > 1 else [tensor]

    def take(self, tensor: Any, rows: Any) -> Any:
        return tensor.index_select(0, rows)

    def sum_rows(self, tensor: Any, places: Any, rows: int) -> Any:
        return tensor.new_zeros([rows, *tensor.shape[1:]]).index_add_(0, places, tensor)

    def pad(self, tensor: Any, shape: list[int], value: int) -> Any:
        sizes = zip(reversed(shape), reversed(tensor.shape), strict=False)
        ends = [end for size, own in sizes for end in (0, size - own)]
        return torch.constant_pad_nd(tensor, ends, value) if any(ends) else tensor

    def has_graph(self, tensor: Any) -> bool:
        return tensor.requires_grad

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)  # torch.manual_seed takes a hundred times as long
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)

    def random_state(self) -> Callable[[], object]:
        on_cpu = torch.get_rng_state()
        on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return lambda: (torch.set_rng_state(on_cpu), on_gpu is None or torch.cuda.set_rng_state(on_gpu))

    @contextmanager
    def precisions(self) -> Iterator[set[str]]:
        seen: set[str] = set()

        def note(*_: Any) -> None:
            if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
                seen.add("half")
            if torch.cuda.is_initialized() and torch.get_float32_matmul_precision() != "highest":
                seen.add("tf32")

        with torch.nn.modules.module.register_module_forward_hook(note):
            yield seen
