"""Exact messages between ranks, as float32 arrays that survive being summed or averaged.

Each rank writes into a slot of its own and leaves zeros in the others, so a sum gathers. A value is
cut into 16-bit integers, which float32 holds exactly and which rounding recovers after an average.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Message = NDArray[np.floating]


class Report(NamedTuple):
    """What one rank says at a boundary."""

    running: float  # 0 once the rank is in flush()
    closed: float  # windows closed so far, which every rank must agree on
    micro_steps: float
    weight: float = 0.0
    loss: float = 0.0  # sum of weight * loss
    fault: float = 0.0  # a Fault
    gain: float = 0.0  # the gradients hold gain * sum(weight * gradient); 0 if there are none
    first_weight: float = 0.0  # of the first micro-step that contributed
    first_squares: float = 0.0  # squared norm of the gradients after it
    usage: float = 0.0  # checksum of which parameters each micro-step used; sharded models only


def encode(values: Sequence[float], rank: int, size: int, flags: Sequence[bool] = ()) -> Message:
    """This rank's share of a message: `values` in its own slot, and `flags` where all ranks add theirs."""
    digits = np.array(values, np.float64).view(np.uint16)
    message = np.zeros(size * len(digits) + len(flags), np.float32)
    message[rank * len(digits) : (rank + 1) * len(digits)] = digits
    message[size * len(digits) :] = flags
    return message


def decode(message: Message, size: int, width: int, divisor: int = 1) -> tuple[list[list[float]], list[bool]]:
    """Every rank's `width` values, and which flags any rank set, from the reduced message."""
    end = size * width * 4
    digits = np.rint(message[:end] * divisor).astype(np.uint16)
    return digits.view(np.float64).reshape(size, width).tolist(), (message[end:] > 0).tolist()
