"""The callback: when the takeover begins and ends."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from typing import Any

import lightning.pytorch
import pytorch_lightning

from .. import Counters
from . import checks, saved
from .pacing import Pacing
from .requeue import defer_requeue
from .takeover import Takeover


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
        self._undo = ExitStack()
        self._ranks = 1
        self._loaded: dict[str, Any] = {}  # from the checkpoint that this fit resumes
        self._final: saved.Share | None = None  # for a checkpoint that is saved after the fit
        self._first_batch = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            checks.check_trainer(trainer, pl_module, self._settings)
            self._loaded, self._final, self._ranks = {}, None, trainer.world_size

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Not earlier: a checkpoint's loop state, the tuner and the sanity check all come first.
        self._release()
        takeover = self._takeover = Takeover(trainer, self._settings, self._undo)
        loaded, self._loaded, self._first_batch = self._loaded, {}, True
        if loaded:
            takeover.restore(saved.parse(loaded, trainer.global_rank))
        else:
            takeover.acc.load_state_dict(Counters(updates=trainer.global_step))
        Pacing(trainer, takeover, self._undo)
        defer_requeue(trainer, self._undo)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        assert self._takeover is not None
        earlier = batch_idx % trainer.accumulate_grad_batches
        if self._first_batch and earlier and not self._takeover.batches:
            warnings.warn(
                f"Training resumes {earlier} batch(es) into a window whose gradient is not in the "
                "checkpoint, so the next update lacks them.",
                stacklevel=2,
            )
        self._first_batch = False

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._release()

    def _release(self) -> None:
        self._undo.close()
        takeover, self._takeover = self._takeover, None
        if takeover is not None:
            self._final = takeover.release()

    def state_dict(self) -> dict[str, Any]:
        share = self._final if self._takeover is None else self._takeover.share()
        return self._loaded if share is None else saved.dump(share, self._ranks)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict
