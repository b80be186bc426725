"""MACE's training loop, with accum making each update."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from .. import Accumulator, NonFiniteError
from . import internals, losses
from .pieces import PREDICTIONS, Cutter, Piece, bare, electrostatics_of


def train(stock_train: Callable[..., None], cutter: Cutter, max_frames: float, **arguments: Any) -> None:
    """Stands in for `mace.tools.train`, and runs it."""
    model, wrapper, max_norm = arguments["model"], arguments["distributed_model"], arguments["max_grad_norm"]

    def clip() -> None:
        # PyTorch's clip, as in MACE. It adds 1e-6 to the norm, and accum's own does not.
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)

    acc = Accumulator(model if wrapper is None else wrapper, arguments["optimizer"], on_gradients=clip)
    with patch.object(
        internals.module("tools.train"), "take_step", partial(_update, acc, cutter, max_frames)
    ):
        stock_train(**arguments)
    acc.close()


def _update(
    acc: Accumulator,
    cutter: Cutter,
    max_frames: float,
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

    def forward(piece: Piece) -> dict[str, Any]:
        outputs = model(cutter.inputs(batch, piece), training=True, **wanted)
        return {name: outputs[name] for name in PREDICTIONS if name in outputs}

    def attempt(pieces: list[Piece]) -> Any:
        acc.discard()  # what an attempt that ran out of memory has left
        with acc.micro_step() as step:
            loss = step.backward_pieces(forward, pieces, batch_loss)
            cutter.passes_done()
        return loss

    try:
        with electrostatics_of(batch, bare(model)):
            loss = cutter.run(batch, max_frames, attempt)
    except NonFiniteError as error:
        raise NonFiniteError(
            "A batch's gradient is not finite, so training stopped before it could reach the weights. "
            "Check the data or lower --lr, and go on with --restart_latest."
        ) from error
    if ema is not None:
        ema.update()
    return loss, {"loss": loss.cpu().numpy(), "time": time.time() - began}
