"""A read-only view of a stock trainer that is the same for `pt`, `pd` and `pt_expt`."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import ConfigError
from . import frameworks
from .pieces import Batch, Terms, terms_of

log = logging.getLogger("deepmd.accum")

TESTED_VERSION = "3.2.0"
BACKENDS = ("pt", "pd", "pt_expt")
_COMMON = (
    "wrapper optimizer scheduler lr_schedule num_steps start_step restart_training rank world_size "
    "gradient_max_norm multi_task model_keys model_prob model loss get_data disp_file disp_freq save_freq "
    "display_in_training"
)
_NEEDS = {
    "pt": "_next_training_batch _get_inner_module save_model model_ema sharding disp_avg enable_tensorboard "
    "tensorboard_freq full_validator has_min_pair_filter opt_type",
    "pd": "acc_freq save_model enable_tensorboard tensorboard_freq",
    "pt_expt": "train_step _should_display learning_rate trainer_config select_task training_tasks "
    "_write_checkpoint model_ema sharding full_validator",
}
_LOSS_TYPES = {
    "EnergyStdLoss": "ener",
    "EnergyHessianStdLoss": "ener",
    "EnergyLoss": "ener",
    "EnergySpinLoss": "ener_spin",
    "DOSLoss": "dos",
    "TensorLoss": "tensor",
    "PropertyLoss": "property",
}


def require(owner: Any, names: str, what: str) -> None:
    """Fail clearly if DeePMD-kit has moved something that accum relies on."""
    from deepmd import __version__

    if missing := [name for name in names.split() if not hasattr(owner, name)]:
        raise ConfigError(
            f"The {what} of DeePMD-kit {__version__} has no `{missing[0]}`, which accum relies on. "
            f"Install the tested version: pip install deepmd-kit=={TESTED_VERSION}"
        )


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give a module or an object other attributes for a while."""
    missing = object()
    before = {name: vars(owner).get(name, missing) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is missing:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value


class Stock:
    def __init__(self, trainer: Any) -> None:
        homes = [cls.__module__.split(".") for cls in type(trainer).__mro__]
        found = [home[1] for home in homes if home[0] == "deepmd" and home[1] in BACKENDS]
        if not found:
            raise ConfigError(
                f"trainer is a {type(trainer).__name__}; pass the Trainer of deepmd.pt, .pd or .pt_expt."
            )
        from deepmd import __version__

        if __version__ != TESTED_VERSION:
            log.warning(
                "accum is tested with DeePMD-kit %s, not %s. Check your input with `accum verify`.",
                TESTED_VERSION,
                __version__,
            )
        self.backend = found[0]
        self.optimizer_type: str = getattr(trainer, "opt_type", "")
        if self.optimizer_type != "LKF":  # which has no scheduler, and is refused by name later
            require(trainer, f"{_COMMON} {_NEEDS[self.backend]}", "trainer")
        self.trainer = trainer
        self.framework = frameworks.of(self.backend)
        self.wrapper, self.optimizer = trainer.wrapper, trainer.optimizer
        self.scheduler = getattr(trainer, "scheduler", None)
        self.inner = getattr(self.wrapper, "module", None) or getattr(self.wrapper, "_layers", self.wrapper)
        self.rank: int = trainer.rank
        self.ranks: int = trainer.world_size
        self.zero_stage: int = trainer.sharding.stage if self.backend != "pd" else 0

    def of_task(self, name: str, task: str) -> Any:
        value = getattr(self.trainer, name)
        return value[task] if self.trainer.multi_task else value

    def terms(self, task: str) -> Terms:
        loss = self.of_task("loss", task)
        kind = _LOSS_TYPES.get(type(loss).__name__, type(loss).__name__)
        return terms_of(self.backend, kind, getattr(loss, "loss_func", None), getattr(loss, "label_name", ""))

    def excluded_types(self, task: str) -> list[int]:
        atomic = getattr(self.of_task("model", task), "atomic_model", None)
        return list(getattr(atomic, "atom_exclude_types", None) or ())

    def pad_batches(self) -> None:
        """Have LMDB data deliver frames along an axis, so that they can be cut apart."""
        for name in ("training_data", "validation_data"):
            for task in self.trainer.model_keys:
                if hasattr(data := self.of_task(name, task), "use_ragged_batches"):
                    data.use_ragged_batches(False)

    def batch_sizes(self) -> list[int]:
        """Frames a batch, for each system that says so."""
        sizes: list[int] = []
        for task in self.trainer.model_keys:
            if self.backend == "pt_expt":
                found = getattr(self.of_task("training_data", task), "batch_size", None)
            else:
                found = getattr(self.of_task("training_dataloader", task).dataset, "batch_sizes", None)
            sizes += [] if found is None or isinstance(found, str) else np.ravel(found).tolist()
        return sizes

    def draw_task(self) -> str:
        trainer = self.trainer
        if self.backend == "pt_expt":
            return trainer.select_task(trainer.training_tasks).key
        if not trainer.multi_task:
            return trainer.model_keys[0]
        from deepmd.utils import random

        return trainer.model_keys[random.choice(np.arange(len(trainer.model_keys)), p=trainer.model_prob)]

    def next_batch(self, task: str) -> Batch:
        if self.backend == "pt":
            return Batch(task, *self.trainer._next_training_batch(task)[:2])
        return Batch(task, *self.trainer.get_data(is_train=True, task_key=task)[:2])

    def forward(self, batch: Batch, rate: Any) -> tuple[Any, dict[str, Any]]:
        """The loss, and the errors that stock displays. `rate` sets the loss's prefactors."""
        _, loss, errors = self.wrapper(**batch.inputs, cur_lr=rate, label=batch.labels, task_key=batch.task)
        return loss, errors
