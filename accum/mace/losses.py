"""MACE's loss on a whole batch, in a form that a rank can call any number of times by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from mace.modules import loss as stock

from .pieces import PREDICTIONS


def of_batch(loss_fn: Any, batch: Any) -> Callable[[dict[str, Any]], Any]:
    """The function from the model's outputs to `loss_fn`'s value. All ranks call this together.

    On several ranks most terms divide by a count that they sum over the ranks. That depends on shapes alone,
    so it is taken here, once, with the labels standing in for the outputs.
    """
    if not torch.distributed.is_initialized():
        return lambda outputs: loss_fn(pred=outputs, ref=batch)

    reduce_over_ranks = stock.reduce_loss
    factors = []

    def measure(raw_loss: Any, ddp: bool | None = None) -> Any:
        factors.append(reduce_over_ranks(torch.ones_like(raw_loss), ddp))
        return factors[-1]

    def loss(outputs: dict[str, Any]) -> Any:
        remaining = iter(factors)
        with patch.object(stock, "reduce_loss", lambda raw_loss, ddp=None: raw_loss.mean() * next(remaining)):
            return loss_fn(pred=outputs, ref=batch)

    with patch.object(stock, "reduce_loss", measure):
        loss_fn(pred={name: batch[name] for name in PREDICTIONS}, ref=batch)
    return loss
