"""Exact messages between ranks, as float32 tensors that survive being summed or averaged.

Each rank writes into a slot of its own and leaves zeros in the others, so a sum gathers. A value is cut
into 16-bit integers, which float32 holds exactly and which rounding recovers after an average. That
happens on the device, so values that lie there are sent unread.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..backends.base import Link, Scalar, Tensor


class Message(NamedTuple):
    """`values` of each rank, and `flags` that any rank may set. All ranks send as many of each."""

    link: Link
    values: Sequence[Scalar]
    flags: Sequence[bool] = ()

    @property
    def _start(self) -> int:
        """Where the slots begin, in float64s. The flags come first, four to each."""
        return -(-len(self.flags) // 4)

    @property
    def after_flags(self) -> int:
        """How many elements of the encoded tensor come after the flags."""
        return 4 * self.link.size * len(self.values)

    @property
    def length(self) -> int:
        return 4 * self._start + self.after_flags

    def encode(self) -> Tensor:
        link, width = self.link, len(self.values)
        host, unread = np.zeros(self._start + link.size * width), {}
        host.view(np.int16)[: len(self.flags)] = self.flags
        for index, value in enumerate(self.values, self._start + link.rank * width):
            if isinstance(value, (float, int)):
                host[index] = value
            else:
                unread[index] = value
        return link.digits(host, unread)

    def decode(self, reduced: Tensor, divisor: int = 1) -> tuple[list[list[float]], list[bool]]:
        """Every rank's values, and which flags any rank set. This is the one read from the device."""
        host = self.link.to_host(reduced)
        digits = np.rint(host[4 * self._start :] * divisor).astype(np.int16)
        rows = digits.view(np.float64).reshape(self.link.size, -1)
        return rows.tolist(), (host[: len(self.flags)] > 0).tolist()


def gather(link: Link, values: Sequence[Scalar]) -> list[list[float]]:
    """Every rank's `values`, exactly."""
    message = Message(link, values)
    link.sum(tensor := message.encode())
    return message.decode(tensor)[0]
