"""PyTorch's collectives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from ...buckets import BUCKET, Bucket
from ..base import Blocks, Scalar, Unread
from .arithmetic import multiply
from .exiting import pause_at_exit
from .gradients import TorchGradients


class _Buffer(NamedTuple):
    flat: torch.Tensor
    body: torch.Tensor
    views: list[torch.Tensor]  # of the body, one for each parameter
    tail: torch.Tensor


class TorchLink:
    copies = False

    def __init__(self, group: Any, gradients: TorchGradients) -> None:
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)
        self._group = group
        self._gradients = gradients
        # The backend's name does not tell: it may be "undefined", or a list such as "cuda:nccl,cpu:gloo".
        carried = [device.type for device in group._device_types]
        self._for_cpu = "cpu" if "cpu" in carried or not carried else carried[0]
        # Kept from one update to the next: making the views anew costs more than the copy does.
        self._flats: dict[Bucket, _Buffer] = {}
        pause_at_exit()

    def reserve(self, buckets: Sequence[Bucket], tail: int) -> None:
        self._flats.clear()
        self._flats.update({b: self._allocate(b, tail * (not i)) for i, b in enumerate(buckets) if b.packed})

    def _carried(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor`, or a copy on the accelerator if it is on the CPU and the group cannot carry that."""
        return tensor.to(self._for_cpu) if self._for_cpu != "cpu" and tensor.is_cpu else tensor

    def digits(self, message: NDArray[np.float64], unread: Mapping[int, Unread]) -> torch.Tensor:
        tensor = torch.from_numpy(message).to(self._gradients.scalars.device, non_blocking=True)
        for index, value in unread.items():
            tensor[index] = value
        return tensor.view(torch.int16).to(torch.float32)

    def to_host(self, tensor: torch.Tensor) -> NDArray[np.floating]:
        return tensor.cpu().numpy()

    def sum(self, tensor: torch.Tensor) -> None:
        self.allreduce([tensor])

    def largest(self, value: Scalar) -> Unread:
        tensor = self._carried(self._gradients.scalars.add(value, 0.0))
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return self._gradients.scalars.of(tensor)

    def gather_objects(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    def broadcast(self, tensors: Sequence[torch.Tensor], source: int) -> None:
        own = [tensor.data for tensor in tensors]
        sent = [self._carried(tensor) for tensor in own]
        dist._broadcast_coalesced(self._group, sent, 4 * BUCKET, source)
        for tensor, result in zip(own, sent, strict=True):
            if result is not tensor:
                tensor.copy_(result)

    def allreduce(self, tensors: list[torch.Tensor], done: Callable[[int], object] | None = None) -> None:
        sent = [self._carried(tensor) for tensor in tensors]
        works = [dist.all_reduce(tensor, group=self._group, async_op=True) for tensor in sent]
        for index, work in enumerate(works):
            work.wait()
            if sent[index] is not tensors[index]:
                tensors[index].copy_(sent[index])
            if done is not None:
                done(index)

    def _allocate(self, bucket: Bucket, tail: int) -> _Buffer:
        params = [self._gradients.params[i] for i in bucket.indices]
        sizes = [p.numel() for p in params]
        flat = torch.empty(sum(sizes) + tail, dtype=getattr(torch, bucket.dtype), device=bucket.device)
        *pieces, end = flat.split([*sizes, tail])
        # Fused optimizers need a gradient with its parameter's strides (channels_last, say).
        views = [
            piece.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for piece, p in zip(pieces, params, strict=True)
        ]
        return _Buffer(flat, flat[: sum(sizes)], views, end)

    def pack(
        self, bucket: Bucket, grads: list[torch.Tensor], factor: Scalar, tail: torch.Tensor | None
    ) -> torch.Tensor:
        if not bucket.packed:
            (index,) = bucket.indices
            if grads[index] is None:
                shape = self._gradients.specs[index].shape
                return torch.zeros(shape, dtype=getattr(torch, bucket.dtype), device=bucket.device)
            grad = grads[index].contiguous()
            multiply([grad], factor)
            return grad
        flat, body, views, end = self._flats[bucket]
        mine = [grads[i] for i in bucket.indices]
        present = [g for g in mine if g is not None]
        if len(present) < len(mine):
            body.zero_()
            views = [view for view, g in zip(views, mine, strict=True) if g is not None]
        if present:
            torch._foreach_copy_(views, present)
            multiply([body], factor)
        if tail is None:
            return body
        end.copy_(tail)
        return flat

    def unpack(
        self, bucket: Bucket, flat: torch.Tensor, grads: list[torch.Tensor], blocks: Blocks
    ) -> torch.Tensor | None:
        if not bucket.packed:
            param = self._gradients.params[bucket.indices[0]]
            grad = flat if param.is_contiguous() else torch.empty_like(param, dtype=flat.dtype).copy_(flat)
            grads[bucket.indices[0]] = grad
            blocks.append(grad)
            return None
        _, body, views, end = self._flats[bucket]
        blocks.append(body)
        for index, view in zip(bucket.indices, views, strict=True):
            grads[index] = view
        return end
