"""What the wrapper asks of a trainer, with the answers that the three have in common."""

from __future__ import annotations

import importlib
import math
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np

from .. import files
from ..data import terms
from ..data.batch import Batch, Frame
from ..data.order import Order, Pick, Source
from ..data.systems import Systems
from ..internals import TESTED_VERSIONS, log, replaced, require
from .frameworks import Framework

Scope = AbstractContextManager[Any]
Errors = dict[str, dict[str, float]]
"""By task, then by name."""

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


@dataclass
class Origin:
    """What a stock trainer was built from and does not keep, and what accum has made of it."""

    training: dict[str, Any] = field(default_factory=dict)
    validating: dict[str, Any] | None = None
    restart: str | None = None
    weights: str | None = None
    """The checkpoint of `--init-model` or `--finetune`."""
    resumed: bool | None = None
    """Whether `resume` chose `restart`. None if no command built the trainer, so that it could not have."""
    attic: files.Attic = field(default_factory=files.Attic)
    wanted: bool = False
    epoch_batches: float | None = None
    """The batches that a unit of its length stands for, if that was given in epochs."""
    ordered: bool = False
    """Whether it was built for accum's order of frames."""
    seed: int = -1
    """Of that order, once it is chosen."""
    run: Callable[[], None] | None = None

    def choose_seed(self, framework: Framework) -> None:
        """The input's, or one that rank 0 draws. Every rank calls it."""
        if self.training.get("seed") is not None:
            self.seed = self.training["seed"] % 2**32
        elif self.seed < 0:
            self.seed = framework.gather(secrets.randbits(31))[0]

    def section(self, task: str, training: bool) -> Mapping[str, Any]:
        """The part of the input that names a task's data."""
        of_task = (self.training.get("data_dict") or {}).get(task, self.training)
        return of_task.get("training_data" if training else "validation_data") or {}


@dataclass
class _Sample:
    """One system's batches, in the place of the loader from which stock takes its statistics."""

    backend: type[Trainer]
    source: Source
    deck: int
    origin: Origin

    def __len__(self) -> int:
        return self.source.decks[self.deck].batches

    def __iter__(self) -> Iterator[dict[str, Any]]:
        order = Order({"": self.source}, self.origin.seed, "statistics")
        for turn in range(len(self)):
            batch = self.backend.as_loaded(self.source.read(order.of_deck("", self.deck, turn)))
            yield {name: value for name, value in batch.items() if name not in ("sid", "fid")}


class Clock(NamedTuple):
    """The log's lines about time."""

    lap: Callable[[int], str]
    average: Callable[[], str | None]


class _Library:
    """A framework's module with another `save`."""

    def __init__(self, library: ModuleType, save: Callable[[Any, Any], None]) -> None:
        self._library, self.save = library, save

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)


