"""Paddle's collectives. Gradients go through fleet's `fused_allreduce_gradients`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.utils import hybrid_parallel_util

from ..buckets import Bucket, Spec, plan_buckets
from ..errors import ConfigError
from ..wire import Message
from .base import Blocks, Grads, Tensor
from .paddle_grads import PaddleGradients
from .paddle_packing import Packer

_CARRIED_AS = {
    "float16": "float32",
    "bfloat16": "float32",
    "bool": "int32",
    "int8": "int32",
    "int16": "int32",
}


def is_hcg(group: Any) -> bool:
    return hasattr(group, "get_data_parallel_group")


class _Carrier:
    """Stands in for a parameter whose gradient is a whole bucket, since fleet's cost is per tensor."""

    trainable = True

    def __init__(self, grad: Tensor) -> None:
        self.grad = grad

    def _grad_ivar(self) -> Tensor:
        return self.grad


def _real_carrier(grad: Tensor) -> Any:
    """A real parameter in the same role. It costs two more copies and leans on nothing private."""
    param = paddle.base.framework.EagerParamBase(grad.shape, grad.dtype, name="accum_bucket")
    paddle.nn.initializer.Constant(0.0)(param)
    param.grad = grad
    return param


class PaddleLink:
    copies = True

    def __init__(self, group: Any, backend: PaddleGradients) -> None:
        self._hcg = group if is_hcg(group) else None
        self._group = group.get_data_parallel_group() if is_hcg(group) else group
        if not isinstance(self._group, dist.communication.group.Group) or self._group.rank < 0:
            raise ConfigError(f"group is {group!r}; pass fleet's hcg, or a Group that this rank belongs to.")
        self.rank: int = self._group.rank
        self.size: int = self._group.nranks
        self._backend = backend
        self._packer = Packer(backend)
        self._stand_ins: bool | None = None

    def reset(self) -> None:
        """Nothing is kept between updates."""

    def tensor(self, message: Message) -> Tensor:
        return paddle.to_tensor(message)

    def message(self, tensor: Tensor) -> Message:
        return tensor.numpy()

    def sum(self, message: Message) -> Message:
        if self.size == 1:
            return message
        tensor = self.tensor(message)
        dist.all_reduce(tensor, group=self._group)
        return self.message(tensor)

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        tensors = [t.detach() for t in tensors if t.size]
        if not tensors or self.size == 1:
            return
        specs = [self._backend.spec(t) for t in tensors]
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

    def pack(self, bucket: Bucket, grads: Grads, factor: float, tail: Message | None) -> Tensor:
        return self._packer.pack(bucket, grads, factor, tail)

    def unpack(self, bucket: Bucket, flat: Tensor, grads: Grads, blocks: Blocks) -> Message | None:
        return self._packer.unpack(bucket, flat, grads, blocks)

    def _fused(self, carriers: list[Any]) -> None:
        if self._hcg is not None or self.size == dist.get_world_size():
            hybrid_parallel_util.fused_allreduce_gradients(carriers, self._hcg)
        else:
            hybrid_parallel_util.fused_allreduce_gradients_with_group(carriers, self._group)

    def allreduce(self, tensors: list[Tensor], done: Callable[[int], object] | None = None) -> None:
        self._through_fleet(tensors)
        if done is not None:
            for index in range(len(tensors)):
                done(index)

    def _through_fleet(self, tensors: list[Tensor]) -> None:
        if self._stand_ins is not False:
            try:
                self._fused([_Carrier(tensor) for tensor in tensors])
            except (AttributeError, TypeError):
                # The first call is the start-up probe, and fleet looks at its arguments before it sends.
                if self._stand_ins:
                    raise
            else:
                self._stand_ins = True
                return
        self._stand_ins = False
        carriers = [_real_carrier(tensor) for tensor in tensors]
        self._fused(carriers)
        with paddle.no_grad():
            for tensor, carrier in zip(tensors, carriers, strict=True):
                paddle.assign(carrier.grad, tensor)
