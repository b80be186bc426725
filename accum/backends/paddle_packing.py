"""Moves Paddle's gradients into a flat bucket, and gets them back."""

from __future__ import annotations

import paddle

from ..buckets import Bucket
from ..wire import Message
from . import paddle_ops
from .base import Blocks, Grads, Tensor
from .paddle_grads import PaddleGradients


class Packer:
    """Where Paddle allows it the bucket becomes the gradients' memory, so nothing is copied back."""

    def __init__(self, backend: PaddleGradients) -> None:
        self._backend = backend
        self._in_place = paddle_ops.can_coalesce()
        self._pieces: dict[Bucket, list[Tensor]] = {}  # between `pack` and `unpack`

    def _filled(self, bucket: Bucket) -> list[int]:
        specs = self._backend.specs
        return [i for i in bucket.indices if 0 not in specs[i].shape]

    def _or_zeros(self, bucket: Bucket, grads: Grads, index: int) -> Tensor:
        if (grad := grads[index]) is None:
            return paddle.zeros(self._backend.specs[index].shape, bucket.dtype)
        return grad if grad.is_contiguous() else grad.clone().contiguous()

    def pack(self, bucket: Bucket, grads: Grads, factor: float, tail: Message | None) -> Tensor:
        ops = self._backend.ops
        with paddle.no_grad():
            indices = self._filled(bucket)
            pieces = [self._or_zeros(bucket, grads, i) for i in indices]
            for index, piece in zip(indices, pieces, strict=True):
                grads[index] = piece
            if tail is not None:
                # The factor is a power of two unless a scaler's is not, and decoding rounds.
                pieces.append(paddle.to_tensor((tail / factor).astype(bucket.dtype)))
            if not pieces:
                return paddle.zeros([1], bucket.dtype)
            if not bucket.packed:
                (flat,) = pieces
            elif self._in_place:
                views, flat = paddle_ops.coalesce(pieces)
                for view, piece in zip(views, pieces, strict=True):
                    view._share_buffer_to(piece)
            else:
                flat = ops.concat([ops.reshape(piece, [-1]) for piece in pieces], 0)
            if bucket.packed:
                self._pieces[bucket] = pieces
            return flat if factor == 1 else ops.scale_(flat, factor, 0.0, True)

    def unpack(self, bucket: Bucket, flat: Tensor, grads: Grads, blocks: Blocks) -> Message | None:
        pieces = self._pieces.pop(bucket, None)
        if pieces is None:
            blocks.append(flat)
            return None
        ops, count = self._backend.ops, len(self._filled(bucket))
        with paddle.no_grad():
            # A collective may also leave its result in new memory.
            in_place = flat.data_ptr() == pieces[0].data_ptr()
            if not in_place:
                parts = ops.split(flat, [int(piece.size) for piece in pieces], 0)
                for part, piece in zip(parts, pieces, strict=True):
                    ops.assign_out_(ops.reshape(part, piece.shape), piece)
            blocks.extend([flat] if in_place else pieces[:count])
            if len(pieces) == count:
                return None
            tail = pieces[-1].numpy().copy()
            ops.scale_(pieces[-1], 0.0, 0.0, True)  # it is no part of the norm
            return tail
