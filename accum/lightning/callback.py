"""The callback: when the takeover begins and ends."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning

from .. import Counters
from . import checks, saved
from .order import Order
from .pacing import Pacing
from .requeue import defer_requeue
from .takeover import Takeover

if TYPE_CHECKING:
    from ..nequip.evaluation import Evaluation


# Lightning installs both packages, and each one's trainer accepts only its own callbacks.
class Accumulate(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Makes each update of `Trainer(accumulate_grad_batches=K)` the large batch's.

    `training_step` may return "weight" beside "loss", or "terms" with a mapping as "weight". `settings` are
    the `Accumulator`'s `lr_scale`, `max_grad_norm`, `nonfinite`, `overlap`, `noise_scale` and `on_update`.
    NequIP's own modules need no weights. `max_atoms` is the most of their atoms whose inner tensors are held
    at once: "auto" is what fits, and None is no limit.
    """

    def __init__(self, *, max_atoms: int | str | None = "auto", **settings: Any) -> None:
        checks.check_settings(max_atoms, settings)
        self._max_atoms, self._settings = max_atoms, settings
        self._evaluation: Evaluation | None = None
        self._cutting = ExitStack()  # open during a batch of it
        self._takeover: Takeover | None = None
        self._undo = ExitStack()
        self._order: Order | None = None
        self._following = ExitStack()  # open from setup to teardown
        self._ranks = 1
        self._loaded: dict[str, Any] = {}  # from the checkpoint that this fit resumes
        self._final: saved.RankState | None = None  # for a checkpoint that is saved after the fit
        self._first_batch = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if checks.is_nequips(pl_module):
            from ..nequip.evaluation import Evaluation

            self._evaluation = Evaluation(pl_module, self._max_atoms)
        else:
            checks.check_no_limit(pl_module, self._max_atoms)
        if stage == "fit":
            checks.check_trainer(trainer, pl_module, self._settings)
            self._loaded, self._final, self._ranks = {}, None, trainer.world_size
            self._order = Order(trainer, self._following)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Not earlier: a checkpoint's loop state, the tuner and the sanity check all come first.
        assert self._order is not None
        self._release()
        joiner = None
        if checks.is_nequips(pl_module):
            from ..nequip.training import Training

            joiner = Training(trainer, self._max_atoms, self._undo)
        takeover = self._takeover = Takeover(trainer, self._settings, joiner, self._undo)
        loaded, self._loaded, self._first_batch = self._loaded, {}, True
        share = saved.parse(loaded, trainer.global_rank, self._ranks) if loaded else None
        if share is None:
            takeover.acc.load_state_dict(Counters(updates=trainer.global_step))
        else:
            if share.ahead and share.held and self._order.followed:  # its last batch comes again
                share = share._replace(batches=share.batches - 1, held=share.held[:-1], ahead=False)
            takeover.restore(share)
        if trainer.ckpt_path:
            self._order.resume(loaded.get("order", {}), share is not None and share.ahead, self._undo)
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

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        if self._evaluation is not None:
            self._cutting.enter_context(self._evaluation.cutting())

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._cutting.close()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._cutting.close()
        self._release()
        self.teardown(trainer, pl_module, "")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._following.close()
        self._evaluation = None

    def _release(self) -> None:
        self._undo.close()
        takeover, self._takeover = self._takeover, None
        if takeover is not None:
            self._final = takeover.release()

    def state_dict(self) -> dict[str, Any]:
        share = self._final if self._takeover is None else self._takeover.share()
        if share is None or self._order is None:
            return self._loaded
        return saved.dump(share, self._ranks, self._order.state())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict
