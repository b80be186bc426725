"""The trainers of DeePMD-kit 3.1.3, which has no LMDB, EMA, full validation or store of checkpoints."""

from __future__ import annotations

import time
from contextlib import nullcontext

from ... import ConfigError
from ..data.batch import Batch
from ..data.terms import Terms
from ..internals import TESTED_VERSIONS
from .base import Clock, Origin, Scope, Trainer
from .pd import Pd
from .pt import Pt
from .pt_expt import PtExpt


def _clock(start: int, end: int) -> Clock:
    from deepmd.loggers.training import format_training_message

    began, done = time.monotonic(), start

    def lap(position: int) -> str:
        nonlocal began, done
        seconds, steps = time.monotonic() - began, max(1, position - done)
        began, done = began + seconds, position
        return format_training_message(position, seconds, int((end - position) * seconds / steps))

    return Clock(lap, lambda: None)


class OlderPd(Pd):
    @classmethod
    def is_database(cls, path: str) -> bool:
        return False

    def clock(self, start: int, end: int) -> Clock:
        return _clock(start, end)


class OlderPt(Pt):
    writer = "save_model"
    needs = Trainer.needs + (
        " zero_stage opt_type training_dataloader validation_dataloader valid_numb_batch get_sample_func"
        " disp_avg print_header print_on_training lcurve_should_print_header enable_tensorboard"
        " tensorboard_freq tensorboard_log_dir enable_profiler profiling profiling_file max_ckpt_keep"
    )

    @classmethod
    def is_database(cls, path: str) -> bool:
        return False

    @classmethod
    def keeping_best(cls, origin: Origin) -> Scope:
        return nullcontext()

    @classmethod
    def terms_of(cls, kind: str, loss_func: str | None, label: str = "") -> Terms:
        """Its energy loss counts padding among the atoms."""
        terms = super().terms_of(kind, loss_func, label)
        return terms._replace(masked=False) if kind in ("ener", "ener_hess") else terms

    def _zero_stage(self) -> int:
        return self.stock.zero_stage

    def next_batch(self, task: str) -> Batch:
        return Trainer.next_batch(self, task)

    def loading(self, even: bool) -> Scope:
        return nullcontext()  # it filters no frames

    def clock(self, start: int, end: int) -> Clock:
        return _clock(start, end)

    def after_update(self) -> None:
        return

    def validates_fully(self, start: int, stop: int) -> bool:
        return False

    def validate_fully(self, start: int, stop: int, rate: float) -> None:
        return

    def save(self, position: int, rate: float) -> None:
        self._save_model(position, rate)

    def close(self) -> None:
        return


class OlderPtExpt(PtExpt):
    @classmethod
    def check_installed(cls) -> None:
        raise ConfigError(
            f"--pt-expt needs DeePMD-kit {TESTED_VERSIONS[-1]}. Use --pt, or: pip install "
            f"deepmd-kit=={TESTED_VERSIONS[-1]}"
        )
