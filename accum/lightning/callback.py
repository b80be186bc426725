"""The callback: when the takeover begins and ends."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning

from .. import Counters
from ..backends.framework import framework_named
from ..runs.ranks import Ranks
from . import checks, patches, saved
from .pacing import Pacing, reopen_epoch
from .requeue import defer_requeue
from .resuming import LoaderPosition
from .takeover import Takeover

if TYPE_CHECKING:
    from ..nequip.evaluation import Evaluation
    from ..nequip.record import RunRecord
    from ..nequip.training import Training


# Lightning installs both packages, and each one's trainer accepts only its own callbacks.
class Accumulate(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Makes each update of `Trainer(accumulate_grad_batches=K)` the large batch's.

    `training_step` may return "weight" beside "loss", or "terms" with a mapping as "weight". `settings` are
    the `Accumulator`'s `lr_scale`, `max_grad_norm`, `nonfinite`, `overlap`, `noise_scale` and `on_update`.

    NequIP's own modules need no weights, and take two more settings. `max_atoms` is the most atoms whose
    inner tensors are held at once: "auto" is what fits, and None is no limit. With `verify`, the first
    window's gradient is compared with NequIP's own, and the process ends, with the status 1 if they differ.
    """

    def __init__(
        self, *, max_atoms: int | str | None = "auto", verify: bool = False, **settings: Any
    ) -> None:
        checks.check_settings(max_atoms, verify, settings)
        self._max_atoms, self._verify, self._settings = max_atoms, verify, settings
        self._stage = ExitStack()  # open from setup to teardown
        self._training = ExitStack()  # open from the start of training to its end
        self._batch = ExitStack()  # open during a batch of evaluation
        self._evaluation: Evaluation | None = None
        self._record: RunRecord | None = None
        self._takeover: Takeover | None = None
        self._checkpoint: Mapping[str, Any] | None = None  # that this fit resumes, until it has begun
        self._loaded: dict[str, Any] = {}  # this callback's part of it
        self._final: dict[str, Any] | None = None  # for a checkpoint that is saved after the fit
        self._pacing: Pacing | None = None
        self._first_batch = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if checks.is_nequips(pl_module):
            from ..nequip import batches, evaluation
            from ..nequip.patches import check

            check()
            self._evaluation = evaluation.Evaluation(trainer, pl_module, self._max_atoms)
            self._stage.enter_context(patches.TO_DEVICE.wrap(batches.count_and_move, on=trainer.strategy))
        else:
            checks.check_no_nequip_settings(pl_module, self._max_atoms, self._verify)
        if stage == "fit":
            checks.check_trainer(trainer, pl_module, self._settings)
            self._loaded, self._checkpoint = {}, None
            self._ranks = Ranks(framework_named("torch"), trainer.global_rank, trainer.world_size)
            self._position = LoaderPosition(trainer, self._stage)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._checkpoint = checkpoint if trainer.state.fn == "fit" else None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        checkpoint, self._checkpoint, self._record = self._checkpoint, None, None
        if checkpoint and self._loaded.get("awaits_validation"):
            reopen_epoch(checkpoint)
        if checks.is_nequips(pl_module) and not self._verify:
            from ..nequip.record import RunRecord

            self._record = RunRecord(trainer, self._ranks, checkpoint, self._stage)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Not earlier: a checkpoint's loop state, the tuner and the sanity check all come first.
        self._release()
        loaded, earlier, self._loaded, self._first_batch = self._loaded, self._final or {}, {}, True
        nequip = self._of_nequip(trainer) if checks.is_nequips(pl_module) else None
        takeover = Takeover(trainer, self._ranks, self._settings, nequip, self._record, self._training)
        self._takeover, self._pacing = takeover, None
        own = saved.parse(loaded, self._ranks.rank, self._ranks.size) if loaded else None
        if own is None:
            takeover.acc.load_state_dict(Counters(updates=trainer.global_step))
        else:
            if own.ahead and own.held and self._position.is_followed:  # its last batch comes again
                own = own._replace(batches=own.batches - 1, held=own.held[:-1], ahead=False)
            takeover.restore(own)
        if trainer.ckpt_path:
            self._position.resume(loaded.get("order", {}), own is not None and own.ahead, self._training)
        self._pacing = Pacing(trainer, takeover, loaded, self._training)
        if self._record and nequip:
            clip = self._settings.get("max_grad_norm") or trainer.gradient_clip_val
            self._record.begin((loaded or earlier).get("run"), nequip.runner.executor.peak, clip)
        defer_requeue(trainer, self._ranks, self._training)

    def _of_nequip(self, trainer: Any) -> Training:
        from ..nequip.training import Training

        return Training(trainer, self._ranks, self._max_atoms, self._verify, self._training)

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
        if self._record:
            self._record.batch_begins()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._record:
            self._record.batch_ends()

    on_validation_end = on_train_epoch_start = on_train_batch_end

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._record and self._takeover:
            validated = (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
            self._record.write(self._takeover.acc.counters, validated)

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        if self._evaluation is not None:
            self._batch.enter_context(self._evaluation.cutting())

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._batch.close()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._batch.close()
        self._release()
        self.teardown(trainer, pl_module, "")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stage.close()
        self._evaluation = self._record = None

    def _release(self) -> None:
        self._training.close()
        takeover, self._takeover = self._takeover, None
        if takeover is not None:
            self._final, self._final_window = self._rest(), takeover.release()

    def _rest(self) -> dict[str, Any]:
        """What a checkpoint holds beside the open window."""
        pacing = self._pacing
        return {
            "order": self._position.state(),
            "plateau": pacing and pacing.state(),
            "awaits_validation": bool(pacing and pacing.awaits_validation()),
            "run": pacing and self._record and self._record.state(),
        }

    def state_dict(self) -> dict[str, Any]:
        if self._takeover is not None:
            return saved.dump(self._takeover.share(), self._ranks, self._rest())
        if self._final is None or self._loaded:
            return self._loaded
        return saved.dump(self._final_window, self._ranks, self._final)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict
