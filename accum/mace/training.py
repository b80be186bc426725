"""One update: MACE's loss, clip, optimizer and EMA, on a batch that runs in pieces."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch

from .. import Accumulator, NonFiniteError, Update
from ..passes.frames import Frames
from . import dealing, losses, pieces
from .order import Order
from .pieces import PREDICTIONS, Passes
from .team import Team


def predictor(output_args: dict[str, bool]) -> pieces.Call:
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

    return call


class Updater:
    """`arguments` are those of `mace.tools.train`. `on_gradients` is called before the clip."""

    def __init__(
        self,
        arguments: dict[str, Any],
        passes: Passes,
        order: Order,
        team: Team,
        on_gradients: Callable[[], object],
    ) -> None:
        self._model, self._max_norm = arguments["model"], arguments["max_grad_norm"]
        self._passes, self._order, self._team, self._on_gradients = passes, order, team, on_gradients
        self._norm: Any = None
        wrapper, group = arguments["distributed_model"], torch.distributed.group.WORLD if team.deals else None
        model = self._model if wrapper is None else wrapper
        self.acc = Accumulator(model, arguments["optimizer"], on_gradients=self._clip, group=group)
        self.update: Update | None = None
        """The latest, with the norm that its gradient had before the clip."""

    def _clip(self) -> None:
        self._on_gradients()
        # PyTorch's clip, as in MACE. It adds 1e-6 to the norm, and accum's own does not.
        if self._max_norm is not None:
            self._norm = torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._max_norm)

    def take_step(
        self,
        *,
        model: Any,
        loss_fn: Any,
        batch: Any,
        ema: Any,
        output_args: dict[str, bool],
        device: Any,
        **_: Any,
    ) -> tuple[Any, dict[str, Any]]:
        """Stands in for MACE's. `acc` already has the optimizer and the clip."""
        began, team, passes = time.time(), self._team, self._passes
        batch = batch.to(device)
        # Every rank has the same weight, since each one's loss already counts it by its frames.
        if team.deals:
            batch_loss, periodic = dealing.share_of_loss(loss_fn, batch, team, self._order.idle)
            weight = self._order.frames / team.size
        else:
            batch_loss, periodic, weight = losses.of_batch(loss_fn, batch), False, batch.num_graphs

        def work(forward: Callable[[Frames], Any], parts: list[Frames]) -> tuple[Any, Any]:
            with self.acc.micro_step() as step:
                loss = step.backward_pieces(forward, parts, batch_loss, weight)
                passes.finished()
            return loss, step.update

        try:
            with pieces.electrostatics(self._model, periodic):
                loss, update = passes.run(model, batch, predictor(output_args), work, undo=self.acc.discard)
        except NonFiniteError as error:
            raise NonFiniteError(
                "A batch's gradient is not finite, so training stopped before it could reach the weights. "
                "Mend the data and go on with --resume, or lower --lr and use --restart_latest."
            ) from error
        if ema is not None:
            ema.update()
        self.update = (
            update if self._norm is None else dataclasses.replace(update, grad_norm=float(self._norm))
        )
        return loss, {"loss": update.loss if team.deals else loss.cpu().numpy(), "time": time.time() - began}