class Trainer(ABC):
    """A view of `stock`. accum runs its own loop, and calls stock for each thing that is done in it."""

    name: ClassVar[str]
    title: ClassVar[str]
    suffix: ClassVar[str]
    framework_type: ClassVar[type[Framework]]
    input_module: ClassVar[str]
    """Where the input file is read."""
    ranks_variable: ClassVar[str]
    writer: ClassVar[str]
    """The method that calls the framework's `save`."""
    stock_acc_freq: ClassVar[str] = "ignores training.acc_freq, and updates after every batch"
    lacks: ClassVar[tuple[str, ...]] = ()
    """Keys of `training` that it accepts and ignores."""
    needs: ClassVar[str] = (
        "wrapper optimizer lr_schedule num_steps start_step restart_training rank world_size "
        "gradient_max_norm multi_task model_keys model_prob model loss get_data training_data "
        "validation_data disp_file disp_freq save_ckpt save_freq display_in_training timing_in_training "
        "change_bias_after_training"
    )
    """The attributes that are checked at start-up."""

    # Before there is a trainer.

    @classmethod
    def module(cls, name: str) -> ModuleType:
        return importlib.import_module(f"deepmd.{cls.name}.{name}")

    @classmethod
    def launched_ranks(cls) -> int:
        return int(os.environ.get(cls.ranks_variable, 1))

    @staticmethod
    def origin_of(stock: Any) -> Origin:
        return vars(stock).setdefault("_accum", Origin())

    @classmethod
    @abstractmethod
    def check_installed(cls) -> None: ...

    @classmethod
    @abstractmethod
    def command(cls) -> Scope:
        """Around stock's `train`."""

    @classmethod
    @abstractmethod
    def constructing(cls, origin: Origin) -> Scope:
        """Around the constructor."""

    @classmethod
    def keeping_best(cls, origin: Origin) -> Scope:
        """Around the constructor too, which deletes the best checkpoints of an earlier full validation."""
        return nullcontext()

    @classmethod
    def source(cls, data: Any, section: Mapping[str, Any]) -> Source | None:
        """`data` is what the constructor is given. None if accum does not know its kind."""
        if type(data) is not cls.module("utils.dataloader").DpLoaderSet:
            return None
        systems, paths = [each._data_system for each in data.systems], [each.system for each in data.systems]
        return Systems(systems, paths, data.batch_sizes, section)

    @classmethod
    def is_database(cls, path: str) -> bool:
        from deepmd.dpmodel.utils.lmdb_data import is_lmdb

        return is_lmdb(path)

    @classmethod
    def as_loaded(cls, arrays: dict[str, Any]) -> dict[str, Any]:
        """What a source has read, as stock's loader would hand it over."""
        tensor = cls.framework_type().tensor
        return {name: tensor(v) if isinstance(v, np.ndarray) else v for name, v in arrays.items()}

    @classmethod
    def order_statistics(cls, data: Any, source: Source, origin: Origin) -> None:
        """Have the statistics take the same frames on any ranks. Stock's take rank 0's shard."""
        if isinstance(source, Systems):
            data.dataloaders = [_Sample(cls, source, deck, origin) for deck in range(len(source.decks))]

    @classmethod
    def terms_of(cls, kind: str, loss_func: str | None, label: str = "") -> terms.Terms:
        return terms.terms_of(kind, loss_func, label)

    def __init__(self, stock: Any) -> None:
        from deepmd import __version__

        if __version__ not in TESTED_VERSIONS:
            log.warning(
                "accum is tested with DeePMD-kit %s, not %s. Check your input with `accum verify`.",
                " and ".join(TESTED_VERSIONS),
                __version__,
            )
        require(stock, f"{self.needs} {self.writer}", "trainer")
        self.stock, self.origin, self.framework = stock, self.origin_of(stock), self.framework_type()
        self.wrapper, self.optimizer = stock.wrapper, stock.optimizer
        self.inner = getattr(self.wrapper, "module", None) or getattr(self.wrapper, "_layers", self.wrapper)
        self.optimizer_type: str = getattr(stock, "opt_type", "")
        self.tasks: list[str] = stock.model_keys
        self.multi_task: bool = stock.multi_task
        self.rank: int = stock.rank
        self.ranks: int = stock.world_size
        self.zero_stage = self._zero_stage()

    def _zero_stage(self) -> int:
        return 0 if "zero_stage" in self.lacks else self.stock.sharding.stage

    def of_task(self, name: str, task: str) -> Any:
        value = getattr(self.stock, name)
        return value[task] if self.multi_task else value

    # Data.

    @abstractmethod
    def _data(self, task: str, training: bool) -> Any:
        """What `source` takes. None if there is none, and False if a script has put in its own loader."""

    def sources(self) -> dict[tuple[str, bool], Source] | None:
        """By task and by whether it is for training. None unless accum can order them all."""
        sources = {}
        for key in ((task, training) for task in self.tasks for training in (True, False)):
            if (data := self._data(*key)) is not None:
                if not self.origin.training or not (source := self.source(data, self.origin.section(*key))):
                    return None
                sources[key] = source
        return sources

    def prepare(self, pick: Pick, arrays: dict[str, Any]) -> Batch | None:
        """Have stock's `get_data` filter, move and sort a batch. It reads only from the trainer's loader."""
        name, loader = "training_data" if pick.training else "validation_data", iter([self.as_loaded(arrays)])
        with replaced(self.stock, **{name: {pick.task: loader} if self.multi_task else loader}):
            batch = self.fetch(pick.task, pick.training)
        return batch and batch._replace(seed=pick.seed)

    def stop_loaders(self) -> None:
        """End what stock's loaders have already begun to read."""
        return

    @abstractmethod
    def loader_faults(self) -> list[str]:
        """How stock's loaders would repeat frames in this run."""

    def pad_batches(self) -> None:
        """Have batches hold their frames along an axis, so that they can be cut apart."""
        return

    @property
    def ragged(self) -> bool:
        """Whether some training batches have no axis of frames."""
        return False

    def batch_sizes(self) -> list[int]:
        """Frames a batch, for each system that says so."""
        loaders = [self.of_task("training_dataloader", task) for task in self.tasks]
        return [int(size) for loader in loaders for size in loader.dataset.batch_sizes]

    def draw_task(self) -> str:
        from deepmd.utils import random

        drawn = random.choice(np.arange(len(self.tasks)), p=self.stock.model_prob) if self.multi_task else 0
        return self.tasks[drawn]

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
        data = self.of_task("training_dataloader" if training else "validation_dataloader", task).dataset
        system = int(note["sid"])
        path = getattr(data, "lmdb_path", None) or data.systems[system].system
        return batch._replace(source=tuple(Frame(system, path, int(n), batch.width) for n in note["fid"]))

    def loading(self, even: bool) -> Scope:
        """Around a run on stock's loaders. `even` says that all ranks read the same number of batches."""
        return nullcontext()

    # Passes and updates.

    def terms(self, task: str) -> terms.Terms:
        loss = self.of_task("loss", task)
        kind = _LOSS_TYPES.get(type(loss).__name__, type(loss).__name__)
        return self.terms_of(kind, getattr(loss, "loss_func", None), getattr(loss, "label_name", ""))

    def excluded_types(self, task: str) -> list[int]:
        atomic = getattr(self.of_task("model", task), "atomic_model", None)
        return list(getattr(atomic, "atom_exclude_types", None) or ())

    def scaled_flag(self, label: Any, factor: float) -> Any:
        """A `find_*` label that multiplies its term by `factor`."""
        return float(label) * factor

    def rate(self, position: int) -> float:
        return float(self.stock.lr_schedule.value(position))

    @abstractmethod
    def set_rate(self, rate: float) -> None: ...

    def forward(self, batch: Batch, rate: Any, learning: bool = True) -> tuple[Any, dict[str, Any]]:
        """The loss, and the errors that stock displays. `rate` sets the loss's prefactors."""
        if batch.seed is not None:
            self.framework.seed(batch.seed)
        model = self.wrapper if learning else self.inner
        return model(**batch.inputs, cur_lr=rate, label=batch.labels, task_key=batch.task)[1:]

    def predicting(self) -> Scope:
        """What the wrapper's `forward` has around the model's."""
        return nullcontext()

    def updating(self) -> Scope:
        """Around anything that steps the optimizer."""
        return nullcontext()

    def after_update(self) -> None:
        """Move whatever follows the weights."""
        return

    # Display.

    @property
    def displays_here(self) -> bool:
        """Whether this rank runs the passes of a display."""
        return True

    def clock(self, start: int, end: int) -> Clock:
        from deepmd.dpmodel.train.timing import TrainingTimer
        from deepmd.loggers.training import format_training_message

        timer = TrainingTimer(start_step=start, num_steps=end, disp_freq=self.stock.disp_freq)

        def lap(position: int) -> str:
            interval = timer.record(position)
            return format_training_message(position, interval.wall_time, interval.eta, interval.timestamp)

        return Clock(lap, timer.format_average)

    def validation_batches(self, task: str) -> int:
        return 0 if self.of_task("validation_data", task) is None else self.of_task("valid_numb_batch", task)

    def validation_weight(self, batch: Batch) -> int:
        return int((batch.inputs["atype"] >= 0).sum())

    def write_row(self, file: IO[str], position: int, rate: float, trained: Errors, valid: Errors) -> None:
        columns = (trained, valid) if self.multi_task else (trained[self.tasks[0]], valid[self.tasks[0]])
        if self.stock.lcurve_should_print_header:
            self.stock.print_header(file, *columns)
            self.stock.lcurve_should_print_header = False
        self.stock.print_on_training(file, position, rate, *columns)

    def summary_writer(self) -> Any:
        """TensorBoard's, or None if the trainer has none."""
        return None

    def gradient_norms(self) -> dict[str, float] | None:
        """Each parameter's, if stock would send them and their total to TensorBoard."""
        return None

    def profiling(self, windows: int) -> AbstractContextManager[Callable[[], object]]:
        """Gives a function to call before each of the run's `windows`."""
        return nullcontext(lambda: None)

    def validates_fully(self, start: int, stop: int) -> bool:
        """Whether a full validation fell due in the window from `start` to `stop`."""
        return False

    def validate_fully(self, start: int, stop: int, rate: float) -> None:
        """Run the full validations that fell due in the window from `start` to `stop`."""
        return

    # Checkpoints.

    def stock_position(self, checkpoint: dict[str, Any]) -> int:
        """Stock stores the index of the last batch done, and 0 with a rate of 0 if none was."""
        infos = checkpoint.get("model", {}).get("_extra_state", {}).get("train_infos", {})
        return self.stock.start_step + 1 if self.stock.start_step or infos.get("lr") else 0

    @abstractmethod
    def save(self, position: int, rate: float) -> None:
        """Write and publish the checkpoints of `position`. Every rank calls it."""

    def _save_model(self, position: int, rate: float) -> None:
        """`save`, for a trainer without a store of checkpoints.

        Its own pruning goes by age and the start of a name, and so would take other runs' files.
        """
        stock = self.stock
        path = stock.latest_model = Path(f"{stock.save_ckpt}-{position}{self.suffix}")
        if self.rank == 0 or self.zero_stage:
            with replaced(stock, max_ckpt_keep=math.inf):
                stock.save_model(path, lr=rate, step=max(position - 1, 0))
        if self.rank == 0:
            files.publish(path, stock.save_ckpt, files.POINTER)
            past = [p for n, p in files.numbered(Path(stock.save_ckpt), self.suffix).items() if n <= position]
            for old in past[: -stock.max_ckpt_keep] if stock.max_ckpt_keep > 0 else ():
                old.unlink()
            log.info("Saved model to %s", path)

    @contextmanager
    def saving_through(self, save: Callable[[Any, Any], None]) -> Iterator[None]:
        """Have `save(checkpoint, path)` write the files.

        Stock builds, writes and prunes in one method, with no hook between. So for that method's
        duration, and in the trainer's module alone, the framework's name stands for one with our `save`.
        """
        write, library = getattr(self.stock, self.writer), self.framework.lib

        def writer(*args: Any, **kwargs: Any) -> None:
            with replaced(self.module("train.training"), **{library.__name__: _Library(library, save)}):
                write(*args, **kwargs)

        with replaced(self.stock, **{self.writer: writer}):
            yield

    def change_bias(self) -> None:
        """Fit the output's bias anew. Every rank calls it."""
        for task in self.tasks if self.rank == 0 else ():
            model, sample = self.of_task("model", task), self.of_task("get_sample_func", task)
            self.module("train.training").model_change_out_bias(model, sample)

    def close(self) -> None:
        """Release the data."""
        return
