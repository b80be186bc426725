"""PyTorch's collectives, and DDP's own reducer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..buckets import BUCKET, Bucket
from ..wire import Message
from .base import Blocks, Grads, Scalar, Tensor
from .torch_grads import TorchGradients


class _Buffer(NamedTuple):
    flat: Tensor
    body: Tensor
    views: list[Tensor]  # of the body, one for each parameter
    tail: Tensor


class TorchLink:
    copies = False

    def __init__(self, group: Any, backend: TorchGradients) -> None:
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)
        self._group = group
        self._backend = backend
        # Kept from one update to the next: making the views anew costs more than the copy does.
        self._flats: dict[Bucket, _Buffer] = {}

    def reset(self) -> None:
        self._flats.clear()

    def tensor(self, message: Message) -> Tensor:
        return torch.from_numpy(message).to(self._backend.device)

    def message(self, tensor: Tensor) -> Message:
        return tensor.cpu().numpy()

    def sum(self, message: Message) -> Message:
        tensor = self.tensor(message)
        dist.all_reduce(tensor, group=self._group)
        return self.message(tensor)

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        dist._broadcast_coalesced(self._group, [t.data for t in tensors], 4 * BUCKET, source)

    def _allocate(self, bucket: Bucket, tail: int) -> _Buffer:
        params = [self._backend.params[i] for i in bucket.indices]
        sizes = [p.numel() for p in params]
        flat = torch.empty(sum(sizes) + tail, dtype=getattr(torch, bucket.dtype), device=bucket.device)
        *pieces, end = flat.split([*sizes, tail])
        # Fused optimizers need a gradient with its parameter's strides (channels_last, say).
        views = [
            piece.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for piece, p in zip(pieces, params, strict=True)
        ]
        return _Buffer(flat, flat[: sum(sizes)], views, end)

    def pack(self, bucket: Bucket, grads: Grads, factor: float, tail: Message | None) -> Tensor:
        if not bucket.packed:
            (index,) = bucket.indices
            if grads[index] is None:
                shape = self._backend.specs[index].shape
                return torch.zeros(shape, dtype=getattr(torch, bucket.dtype), device=bucket.device)
            grad = grads[index].contiguous()
            return grad if factor == 1 else grad.mul_(factor)
        if bucket not in self._flats:
            self._flats[bucket] = self._allocate(bucket, 0 if tail is None else len(tail))
        flat, _, views, end = self._flats[bucket]
        mine = [grads[i] for i in bucket.indices]
        present = [g for g in mine if g is not None]
        if len(present) < len(mine):
            flat.zero_()
            views = [view for view, g in zip(views, mine, strict=True) if g is not None]
        if present:
            torch._foreach_copy_(views, present)
            if factor != 1:
                flat.mul_(factor)
        if tail is not None:
            end.copy_(torch.from_numpy(tail))
        return flat

    def allreduce(self, tensors: list[Tensor], done: Callable[[int], object] | None = None) -> None:
        works = [dist.all_reduce(tensor, group=self._group, async_op=True) for tensor in tensors]
        for index, work in enumerate(works):
            work.wait()
            if done is not None:
                done(index)

    def unpack(self, bucket: Bucket, flat: Tensor, grads: Grads, blocks: Blocks) -> Message | None:
        if not bucket.packed:
            param = self._backend.params[bucket.indices[0]]
            grad = flat if param.is_contiguous() else torch.empty_like(param, dtype=flat.dtype).copy_(flat)
            grads[bucket.indices[0]] = grad
            blocks.append(grad)
            return None
        _, body, views, end = self._flats[bucket]
        blocks.append(body)
        for index, view in zip(bucket.indices, views, strict=True):
            grads[index] = view
        return self.message(end) if end.numel() else None


class _Anchor(torch.autograd.Function):  # type: ignore[misc]
    """Reaches every parameter and adds nothing, so that the reducer waits for none that the loss left out."""

    @staticmethod
    def forward(ctx: Any, *params: Tensor) -> Tensor:
        ctx.count = len(params)
        return params[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count


def _note_arming(wrapper: Any, *_: object) -> None:
    if wrapper.require_forward_param_sync:
        wrapper._accum_armed = True


class DDPReducer:
    """Arms DDP's reducer just before a backward pass. Every forward can then stay under `no_sync`."""

    def __init__(self, wrapper: Any, backend: TorchGradients) -> None:
        self._reducer = wrapper.reducer
        self._backend = backend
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

    def covers(self, params: Sequence[Tensor]) -> bool:
        return self._known.issuperset(map(id, params))

    def _run(self, roots: list[Tensor], seeds: list[Tensor]) -> None:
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

    def backward(self, loss: Tensor | None, seed: Scalar) -> list[int]:
        params = self._backend.params
        unused = {i for i, p in enumerate(params) if p.grad is None}

        def note_use(index: int, grad: Tensor | None) -> None:
            if grad is not None:
                unused.discard(index)

        hooks = [params[i].register_hook(partial(note_use, i)) for i in unused if params[i].requires_grad]
        for param in self._params:
            if param.grad is None:
                param.grad = torch.zeros_like(param)
        try:
            if loss is None:
                self._run([], [])
            else:
                self._run([loss], [self._backend.seed_for(loss, seed)])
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
