"""The `grad` of PyTorch's parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...buckets import Spec
from ...errors import AccumError
from ..base import Arithmetic, Grads, Tensor, Watch
from .arithmetic import TorchArithmetic
from .scalars import TorchScalars
from .watch import TorchWatch, Untouched, unnoticed

_RUN = torch.autograd.graph._engine_run_backward


def custom_nodes(roots: Sequence[torch.Tensor]) -> Iterator[Any]:
    """A graph's nodes that are not built-in operations: compiled, graphed, checkpointed or the user's."""
    waiting = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if isinstance(node, torch.autograd.function.BackwardCFunction) or "Cpp" in type(node).__name__:
            yield node
        ahead = {after for after, _ in node.next_functions if after is not None} - seen
        seen |= ahead
        waiting += ahead


class TorchGradients:
    arithmetic: Arithmetic

    def __init__(self, scalars: TorchScalars) -> None:
        self.scalars = scalars
        self.params: list[torch.Tensor] = []
        self.specs: list[Spec] = []
        self._copies = False

    def spec(self, param: torch.Tensor) -> Spec:
        return Spec(tuple(param.shape), str(param.dtype).removeprefix("torch."), str(param.device))

    def trainable(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad

    def adopt(self, params: list[Tensor]) -> None:
        self.params = self.params + params
        self.specs = [self.spec(p) for p in self.params]
        self.scalars.place(self.params[0].device)
        self.arithmetic = TorchArithmetic(self.scalars, self.specs)
        self.devices = {param.device for param in self.params}
        self._half = any(spec.half for spec in self.specs)
        self._copies = self._copies or any(spec.device != "cpu" for spec in self.specs)
        self._suspects = self.params

    def backward(self, roots: list[Tensor], seeds: list[Tensor], keep_graph: bool = False) -> None:
        """Autograd adopts whatever a node returns as a new `grad`, even memory that a CUDA graph reuses.

        So a new gradient is always copied on an accelerator. On the CPU, where the copy would show, it is
        copied from the time that some parameter gets its first one from a graph with a custom node.
        """
        empty = [p for p in self._suspects if p.grad is None]
        try:
            if len(roots) == 1 and type(roots[0]) is torch.Tensor:  # spares checks that the core has made
                _RUN(
                    (roots[0],),
                    (seeds[0],),
                    keep_graph,
                    False,
                    (),
                    allow_unreachable=True,
                    accumulate_grad=True,
                )
            else:
                torch.autograd.backward(roots, seeds, retain_graph=keep_graph)
        except RuntimeError as error:
            if keep_graph and "donated buffers" in str(error):
                raise AccumError(
                    "Terms need one backward pass each, but torch.compile has built this model's to run only "
                    "once, as it does when shapes vary. Set torch._functorch.config.donated_buffer = False "
                    "before the first forward pass."
                ) from error
            raise
        if filled := [p for p in empty if p.grad is not None]:
            self._copies = self._copies or any(custom_nodes(roots))
            self._suspects = self.params if self._copies else [p for p in empty if p.grad is None]
            dense = [p for p in filled if not p.grad.is_sparse] if self._copies else []
            copies = torch._foreach_mul([p.grad for p in dense], 1) if dense else ()  # in one launch
            for param, copy in zip(dense, copies, strict=True):
                param.grad = copy

    def get(self) -> Grads:
        with unnoticed():
            return [g.detach() if type(g := p.grad) is Untouched else g for p in self.params]

    def exist(self, params: Sequence[torch.Tensor]) -> bool:
        return bool([1 for p in params if p.grad is not None])

    def set(self, grads: list[torch.Tensor]) -> None:
        for param, grad in zip(self.params, grads, strict=False):
            param.grad = grad.to(param.dtype) if self._half and grad is not None else grad

    def take(self) -> Grads:
        grads = self.get()
        self.clear(self.params)
        return grads

    def clear(self, params: Sequence[torch.Tensor]) -> None:
        for param in params:
            param.grad = None

    def watch(self) -> Watch:
        return TorchWatch(self.params)
