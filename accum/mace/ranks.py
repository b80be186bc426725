"""Starts a run's ranks, and with `--global_batch_size` hides them from MACE."""

from __future__ import annotations

import argparse
from contextlib import ExitStack

import torch
import torch.distributed as dist
from mace.tools.distributed_tools import xpu_device_index

from ..backends.framework import framework_named
from ..runs.ranks import Ranks
from . import patches


def start(args: argparse.Namespace, as_one_process: bool, undo: ExitStack) -> Ranks:
    """Start the process group before MACE would.

    If `as_one_process`, MACE's statistics, losses and metrics then take each rank for a single process.
    """
    rank, local_rank, size = patches.START_RANKS.original()(args)
    if args.distributed and dist.is_initialized():
        if args.device == "cuda":
            torch.cuda.set_device(local_rank)
        elif args.device == "xpu":
            torch.xpu.set_device(xpu_device_index(local_rank))
        if as_one_process:
            args.distributed = False
            undo.enter_context(patches.SCRIPT_RANKS.replace(lambda _: (rank, local_rank, 1)))
            undo.enter_context(patches.IS_DDP.replace(lambda: False))
            undo.enter_context(patches.METRICS_RANKS.replace(lambda: False))
    return Ranks(framework_named("torch"), rank, size)


def end() -> None:
    """End the process group, if MACE has not."""
    if dist.is_initialized():
        dist.destroy_process_group()
