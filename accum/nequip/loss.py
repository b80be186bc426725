"""NequIP's own loss on a window's frames joined, over all ranks.

An RMSE, a maximum or a mean over types is no sum over batches, so no weights could make it exact.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from nequip.data.stats import _MeanX
from torch.utils._pytree import tree_leaves
from torchmetrics import Metric

from ..passes.potential import Loss, Outputs, Pool, alone
from . import patches
from .batches import Data, NequipBatch
from .potential import NequipPotential, fields_read_by


class NequipTraining(NequipPotential):
    """The module's own step computes a window's loss, or else is run afterwards, by `log`."""

    pooled = "values"

    def __init__(self, trainer: Any) -> None:
        self._trainer, module = trainer, trainer.lightning_module
        self._managers = [each for each in (module.loss, module.train_metrics) if each is not None]
        super().__init__(module, self._autocast_forward, fields_read_by(self._managers))
        # The gradient of a shared frame is computed without a loss scale.
        self.has_regions &= getattr(trainer.precision_plugin, "scaler", None) is None
        self.begin(0)
        for metric in module.modules() if trainer.world_size > 1 else ():
            # Its sum begins as the integer 0. A rank that kept it would read the others' floats as integers.
            if isinstance(metric, _MeanX):
                metric.sum, metric._defaults["sum"] = metric.sum.double(), metric._defaults["sum"].double()

    @property
    def needed(self) -> set[str]:
        """The fields of a batch that the model or the loss is known to read."""
        return self.inputs | {*(self._read or ())}

    def begin(self, batch_idx: int) -> None:
        """A window begins, whose last batch has that number."""
        self._batch_idx, self._copy, self._states = batch_idx, None, list[tuple[Any, dict[str, Any]]]()

    def _autocast_forward(self, data: Data) -> Data:
        with self._trainer.precision_plugin.train_step_context():
            return self.model(data)

    def losses(self, batches: Sequence[NequipBatch]) -> list[Loss]:
        """A window that runs whole on one rank is just the module's own step."""
        self._forget_a_failed_step()
        self._states = [(metric, _state_of(metric)) for each in self._managers for metric in _metrics(each)]
        with self._trainer.precision_plugin.train_step_context():
            return [Loss(self.model.training_step(batches[0].data.copy(), self._batch_idx))]

    def _forget_a_failed_step(self) -> None:
        """The metrics also sum over the epoch, and a step that ran out of memory must not count there."""
        while self._states:
            metric, state = self._states.pop()
            for name, value in state.items():
                setattr(metric, name, value)

    def loss(self, outputs: Outputs, batch: NequipBatch, pool: Pool) -> Loss:
        """A metric pools its states over the ranks, such as a sum and a count, then computes its value."""
        self._forget_a_failed_step()
        self._copy = self._copy or _copy_of(self.model.loss)
        pooled: list[list[Any]] = []

        def noting(state: Any) -> list[Any]:
            states = pool(state)
            pooled.append([each.detach() for each in states])
            return states

        output, target = (
            self.with_inputs(outputs, batch),
            self.model.process_target(batch.data, self._batch_idx),
        )
        with _pooling(self._copy, noting if self._trainer.world_size > 1 else None):
            value = self._copy(output, target)["weighted_sum"]
        if not value.requires_grad:  # none of this rank's frames has a label
            value = value + sum(each[:0].sum() for each in outputs.values() if each.requires_grad)
        if pooled:  # the ranks' gradients add up to the whole, and the update takes their mean
            value = value.detach() + (value - value.detach()) * len(pooled[0])
        return Loss(
            value, {"output": {field: each.detach() for field, each in output.items()}, "pooled": pooled}
        )

    def log(self, batch: NequipBatch, output: Data, pooled: list[list[Any]]) -> None:
        """Have the module's own step keep its metrics and log them, from the details of `loss`."""
        answers = iter(pooled)
        with (
            torch.no_grad(),
            patches.FORWARD.replace(lambda _: output, on=self.model),
            _pooling(self.model.loss, (lambda _: next(answers)) if pooled else None),
        ):
            self.model.training_step(batch.data, self._batch_idx)

    def stock_gradient(self, batches: Sequence[tuple[NequipBatch, float]]) -> None:
        """That of NequIP's own loss and forward pass in one process."""
        for batch, factor in batches:
            manager, target = _copy_of(self.model.loss), self.model.process_target(batch.data, 0)
            with _pooling(manager, alone if self._trainer.world_size > 1 else None):
                (manager(self._forward(batch.data.copy()), target)["weighted_sum"] * factor).backward()


def _copy_of(manager: Any) -> Any:
    """After a step its metrics hold their last values with the graph, which `deepcopy` refuses."""
    held = tree_leaves([vars(module) for module in manager.modules()])
    return copy.deepcopy(manager, {id(v): v.detach() for v in held if torch.is_tensor(v) and not v.is_leaf})


def _metrics(manager: Any) -> list[Any]:
    return [module for module in manager.modules() if isinstance(module, Metric)]


def _state_of(metric: Any) -> dict[str, Any]:
    states = {name: v.clone() if torch.is_tensor(v) else list(v) for name, v in metric.metric_state.items()}
    return {**states, "_update_count": metric.update_count}


@contextmanager
def _pooling(manager: Any, pool: Pool | None) -> Iterator[None]:
    """Every metric pools through `pool`, even a `per_type` term's, which NequIP leaves to each rank."""
    with ExitStack() as undo:
        for metric in _metrics(manager) if pool else ():
            undo.enter_context(patches.SYNCS.replace(True, on=metric))
            undo.enter_context(patches.SYNC.replace(lambda state, group: pool and pool(state), on=metric))
        yield
