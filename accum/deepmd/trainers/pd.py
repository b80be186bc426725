"""What is particular to the trainer of `deepmd.pd`."""

from __future__ import annotations

import importlib.util
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ... import ConfigError
from ...runs.ranks import Ranks
from .. import patches
from ..data.batch import LoadedBatch
from ..data.terms import Terms
from ..internals import log
from .base import Variant
from .compute import Compute
from .data import Data
from .monitor import Monitor
from .origin import Origin
from .saving import Saving
from .setup import Setup
from .view import Scope

_LAST_READ = 10.0  # seconds for which a loader's thread is waited for
_INSTALL = (
    "--pd needs Paddle 3. For the CPU: pip install paddlepaddle --upgrade. Its GPU builds come from Paddle's "
    "own index, which its installation guide names; the paddlepaddle-gpu of the public index is too old."
)


def true_masked_fill() -> Scope:
    """Return a context in which `masked_fill` has the right gradient for a tensor of values.

    Paddle's own is unset memory, and DPA-3 fills with such a tensor by default.
    """
    import paddle

    def fill(self: Any, mask: Any, value: Any) -> Any:
        if isinstance(value, paddle.Tensor) and not value.stop_gradient:
            return paddle.where(mask.expand(self.shape), value, self)
        return paddle.masked_fill(self, mask, value)

    return patches.MASKED_FILL.replace(fill)


class PdSetup(Setup):
    def check_installed(self) -> None:
        if importlib.util.find_spec("paddle") is None:
            raise ConfigError(f"paddle is not installed. {_INSTALL}")
        for name in ("CINN", "JIT"):
            if os.environ.get(name, "").lower() not in ("", "0", "false"):
                raise ConfigError(
                    f"{name}={os.environ[name]} is not supported: it compiles the model and the loss into "
                    f"one graph, and accum calls them apart. Unset {name}."
                )
        from paddle import __version__

        if __version__.startswith(("1.", "2.")):  # a build from source calls itself 0.0.0
            raise ConfigError(f"Paddle {__version__} is installed, but {_INSTALL}")

    @contextmanager
    def command(self) -> Iterator[None]:
        """Open the systems with at least one thread. DeePMD-kit divides its cores by all ranks, which can be
        0.
        """
        with patches.PD_POOL.wrap(lambda pool, threads: pool(max(1, threads))), true_masked_fill():
            yield

    def join_ranks(self) -> Ranks:
        import paddle.distributed as dist

        if dist.get_world_size() > 1 and not dist.is_initialized():
            dist.fleet.init(is_collective=True)
        return Ranks(self.package.framework, dist.get_rank(), dist.get_world_size())

    def constructing(self, origin: Origin) -> Scope:
        """Stock's constructor calls `iter` on its loaders, which starts threads that draw and read frames.

        Its workers would wait for ever, for the threads of each system's loader, which a fork leaves behind.
        """
        if origin.ordered:
            return patches.PD_ITER.replace(lambda _: [])
        if patches.PD_WORKERS.original():
            log.warning("accum: NUM_WORKERS is not used, since stock's Paddle loader hangs with workers.")
        return patches.PD_WORKERS.replace(0)


class PdData(Data):
    def _data(self, task: str, training: bool) -> Any:
        name = "training_data" if training else "validation_data"
        if (batches := self.view.of_task(name, task)) is None:
            return None
        stocks = isinstance(batches, self.view.package.module("utils.dataloader").BufferedIterator)
        return stocks and self.view.of_task(f"{name}loader", task).dataset

    def stop_loaders(self) -> None:
        """Join the loaders' threads, since a process that is forked while one runs may hang.

        They run only in a trainer that was built without accum. Its `get_data` starts them again if asked.
        """
        sets = [
            data for task in self.view.tasks for part in (True, False) if (data := self._data(task, part))
        ]
        # A set's thread starts those of its systems, so it goes first.
        for datasets in (sets, [system for data in sets for system in data.systems]):
            ours = set(map(id, datasets))
            for thread in threading.enumerate():
                batches: Any = getattr(getattr(thread, "_target", None), "__self__", None)
                if id(getattr(batches, "_dataset", None)) in ours:
                    batches._exit_thread_expectedly()
                    thread.join(_LAST_READ)

    def loader_faults(self) -> list[str]:
        return ["a rank repeats one shard of the frames, never shuffled"] if self.view.ranks > 1 else []


class PdCompute(Compute):
    def terms_of(self, kind: str, loss_func: str | None, label: str = "") -> Terms:
        if kind not in ("ener", "ener_hess"):
            return super().terms_of(kind, loss_func, label)
        per_atom = ("find_force", "find_atom_ener", "find_atom_pref")
        return Terms(per_atom, summed=("find_energy",) if loss_func == "mae" else (), masked=False)

    def terms(self, task: str) -> Terms:
        terms = super().terms(task)
        return (
            terms if getattr(self.view.of_task("loss", task), "has_e", False) else terms._replace(summed=())
        )

    def updating(self) -> Scope:
        """Mend `masked_fill` here too, since a script's run is not inside `command`."""
        return true_masked_fill()

    def set_rate(self, rate: float) -> None:
        self.stock.scheduler.last_lr = rate

    def forward(self, batch: LoadedBatch, rate: Any, learning: bool = True) -> tuple[Any, dict[str, Any]]:
        rate = self.view.framework.lib.full([], rate, self.view.package.module("utils.env").DEFAULT_PRECISION)
        return super().forward(batch, rate, learning)


class PdMonitor(Monitor):
    def validation_weight(self, batch: LoadedBatch) -> int:
        return batch.width

    def summary_writer(self) -> Any:
        from tensorboardX import SummaryWriter

        return SummaryWriter(self.stock.tensorboard_log_dir)

    @contextmanager
    def profiling(self, windows: int) -> Iterator[Callable[[], object]]:
        """Turns Nsight's recording on."""
        from paddle.framework import core

        if not (self.stock.enable_profiler or self.stock.profiling):
            yield lambda: None
            return
        core.nvprof_start()
        core.nvprof_enable_record_event()
        yield lambda: None
        core.nvprof_stop()


class PdSaving(Saving):
    def save(self, position: int, rate: float) -> None:
        self._save_model(position, rate)


PD = Variant(
    name="pd",
    title="Paddle",
    suffix=".pd",
    library="paddle",
    ranks_variable="PADDLE_TRAINERS_NUM",
    rank_variable="PADDLE_TRAINER_ID",
    zero_stage=lambda _: 0,
    stock_accumulates=True,
    stock_acc_freq="sums the gradients of training.acc_freq batches, and runs only part of the schedule",
    lacks=("enable_ema", "zero_stage", "save_dir"),
    setup_type=PdSetup,
    data=PdData,
    compute=PdCompute,
    monitor=PdMonitor,
    saving=PdSaving,
)
