"""The memory of the device on which a PyTorch model lies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from ...plan.memory import Room
from ..base import GPU_THREADS, SavedTensor


class TorchDevice:
    def __init__(self, model: Any) -> None:
        self._model = model

    @property
    def _place(self) -> Any:
        """Looked up each time, since a trainer may move the model."""
        return next((p.device for p in self._model.parameters() if p.is_cuda), None)

    @property
    def on_host(self) -> bool:
        return self._place is None

    def threads(self) -> int:
        return torch.get_num_threads() if self.on_host else GPU_THREADS

    def weight_bytes(self) -> int:
        return sum(p.numel() * p.element_size() for p in self._model.parameters() if p.requires_grad)

    def room(self) -> Room:
        place = self._place
        (free, total), held = torch.cuda.mem_get_info(place), torch.cuda.memory_allocated(place)
        allowed = total * torch.cuda.get_per_process_memory_fraction(place)
        return Room(min(free + torch.cuda.memory_reserved(place), allowed) - held, "the GPU's memory", True)

    def held(self) -> int:
        return torch.cuda.memory_allocated(self._place)

    @contextmanager
    def peak(self) -> Iterator[Callable[[], int]]:
        place = self._place
        torch.cuda.reset_peak_memory_stats(place)
        before = torch.cuda.memory_allocated(place)
        yield lambda: torch.cuda.max_memory_allocated(place) - before

    def most_held(self) -> int:
        return torch.cuda.max_memory_allocated(self._place)

    def noting_saved(self, saved: list[SavedTensor]) -> AbstractContextManager[None]:
        weights = {p.data_ptr() for p in self._model.parameters()}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            address, held = tensor.data_ptr(), tensor.untyped_storage().nbytes()
            size = min(tensor.numel() * tensor.element_size(), held)
            saved.append(SavedTensor(address, tensor.numel(), size, address in weights))
            return tensor.detach()  # one that kept its graph would be kept by that graph for ever

        return torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)

    def wait(self) -> None:
        if not self.on_host:
            torch.cuda.synchronize(self._place)

    def release(self) -> None:
        # A backward pass that has failed leaves its graph in the engine's queue, until the next one begins.
        with torch.inference_mode(False), torch.enable_grad():
            (torch.ones((), device="cpu", requires_grad=True) * 1).backward()
        if not self.on_host:
            torch.cuda.empty_cache()
