"""Passes through a trainer's model and loss, and its updates."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any

from ..data import terms
from ..data.batch import LoadedBatch
from .view import Job, Scope

_LOSS_TYPES = {
    "EnergyStdLoss": "ener",
    "EnergyHessianStdLoss": "ener",
    "EnergyLoss": "ener",
    "EnergySpinLoss": "ener_spin",
    "DOSLoss": "dos",
    "TensorLoss": "tensor",
    "PropertyLoss": "property",
    "PopulationLoss": "population",
}


class Compute(Job, ABC):
    """Runs a trainer's model and loss, and sets the rate of its optimizer."""

    def terms_of(self, kind: str, loss_func: str | None, label: str = "") -> terms.Terms:
        return terms.terms_of(kind, loss_func, label)

    def terms(self, task: str) -> terms.Terms:
        loss = self.view.of_task("loss", task)
        kind = _LOSS_TYPES.get(type(loss).__name__, type(loss).__name__)
        return self.terms_of(kind, getattr(loss, "loss_func", None), getattr(loss, "label_name", ""))

    def loss_of(self, task: str) -> Any:
        return self.view.of_task("loss", task)

    def knows_loss(self, task: str) -> bool:
        """Whether the loss is one of DeePMD-kit's that gives the batch's inputs to the model as they are."""
        kind = type(self.view.of_task("loss", task))
        return kind.__name__ in _LOSS_TYPES and kind.__module__.startswith("deepmd.")

    def excluded_types(self, task: str) -> list[int]:
        atomic = getattr(self.view.of_task("model", task), "atomic_model", None)
        return list(getattr(atomic, "atom_exclude_types", None) or ())

    def scaled_flag(self, label: Any, factor: float) -> Any:
        """Return a `find_*` label that multiplies its term by `factor`."""
        return float(label) * factor

    def rate(self, position: int) -> float:
        return float(self.stock.lr_schedule.value(position))

    @abstractmethod
    def set_rate(self, rate: float) -> None: ...

    def forward(self, batch: LoadedBatch, rate: Any, learning: bool = True) -> tuple[Any, dict[str, Any]]:
        """Return the loss, and the errors that DeePMD-kit displays. `rate` sets the loss's prefactors."""
        if batch.seed is not None:
            self.view.framework.seed(batch.seed)
        model = self.view.wrapper if learning else self.view.inner
        return model(**batch.inputs, cur_lr=rate, label=batch.labels, task_key=batch.task)[1:]

    def predicting(self) -> Scope:
        """Return the context that the wrapper's `forward` puts around the model's."""
        return nullcontext()

    def updating(self) -> Scope:
        """Return the context for training, and for anything else that steps the optimizer."""
        return nullcontext()

    def after_update(self) -> None:
        """Update whatever follows the weights, such as their moving average."""
        return
