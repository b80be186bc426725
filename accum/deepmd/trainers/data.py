"""A trainer's data: as sources for accum's sampler, and through DeePMD-kit's own loaders."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any

import numpy as np

from .. import patches
from ..data.batch import Frame, LoadedBatch
from ..data.sampler import BatchSpec, Source
from .setup import Setup
from .view import Job, Scope, View


class Data(Job, ABC):
    """Gives a trainer's batches, as its `get_data` prepares them."""

    def __init__(self, view: View, setup: Setup) -> None:
        super().__init__(view)
        self._setup = setup

    @abstractmethod
    def _data(self, task: str, training: bool) -> Any:
        """Return the data for `Setup.source`: None if there is none, and False for a script's own loader."""

    def sources(self) -> dict[tuple[str, bool], Source] | None:
        """Return the sources by task and by whether they are for training, or None if one is unknown."""
        sources = {}
        for key in ((task, training) for task in self.view.tasks for training in (True, False)):
            if (data := self._data(*key)) is not None:
                if not self.view.origin.training or not (
                    source := self._setup.source(data, self.view.origin.section(*key))
                ):
                    return None
                sources[key] = source
        return sources

    def prepare(self, spec: BatchSpec, arrays: dict[str, Any]) -> LoadedBatch | None:
        """Have the trainer's `get_data` filter, move and sort a batch that accum has read."""
        loader = iter([self._setup.as_loaded(arrays)])
        loaders = {spec.task: loader} if self.view.multi_task else loader
        with patches.LOADERS[spec.training].replace(loaders, on=self.stock):
            batch = self.fetch(spec.task, spec.training)
        return batch and batch._replace(seed=spec.seed)

    @abstractmethod
    def loader_faults(self) -> list[str]:
        """List the ways in which DeePMD-kit's loaders would repeat frames in this run."""

    @property
    def ragged(self) -> bool:
        """Whether some training batches have no axis of frames."""
        return False

    def batch_sizes(self) -> list[int]:
        """Return the batch size of each system that states one."""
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

    def fetch(self, task: str, training: bool) -> LoadedBatch | None:
        """Return the loader's next batch, or None if there is no loader or it filtered all frames out."""
        loaded = self.stock.get_data(is_train=training, task_key=task)
        return self._batch(task, training, *loaded) if loaded[0] else None

    def next_batch(self, task: str) -> LoadedBatch:
        return self._batch(task, True, *self.stock.get_data(is_train=True, task_key=task))

    def _batch(self, task: str, training: bool, inputs: Any, labels: Any, note: Any = None) -> LoadedBatch:
        batch = LoadedBatch(task, inputs, labels)
        if not note or "fid" not in note:
            return batch
        data = self.view.of_task("training_dataloader" if training else "validation_dataloader", task).dataset
        system = int(note["sid"])
        path = getattr(data, "lmdb_path", None) or data.systems[system].system
        return batch._replace(source=tuple(Frame(system, path, int(n), batch.width) for n in note["fid"]))

    def loading(self, even: bool) -> Scope:
        """Return the context for a run on DeePMD-kit's loaders.

        `even` says that all ranks read the same number of batches.
        """
        return nullcontext()

    def stop_loaders(self) -> None:
        """End the reading ahead of DeePMD-kit's loaders, which accum's sampler takes the place of."""
        return

    def validation_batches(self, task: str) -> int:
        return (
            0
            if self.view.of_task("validation_data", task) is None
            else self.view.of_task("valid_numb_batch", task)
        )

    def close(self) -> None:
        """Release the data."""
        return
