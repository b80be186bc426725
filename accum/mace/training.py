"""MACE's training loop, with accum making each update."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from .. import Accumulator, NonFiniteError
from . import internals, losses
from .pieces import PREDICTIONS, Passes, Piece, log


def train(stock_train: Callable[..., None], passes: Passes, acc_freq: int, **arguments: Any) -> None:
    """Stands in for `mace.tools.train`, and runs it."""
    model, wrapper, max_norm = arguments["model"], arguments["distributed_model"], arguments["max_grad_norm"]
    stock = internals.module("tools.train")
    stock_epoch = stock.train_one_epoch

    def clip() -> None:
        # PyTorch's clip, as in MACE. It adds 1e-6 to the norm, and accum's own does not.
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)

    def epoch(data_loader: Any, **rest: Any) -> None:
        stock_epoch(data_loader=_joined(data_loader, acc_freq), **rest)

    if acc_freq > 1:
        updates = math.ceil(len(arguments["train_loader"]) / acc_freq)
        log.info("accum: an update joins up to %d batches, so an epoch makes %d.", acc_freq, updates)
    acc = Accumulator(model if wrapper is None else wrapper, arguments["optimizer"], on_gradients=clip)
    with patch.multiple(stock, train_one_epoch=epoch, take_step=partial(_update, acc, passes)):
        stock_train(**arguments)
    acc.close()


def _joined(loader: Any, count: int) -> Any:
    """`loader`, with every `count` batches as one. The last holds those that are left."""
    if count == 1:
        return loader

    def windows() -> Iterator[list[int]]:
        for batches in torch.utils.data.BatchSampler(loader.batch_sampler, count, drop_last=False):
            yield [frame for batch in batches for frame in batch]

    kept = ("collate_fn", "num_workers", "pin_memory", "multiprocessing_context", "generator")
    return torch.utils.data.DataLoader(
        loader.dataset, batch_sampler=windows(), **{name: getattr(loader, name) for name in kept}
    )


def _update(
    acc: Accumulator,
    passes: Passes,
    *,
    model: Any,
    loss_fn: Any,
    batch: Any,
    ema: Any,
    output_args: dict[str, bool],
    device: Any,
    optimizer: Any,
    max_grad_norm: float | None,
) -> tuple[Any, dict[str, Any]]:
    """Stands in for `take_step`. `acc` already has the optimizer and the clip."""
    began = time.time()
    batch = batch.to(device)
    batch_loss = losses.of_batch(loss_fn, batch)
    wanted = {
        "compute_force": output_args["forces"],
        "compute_virials": output_args["virials"],
        "compute_stress": output_args["stress"],
    }
    if output_args.get("magforces"):  # only the magnetic models know the keyword
        wanted["compute_magforces"] = True

    def call(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        outputs = model(inputs, training=True, **wanted)
        return {name: outputs[name] for name in PREDICTIONS if name in outputs}

    def work(forward: Callable[[Piece], Any], pieces: list[Piece]) -> Any:
        with acc.micro_step() as step:
            loss = step.backward_pieces(forward, pieces, batch_loss)
            passes.finished()
        return loss

    try:
        loss = passes.run(model, batch, call, work, undo=acc.discard)
    except NonFiniteError as error:
        raise NonFiniteError(
            "A batch's gradient is not finite, so training stopped before it could reach the weights. "
            "Check the data or lower --lr, and go on with --restart_latest."
        ) from error
    if ema is not None:
        ema.update()
    return loss, {"loss": loss.cpu().numpy(), "time": time.time() - began}
