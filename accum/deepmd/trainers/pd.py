"""`deepmd.pd`'s trainer."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ... import ConfigError
from ..data.batch import Batch
from ..data.terms import Terms
from ..internals import log
from . import prefetch
from .base import Scope, Trainer
from .frameworks import Paddle

_INSTALL = (
    "--pd needs Paddle 3. For the CPU: pip install paddlepaddle --upgrade. Its GPU builds come from Paddle's "
    "own index, which its installation guide names; the paddlepaddle-gpu of the public index is too old."
)


class Pd(Trainer):
    name, title, suffix, framework_type = "pd", "Paddle", ".pd", Paddle
    input_module, ranks_variable, writer = "deepmd.pd.entrypoints.main", "PADDLE_TRAINERS_NUM", "save_model"
    lacks = ("enable_ema", "zero_stage")
    needs = Trainer.needs + (
        " scheduler training_dataloader validation_dataloader valid_numb_batch get_sample_func print_header"
        " print_on_training lcurve_should_print_header enable_tensorboard tensorboard_freq"
        " tensorboard_log_dir enable_profiler profiling"
    )

    @classmethod
    def check_installed(cls) -> None:
        if importlib.util.find_spec("paddle") is None:
            raise ConfigError(f"paddle is not installed. {_INSTALL}")
        from paddle import __version__

        if __version__.startswith(("1.", "2.")):  # a build from source calls itself 0.0.0
            raise ConfigError(f"Paddle {__version__} is installed, but {_INSTALL}")

    @classmethod
    def command(cls) -> Scope:
        return prefetch.stopped_afterwards()

    @classmethod
    def terms_of(cls, kind: str, loss_func: str | None, label: str = "") -> Terms:
        if kind not in ("ener", "ener_hess"):
            return super().terms_of(kind, loss_func, label)
        per_atom = ("find_force", "find_atom_ener", "find_atom_pref")
        return Terms(per_atom, summed=("find_energy",) if loss_func == "mae" else (), masked=False)

    def set_rate(self, rate: float) -> None:
        self.stock.scheduler.last_lr = rate

    def forward(self, batch: Batch, rate: Any, learning: bool = True) -> tuple[Any, dict[str, Any]]:
        rate = self.framework.lib.full([], rate, self.module("utils.env").DEFAULT_PRECISION)
        return super().forward(batch, rate, learning)

    def validation_weight(self, batch: Batch) -> int:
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

    def save(self, position: int, rate: float) -> None:
        from deepmd.common import symlink_prefix_files

        if self.rank == 0:
            prefix = self.stock.save_ckpt
            path = self.stock.latest_model = Path(f"{prefix}-{position}{self.suffix}")
            self.stock.save_model(path, lr=rate, step=max(position - 1, 0))
            symlink_prefix_files(f"{prefix}-{position}", prefix)
            Path("checkpoint").write_text(str(path))
            log.info("Saved model to %s", path)
