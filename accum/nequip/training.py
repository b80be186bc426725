"""An update of a NequIP module: its own loss, once, on the window's frames joined."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from nequip.train import EMALightningModule
from nequip.train.callbacks import SoftAdapt

from ..passes.frames import Frames
from .batches import Batch, Data, detached, joined
from .loss import Loss, make_sums_floats
from .passes import Passes


class Training:
    """An RMSE, a maximum or a mean over types is no sum over batches, so no weights could make it exact.

    A window's batches are therefore held until its last, joined, and cut into the passes that fit.
    """

    def __init__(self, trainer: Any, max_atoms: int | str | None, undo: ExitStack) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        managers = self._module.loss, self._module.train_metrics
        self._passes = Passes(self._module, managers, "training", max_atoms)
        if trainer.world_size > 1:
            make_sums_floats(self._module)
        for callback in trainer.callbacks:
            if isinstance(callback, SoftAdapt):
                hook = partial(_once_a_window, callback.on_train_batch_start)
                undo.enter_context(patch.object(callback, "on_train_batch_start", hook))

    def backward(self, step: Any, batches: list[Data], batch_idx: int) -> Any:
        """Add the batches to the window, in the micro-step `step`, and log. Returns their loss."""
        module, passes, batch = self._module, self._passes, Batch(batches)
        target = module.process_target(batch.data, batch_idx)
        loss = Loss(module.loss, target, self._trainer.global_rank, self._trainer.world_size)
        latest: Data = {}

        def model(data: Data) -> Data:
            with self._trainer.precision_plugin.train_step_context():
                return module(data)

        def loss_of(predictions: Data) -> Any:
            latest.update(detached(predictions))  # the last call has the true ones
            return loss(passes.output(batch, predictions))

        def work(forward: Callable[[Frames], Data], pieces: list[Frames]) -> Any:
            parts: list[Data] = []

            def predict(piece: Frames) -> Data:
                predictions = passes.predictions(forward(piece))
                if loss.waits:
                    parts.append(detached(predictions))
                    if piece is pieces[-1]:
                        loss.settle(passes.output(batch, joined(parts)))
                return predictions

            return step.backward_pieces(predict, pieces, loss_of, len(batches))

        value = passes.run(model, batch, work)
        # The module's own step keeps the metrics and logs them, with the predictions that there are.
        output = passes.output(batch, latest)
        with torch.no_grad(), patch.object(module, "forward", lambda _: output), loss.pooled(module.loss):
            module.training_step(batch.data, batch_idx)
        return value

    @contextmanager
    def averaging_unless(self, skipped: Callable[[], bool]) -> Iterator[None]:
        """The context for a batch. NequIP would move its EMA after a window that was not applied."""
        with ExitStack() as undo:
            if isinstance(self._module, EMALightningModule):
                ema, stock = self._module.ema, self._module.ema.update_parameters
                undo.enter_context(patch.object(ema, "update_parameters", lambda m: skipped() or stock(m)))
            yield


def _once_a_window(hook: Callable[..., None], trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
    """It moves the loss's coefficients by the change from one batch to the next."""
    if not batch_idx % trainer.accumulate_grad_batches:
        hook(trainer, module, batch, batch_idx)
