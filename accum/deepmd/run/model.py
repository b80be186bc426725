"""A task's model and its loss, apart from each other.

DeePMD-kit's losses call the model themselves, and one changes its inputs first. So a loss is run against a
stand-in twice: once to learn what it asks of the model, and once to be given the outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from ..data.batch import Batch, Tensors, is_tensor
from ..trainers import Trainer


class _Asked(Exception):
    def __init__(self, **inputs: Any) -> None:
        self.inputs = inputs


def _stop(**inputs: Any) -> None:
    raise _Asked(**inputs)


class _StandIn:
    def __init__(self, model: Any, answer: Callable[..., Any]) -> None:
        self._model, self._answer = model, answer

    def __call__(self, **inputs: Any) -> Any:
        return self._answer(**inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def predict(trainer: Trainer, task: str, inputs: Tensors) -> Tensors:
    """The model's outputs that have a row for each frame."""
    with trainer.compute.predicting():
        outputs = trainer.inner.model[task](**inputs)
    frames = inputs["atype"].shape[:1]
    return {name: value for name, value in outputs.items() if is_tensor(value) and value.shape[:1] == frames}


class Question:
    """What a batch's loss asks of the model, and what it makes of the answer."""

    def __init__(self, trainer: Trainer, batch: Batch, rate: float) -> None:
        self._trainer, self.batch, self._rate = trainer, batch, rate
        self._rewind = trainer.framework.random_state() if batch.seed is None else None
        try:
            self._run(_stop)
        except _Asked as asked:
            self.inputs = asked.inputs

    def _run(self, answer: Callable[..., Any]) -> tuple[Any, Tensors]:
        inner, task = self._trainer.inner, self.batch.task
        vars(inner)["model"] = {task: _StandIn(inner.model[task], answer)}  # hides the submodule of that name
        try:
            return self._trainer.compute.forward(self.batch.copy(), self._rate, learning=False)
        finally:
            del vars(inner)["model"]

    def loss(self, outputs: Tensors) -> tuple[Any, Tensors]:
        """With the errors that stock displays. Whatever the loss drew at random, it draws again."""
        if self._rewind is not None:
            self._rewind()
        return self._run(lambda **_: dict(outputs))

    @property
    def kind(self) -> Hashable:
        """The same for all batches whose inputs can be stacked."""
        return self.batch.task, *((name, is_tensor(v) or repr(v)) for name, v in self.inputs.items())

    @property
    def changes_inputs(self) -> bool:
        return any(is_tensor(v) and v is not self.batch.inputs.get(name) for name, v in self.inputs.items())
