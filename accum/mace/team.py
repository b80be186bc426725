"""The ranks of a run, and what they agree on."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .. import AccumError
from . import internals

T = TypeVar("T")


class Team:
    """It starts the process group, before MACE would."""

    def __init__(self, args: argparse.Namespace, deals: bool) -> None:
        tools = internals.module("tools.distributed_tools")
        self.rank, self.local_rank, self.size = tools.init_distributed(args)
        self.has_group = bool(args.distributed) and dist.is_initialized()
        self.deals = deals and self.has_group
        """Whether accum deals out the frames, while MACE takes itself for a single process on every rank."""
        self._device = args.device
        if self.has_group and args.device == "cuda":
            torch.cuda.set_device(self.local_rank)
        elif self.has_group and args.device == "xpu":
            torch.xpu.set_device(tools.xpu_device_index(self.local_rank))

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def total(self, numbers: Any, how: str = "SUM") -> Any:
        """Of integers, over the ranks. The result is on the device."""
        tensor = torch.as_tensor(numbers, dtype=torch.int64, device=self._device)
        if self.size > 1:
            dist.all_reduce(tensor, getattr(dist.ReduceOp, how))
        return tensor

    def on_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does it, and every rank gets its result or its error."""
        outcome: Any = None
        try:
            outcome = work() if self.rank == 0 else None
        except AccumError as error:
            outcome = error
        if isinstance(outcome := self.gather(outcome)[0], AccumError):
            raise outcome
        return outcome

    def close(self) -> None:
        if self.has_group and dist.is_initialized():
            dist.destroy_process_group()
