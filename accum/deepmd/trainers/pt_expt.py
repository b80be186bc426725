"""What is particular to the trainer of `deepmd.pt_expt`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from contextlib import ExitStack
from types import SimpleNamespace
from typing import IO, Any

from ...runs import files
from .. import patches
from ..data.batch import LoadedBatch
from ..data.database import Database
from ..data.sampler import BatchSpec, Sampler, Source
from ..data.systems import FlatSystems
from .base import Variant
from .data import Data
from .monitor import Errors
from .origin import Origin
from .pytorch import TorchCompute, TorchMonitor, TorchSetup
from .saving import Saving
from .view import Scope


class PtExptSetup(TorchSetup):
    def source(self, data: Any, section: Mapping[str, Any]) -> Source | None:
        from deepmd.utils.data_system import DeepmdDataSystem

        if type(data) is DeepmdDataSystem:
            return FlatSystems(data, section)
        return Database(data._reader, section) if hasattr(data, "use_ragged_batches") else None

    def order_statistics(self, data: Any, source: Source, origin: Origin) -> None:
        """Have the sampler choose the frames. DeePMD-kit would use a generator that it never seeds."""
        if not isinstance(source, FlatSystems):
            return
        sampler = functools.cache(lambda: Sampler({"": source.for_statistics}, origin.seed, "statistics"))
        turns = [itertools.count() for _ in source.pools]

        def next_batch(pool: int) -> dict[str, Any]:
            return source.read(sampler().of_pool("", pool, next(turns[pool])))

        patches.STATISTICS_BATCH.install(next_batch, on=data)


class PtExptData(Data):
    def _data(self, task: str, training: bool) -> Any:
        return (self.stock.training_data_by_task if training else self.stock.validation_data_by_task)[task]

    def prepare(self, spec: BatchSpec, arrays: dict[str, Any]) -> LoadedBatch | None:
        loaders = {spec.task: SimpleNamespace(get_batch=lambda: arrays)}
        with patches.LOADERS_BY_TASK[spec.training].replace(loaders, on=self.stock):
            batch = self.fetch(spec.task, spec.training)
        return batch and batch._replace(source=spec.frames, seed=spec.seed)

    def loader_faults(self) -> list[str]:
        systems = any(hasattr(data, "data_systems") for data in self.stock.training_data_by_task.values())
        return ["the ranks draw independently, so a window repeats frames"] * (
            systems and self.view.ranks > 1
        )

    @property
    def ragged(self) -> bool:
        readers = [getattr(data, "_reader", None) for data in self.stock.training_data_by_task.values()]
        return any(getattr(reader, "ragged_batches", False) for reader in readers)

    def batch_sizes(self) -> list[int]:
        every = self.stock.training_data_by_task.values()
        return [int(size) for data in every for size in getattr(data, "batch_size", ())]

    def validation_batches(self, task: str) -> int:
        if self.stock.validation_data_by_task[task] is None or self.view.zero_stage >= 2:
            return 0  # rank 0 cannot run sharded weights alone
        return self.stock.valid_numb_batch_by_task[task]

    def close(self) -> None:
        self.stock._close_data_systems()


class PtExptCompute(TorchCompute):
    def predicting(self) -> Scope:
        return self.view.inner.matmul_precision.applied(training=self.view.inner.training)


class PtExptMonitor(TorchMonitor):
    @property
    def displays_here(self) -> bool:
        return self.view.rank == 0

    def write_row(self, file: IO[str], position: int, rate: float, trained: Errors, valid: Errors) -> None:
        writer, first = self.stock.lcurve_writer, self.view.tasks[0]
        writer.task_keys = self.view.tasks
        columns = {
            "train_results": trained if len(self.view.tasks) > 1 else trained[first],
            "valid_results": valid if len(self.view.tasks) > 1 else valid[first] or None,
        }
        if file.tell() == 0:
            writer.write_header(file, **columns)
        writer.write_row(file, step=position, learning_rate=rate, **columns)

    def _run_validators(self, position: int, rate: float) -> None:
        self.stock.run_full_validation(step=position - 1, display_step=position, learning_rate=rate)


class PtExptSaving(Saving):
    def stock_position(self, checkpoint: dict[str, Any]) -> int:
        return self.stock.start_step

    def save(self, position: int, rate: float) -> None:
        with ExitStack() as stack:
            for store in (self.stock.ckpt_store, self.stock.ema_ckpt_store):
                publish = functools.partial(files.publish, prefix=store.prefix, pointer=store.pointer_file)
                stack.enter_context(patches.PUBLISH.replace(publish, on=store))
            if self.view.rank == 0 or self.view.zero_stage:
                self.stock.save_checkpoint(position)

    def change_bias(self) -> None:
        self.stock._change_bias_after_training()


PT_EXPT = Variant(
    name="pt_expt",
    setup_type=PtExptSetup,
    data=PtExptData,
    compute=PtExptCompute,
    monitor=PtExptMonitor,
    saving=PtExptSaving,
)
