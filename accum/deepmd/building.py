"""What accum changes while stock builds a trainer for it."""

from __future__ import annotations

import copy
import dataclasses
import importlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from . import frameworks, pieces
from .settings import Settings
from .stock import replaced


def _on_cpu(backend: str) -> bool:
    return importlib.import_module(f"deepmd.{backend}.utils.env").DEVICE.type == "cpu"


@contextmanager
def process_group(backend: str) -> Iterator[None]:
    """Stock asks for NCCL under torchrun, even on the CPU. Give it gloo there."""
    if "LOCAL_RANK" not in os.environ:
        yield
        return
    import torch.distributed as dist

    start = dist.init_process_group
    try:
        with replaced(dist, init_process_group=(lambda **_: start("gloo")) if _on_cpu(backend) else start):
            yield
    except SystemExit:
        if dist.is_initialized():
            dist.destroy_process_group()
        raise


def counts_epochs(training: dict[str, Any]) -> bool:
    return bool(training.get("numb_epoch") or training.get("num_epoch_dict"))


def with_epochs_in_updates(backend: str, config: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """`config`, such that stock's count of batches for the epochs becomes a count of updates."""
    batches = Settings.of(config["training"]).batches_per_epoch_unit(frameworks.of(backend).ranks())
    if batches == 1:
        return config, batches
    training = copy.copy(config["training"])
    shrink = (1 - 1e-12) / batches  # stock rounds up, so a whole number must not come out just above
    if training.get("numb_epoch"):
        training["numb_epoch"] *= shrink
    else:
        training["num_epoch_dict"] = {task: n * shrink for task, n in training["num_epoch_dict"].items()}
    return {**config, "training": training}, batches


def _cut_samples(samples: list[dict[str, Any]], max_atoms: int) -> list[dict[str, Any]]:
    cut = []
    for sample in samples:
        frames, width = sample["atype"].shape
        size = pieces.frames_per_piece(width, max_atoms)
        cut += [pieces.cut(sample, frames, start, start + size) for start in range(0, frames, size)]
    return cut


@contextmanager
def constructing(backend: str, module: ModuleType, settings: Settings) -> Iterator[None]:
    """For the constructor of the `Trainer` in `module`."""
    with ExitStack() as stack:
        if backend == "pt" and _on_cpu(backend):
            import torch

            def cpu_ddp(model: Any, *, device_ids: Any, output_device: Any, **options: Any) -> Any:
                return torch.nn.parallel.DistributedDataParallel(model, **options)

            stack.enter_context(replaced(torch.cuda, set_device=lambda _: None))
            stack.enter_context(replaced(module, DDP=cpu_ddp))
        if restore := getattr(module, "set_optimizer_state_dict", None):
            # A parameter that never had a gradient has no saved state, which would stop a sharded restart.
            def restore_leniently(*args: Any, options: Any, **kwargs: Any) -> None:
                restore(*args, options=dataclasses.replace(options, strict=False), **kwargs)

            stack.enter_context(replaced(module, set_optimizer_state_dict=restore_leniently))
        if settings.max_atoms is not None:
            # The statistics take several batches of a system at once, which would set the peak of memory.
            sample, size = module.make_stat_input, settings.max_atoms
            limit = size if isinstance(size, int) else 1
            stack.enter_context(
                replaced(module, make_stat_input=lambda *a, **k: _cut_samples(sample(*a, **k), limit))
            )
        yield
