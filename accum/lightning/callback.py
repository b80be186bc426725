"""The callback: when the takeover begins and ends, and what goes into a checkpoint."""

from __future__ import annotations

import warnings
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch.distributed

from .. import Counters
from . import checks
from .takeover import Share, Takeover


# Lightning installs both packages, and each one's trainer accepts only its own callbacks.
class Accumulate(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Makes each update of `Trainer(accumulate_grad_batches=K)` the large batch's.

    `training_step` may return "weight" beside "loss", or "terms" with a mapping as "weight". `settings` are
    the `Accumulator`'s `lr_scale`, `max_grad_norm`, `nonfinite`, `overlap`, `noise_scale` and `on_update`.
    """

    def __init__(self, **settings: Any) -> None:
        checks.check_settings(settings)
        self._settings = settings
        self._takeover: Takeover | None = None
        self._loaded: dict[str, Any] = {}  # from the checkpoint that this fit resumes
        self._final: Share | None = None  # for a checkpoint that is saved after the fit
        self._first_batch = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            checks.check_trainer(trainer, pl_module, self._settings)
            self._loaded, self._final = {}, None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Not earlier: a checkpoint's loop state, the tuner and the sanity check all come first.
        self._release()
        takeover = self._takeover = Takeover(trainer, self._settings)
        loaded, self._loaded, self._first_batch = self._loaded, {}, True
        if loaded:
            # At a boundary one state serves all ranks. Otherwise the accumulator checks the layout.
            takeover.acc.load_state_dict(loaded["ranks"][trainer.global_rank % len(loaded["ranks"])])
            takeover.batches = loaded["batches"]
        else:
            takeover.acc.load_state_dict(Counters(updates=trainer.global_step))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        assert self._takeover is not None
        earlier = batch_idx % trainer.accumulate_grad_batches
        if not earlier:
            self._takeover.drop_window("Lightning began another window")
        elif self._first_batch and self._takeover.batches > earlier:
            self._takeover.drop_window("the checkpoint was saved, in the middle of a batch")
        elif self._first_batch and not self._takeover.batches:
            warnings.warn(
                f"Training resumes {earlier} batch(es) into a window whose gradient is not in the "
                "checkpoint, so the next update lacks them.",
                stacklevel=2,
            )
        self._first_batch = False

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        assert self._takeover is not None
        if self._takeover.batches:
            self._takeover.warn_of_window("training stopped, so they have not changed the weights")
        self._release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._release()

    def _release(self) -> None:
        takeover, self._takeover = self._takeover, None
        if takeover is not None:
            self._final = takeover.release()

    def state_dict(self) -> dict[str, Any]:
        """The counters, and every rank's share of an open window: only rank 0's checkpoint is written."""
        share = self._final if self._takeover is None else self._takeover.share()
        if share is None:
            return self._loaded
        states = [share.state]
        if share.batches and share.ranks > 1:
            states *= share.ranks
            torch.distributed.all_gather_object(states, share.state)
        return {"batches": share.batches, "ranks": states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict
