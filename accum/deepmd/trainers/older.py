"""The trainers of DeePMD-kit 3.1.3, which has no LMDB, EMA, full validation or store of checkpoints."""

from __future__ import annotations

import dataclasses
import time
from contextlib import nullcontext

from ... import ConfigError
from .. import patches
from ..data.batch import LoadedBatch
from ..data.terms import Terms
from .data import Data
from .monitor import Clock
from .origin import Origin
from .pd import PD, PdMonitor, PdSetup
from .pt import PT, PtCompute, PtData, PtMonitor, PtSaving, PtSetup
from .pt_expt import PT_EXPT, PtExptSetup
from .view import Scope


def _clock(start: int, end: int) -> Clock:
    from deepmd.loggers.training import format_training_message

    began, done = time.monotonic(), start

    def lap(position: int) -> str:
        nonlocal began, done
        seconds, steps = time.monotonic() - began, max(1, position - done)
        began, done = began + seconds, position
        return format_training_message(position, seconds, int((end - position) * seconds / steps))

    return Clock(lap, lambda: None)


class OlderPdSetup(PdSetup):
    def is_database(self, path: str) -> bool:
        return False


class OlderPdMonitor(PdMonitor):
    def clock(self, start: int, end: int) -> Clock:
        return _clock(start, end)


class OlderPtSetup(PtSetup):
    def is_database(self, path: str) -> bool:
        return False

    def keeping_best(self, origin: Origin) -> Scope:
        return nullcontext()


class OlderPtData(PtData):
    def next_batch(self, task: str) -> LoadedBatch:
        return Data.next_batch(self, task)

    def loading(self, even: bool) -> Scope:
        return nullcontext()  # it filters no frames

    def close(self) -> None:
        return


class OlderPtCompute(PtCompute):
    def terms_of(self, kind: str, loss_func: str | None, label: str = "") -> Terms:
        """In this version the losses of energies and properties count padding among the atoms."""
        terms = super().terms_of(kind, loss_func, label)
        return terms._replace(masked=False) if kind in ("ener", "ener_hess", "property") else terms

    def after_update(self) -> None:
        return


class OlderPtMonitor(PtMonitor):
    def clock(self, start: int, end: int) -> Clock:
        return _clock(start, end)

    def validates_fully(self, start: int, stop: int) -> bool:
        return False

    def forget_best(self, earlier: object) -> None:
        return

    def validate_fully(self, start: int, stop: int, rate: float) -> None:
        return


class OlderPtSaving(PtSaving):
    def save(self, position: int, rate: float) -> None:
        self._save_model(position, rate)


class OlderPtExptSetup(PtExptSetup):
    def check_installed(self) -> None:
        raise ConfigError(
            f"--pt-expt needs DeePMD-kit {patches.TABLE.tested[-1]}. Use --pt, or: pip install "
            f"deepmd-kit=={patches.TABLE.tested[-1]}"
        )


OLDER_PD = dataclasses.replace(PD, setup_type=OlderPdSetup, monitor=OlderPdMonitor)
OLDER_PT = dataclasses.replace(
    PT,
    zero_stage=lambda stock: stock.zero_stage,
    setup_type=OlderPtSetup,
    data=OlderPtData,
    compute=OlderPtCompute,
    monitor=OlderPtMonitor,
    saving=OlderPtSaving,
)
OLDER_PT_EXPT = dataclasses.replace(PT_EXPT, setup_type=OlderPtExptSetup)
