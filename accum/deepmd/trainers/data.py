"""A trainer's data: as sources for accum's order, and through stock's own loaders."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any

import numpy as np

from .. import patches
from ..data.batch import Batch, Frame
from ..data.order import Pick, Source
from .setup import Setup
from .view import Job, Scope, View


class Data(Job, ABC):
    def __init__(self, view: View, setup: Setup) -> None:
        super().__init__(view)
        self._setup = setup

    @abstractmethod
    def _data(self, task: str, training: bool) -> Any:
        """What `source` takes. None if there is none, and False if a script has put in its own loader."""

    def sources(self) -> dict[tuple[str, bool], Source] | None:
        """By task and by whether it is for training. None unless accum can order them all."""
        sources = {}
        for key in ((task, training) for task in self.view.tasks for training in (True, False)):
            if (data := self._data(*key)) is not None:
                if not self.view.origin.training or not (
                    source := self._setup.source(data, self.view.origin.section(*key))
                ):
                    return None
                sources[key] = source
        return sources

    def prepare(self, pick: Pick, arrays: dict[str, Any]) -> Batch | None:
        """Have stock's `get_data` filter, move and sort a batch. It reads only from the trainer's loader."""
        loader = iter([self._setup.as_loaded(arrays)])
        loaders = {pick.task: loader} if self.view.multi_task else loader
        with patches.LOADERS[pick.training].replace(loaders, on=self.stock):
            batch = self.fetch(pick.task, pick.training)
        return batch and batch._replace(seed=pick.seed)

    @abstractmethod
    def loader_faults(self) -> list[str]:
        """How stock's loaders would repeat frames in this run."""

    @property
    def ragged(self) -> bool:
        """Whether some training batches have no axis of frames."""
        return False

    def batch_sizes(self) -> list[int]:
        """Frames a batch, for each system that says so."""
        loaders = [self.view.of_task("training_dataloader", task) for task in self.view.tasks]
        return [int(size) for loader in loaders for size in loader.dataset.batch_sizes]

    def draw_task(self) -> str:
        from deepmd.utils import random

        drawn = (
            random.choice(np.arange(len(self.view.tasks)), p=self.stock.model_prob)
            if self.view.multi_task
            else 0
        )
        return self.view.tasks[drawn]

    def fetch(self, task: str, training: bool) -> Batch | None:
        """The next batch of stock's loader, if there is a loader and it has not filtered all frames out."""
        loaded = self.stock.get_data(is_train=training, task_key=task)
        return self._batch(task, training, *loaded) if loaded[0] else None

    def next_batch(self, task: str) -> Batch:
        return self._batch(task, True, *self.stock.get_data(is_train=True, task_key=task))

    def _batch(self, task: str, training: bool, inputs: Any, labels: Any, note: Any = None) -> Batch:
        batch = Batch(task, inputs, labels)
        if not note or "fid" not in note:
            return batch
        data = self.view.of_task("training_dataloader" if training else "validation_dataloader", task).dataset
        system = int(note["sid"])
        path = getattr(data, "lmdb_path", None) or data.systems[system].system
        return batch._replace(source=tuple(Frame(system, path, int(n), batch.width) for n in note["fid"]))

    def loading(self, even: bool) -> Scope:
        """Around a run on stock's loaders. `even` says that all ranks read the same number of batches."""
        return nullcontext()

    def validation_batches(self, task: str) -> int:
        return (
            0
            if self.view.of_task("validation_data", task) is None
            else self.view.of_task("valid_numb_batch", task)
        )

    def close(self) -> None:
        """Release the data."""
        return
