"""The plain facts of one of DeePMD-kit's packages, and of a trainer that it has built."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ...backends.framework import Framework, framework_named
from .. import patches
from .origin import origin_of

Scope = AbstractContextManager[Any]
"""A context manager whose value is not used."""


@dataclass(frozen=True)
class Package:
    """The facts of one backend: `deepmd.pt`, `deepmd.pd` or `deepmd.pt_expt`."""

    name: str
    title: str = "PyTorch"
    suffix: str = ".pt"
    library: str = "torch"
    ranks_variable: str = "WORLD_SIZE"
    rank_variable: str = "RANK"
    zero_stage: Callable[[Any], int] = lambda stock: stock.sharding.stage
    stock_accumulates: bool = False
    """Whether it makes one update of `training.acc_freq` batches."""
    stock_acc_freq: str = "ignores training.acc_freq, and updates after every batch"
    lacks: tuple[str, ...] = ()
    """The keys of `training` that it accepts and ignores."""

    @property
    def framework(self) -> Framework:
        return framework_named(self.library)

    def module(self, name: str) -> ModuleType:
        return importlib.import_module(f"deepmd.{self.name}.{name}")

    def launched_rank(self) -> int:
        return int(os.environ.get(self.rank_variable, 0)) if self.launched_ranks() > 1 else 0

    def launched_ranks(self) -> int:
        return int(os.environ.get(self.ranks_variable, 1))


def inner_of(wrapper: Any) -> Any:
    """Return DeePMD-kit's wrapper of the models and losses, without what makes it parallel."""
    return getattr(wrapper, "module", None) or getattr(wrapper, "_layers", wrapper)


class View:
    """The checked attributes of `stock`, a trainer of DeePMD-kit's that `package` has built."""

    def __init__(self, stock: Any, package: Package) -> None:
        patches.check(package.name, trainer=stock)
        self.stock, self.package, self.origin = stock, package, origin_of(stock)
        self.framework = package.framework
        self.wrapper, self.optimizer = stock.wrapper, stock.optimizer
        self.inner = inner_of(self.wrapper)
        self.optimizer_type: str = getattr(stock, "opt_type", "")
        self.tasks: list[str] = stock.model_keys
        self.multi_task: bool = stock.multi_task
        self.rank: int = stock.rank
        self.ranks: int = stock.world_size
        self.zero_stage = package.zero_stage(stock)

    def of_task(self, name: str, task: str) -> Any:
        value = getattr(self.stock, name)
        return value[task] if self.multi_task else value


class Job:
    """The base of the classes that each do one of a trainer's jobs."""

    def __init__(self, view: View) -> None:
        self.view, self.stock = view, view.stock
