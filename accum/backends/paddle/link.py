"""Paddle's collectives. Gradients go through fleet's `fused_allreduce_gradients`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import paddle
import paddle.distributed as dist
from numpy.typing import NDArray
from paddle.distributed.fleet.utils import hybrid_parallel_util

from ...buckets import Bucket, Spec, plan_buckets
from ...errors import ConfigError
from ..base import Blocks, Scalar, Unread
from .arithmetic import multiply
from .gradients import PaddleGradients
from .scalars import on_device, ops

_CARRIED_AS = {
    "float16": "float32",
    "bfloat16": "float32",
    "bool": "int32",
    "int8": "int32",
    "int16": "int32",
}


def is_hcg(group: Any) -> bool:
    return hasattr(group, "get_data_parallel_group")


def _coalesce(tensors: list[paddle.Tensor]) -> paddle.Tensor:
    """A flat copy of contiguous `tensors`, none of them empty, which becomes their memory."""
    views, flat = ops.coalesce_tensor(
        tensors, tensors[0].dtype, True, False, False, 0.0, False, -1, -1, [], []
    )
    for view, tensor in zip(views, tensors, strict=True):
        view._share_buffer_to(tensor)
    return flat


class _Carrier:
    """Stands in for a parameter whose gradient is a whole bucket, since fleet's cost is per tensor."""

    trainable = True

    def __init__(self, grad: paddle.Tensor) -> None:
        self.grad = grad

    def _grad_ivar(self) -> paddle.Tensor:
        return self.grad


class PaddleLink:
    copies = True

    def __init__(self, group: Any, gradients: PaddleGradients) -> None:
        self._hcg = group if is_hcg(group) else None
        self._group = group.get_data_parallel_group() if is_hcg(group) else group
        if not isinstance(self._group, dist.communication.group.Group) or self._group.rank < 0:
            raise ConfigError(f"group is {group!r}; pass fleet's hcg, or a Group that this rank belongs to.")
        self.rank: int = self._group.rank
        self.size: int = self._group.nranks
        self._gradients = gradients
        self._pieces: dict[Bucket, list[paddle.Tensor]] = {}  # between `pack` and `unpack`
        self._places = functools.lru_cache(16)(paddle.to_tensor)

    def reserve(self, buckets: Sequence[Bucket], tail: int) -> None:
        """Nothing is kept between updates."""

    def digits(self, message: NDArray[np.float64], unread: Mapping[int, Unread]) -> paddle.Tensor:
        tensor = paddle.to_tensor(message)
        if unread:  # one scatter takes less time than a single `tensor[index] = value`
            values = ops.stack([on_device(value) for value in unread.values()], 0)
            tensor = ops.scatter(tensor, self._places(tuple(unread)), values, True)
        return ops.cast(ops.view_dtype(tensor, paddle.int16), paddle.float32)

    def to_host(self, tensor: paddle.Tensor) -> NDArray[np.floating]:
        return tensor.numpy()

    def sum(self, tensor: paddle.Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor, group=self._group)

    def largest(self, value: Scalar) -> NoReturn:
        raise ConfigError("Sharding is not supported; accum on Paddle needs plain data parallelism.")

    def gather_objects(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values: list[Any] = []
        dist.all_gather_object(values, value, self._group)
        return values

    def broadcast(self, tensors: Sequence[paddle.Tensor], source: int) -> None:
        tensors = [t.detach() for t in tensors if t.size]
        if not tensors or self.size == 1:
            return
        specs = [self._gradients.spec(t) for t in tensors]
        carried = [Spec(s.shape, _CARRIED_AS.get(s.dtype, s.dtype), "") for s in specs]
        for bucket in plan_buckets(carried):
            if not bucket.indices:
                continue
            flat = paddle.concat([tensors[i].cast(bucket.dtype).reshape([-1]) for i in bucket.indices])
            dist.broadcast(flat, src=self._group.ranks[source], group=self._group)
            if self.rank != source:
                pieces = paddle.split(flat, [specs[i].numel for i in bucket.indices])
                for i, piece in zip(bucket.indices, pieces, strict=True):
                    paddle.assign(piece.reshape(specs[i].shape).cast(specs[i].dtype), tensors[i])

    def allreduce(self, tensors: list[paddle.Tensor], done: Callable[[int], object] | None = None) -> None:
        carriers = [_Carrier(tensor) for tensor in tensors]
        if self._hcg is not None or self.size == dist.get_world_size():
            hybrid_parallel_util.fused_allreduce_gradients(carriers, self._hcg)
        else:
            hybrid_parallel_util.fused_allreduce_gradients_with_group(carriers, self._group)
        if done is not None:
            for index in range(len(tensors)):
                done(index)

    def pack(
        self, bucket: Bucket, grads: list[paddle.Tensor], factor: Scalar, tail: paddle.Tensor | None
    ) -> paddle.Tensor:
        """The bucket becomes the gradients' memory, so nothing has to be copied back."""
        specs, pieces = self._gradients.specs, []
        with paddle.no_grad():
            for i in bucket.indices:
                if 0 not in specs[i].shape:
                    grad = paddle.zeros(specs[i].shape, bucket.dtype) if grads[i] is None else grads[i]
                    grads[i] = grad if grad.is_contiguous() else grad.clone().contiguous()
                    pieces.append(grads[i])
            if tail is not None:  # it is scaled with the rest, and decoding rounds
                pieces.append(
                    multiply(tail if bucket.dtype == "float32" else tail.cast(bucket.dtype), 1 / factor)
                )
            if not pieces:
                return paddle.zeros([1], bucket.dtype)
            flat = _coalesce(pieces) if bucket.packed else pieces[0]
            if bucket.packed:
                self._pieces[bucket] = [*pieces, None] if tail is None else pieces
            return multiply(flat, factor)

    def unpack(
        self, bucket: Bucket, flat: paddle.Tensor, grads: list[paddle.Tensor], blocks: Blocks
    ) -> paddle.Tensor | None:
        *pieces, tail = self._pieces.pop(bucket, [None])
        if tail is not None and not pieces:
            return flat
        if tail is not None:
            cut = flat.shape[0] - tail.shape[0]
            flat, tail = flat._slice(0, cut), flat._slice(cut, flat.shape[0])
        if pieces and flat.data_ptr() != pieces[0].data_ptr():  # a collective may leave its result elsewhere
            with paddle.no_grad():
                for part, piece in zip(flat.split([int(p.size) for p in pieces]), pieces, strict=True):
                    paddle.assign(part.reshape(piece.shape), piece)
            blocks.extend(pieces)
        else:
            blocks.append(flat)
        return tail
