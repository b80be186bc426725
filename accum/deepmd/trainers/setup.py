"""What is asked of a package before there is a trainer: installing and building."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...runs.ranks import Ranks
from .. import patches
from ..data.sampler import Sampler, Source
from ..data.systems import Systems
from .origin import Origin
from .view import Package, Scope


@dataclass
class _Sample:
    """One system's batches, in the place of the loader from which DeePMD-kit takes its statistics."""

    setup: Setup
    source: Systems
    pool: int
    origin: Origin

    def __len__(self) -> int:
        return self.source.for_statistics.pools[self.pool].batches

    def __iter__(self) -> Iterator[dict[str, Any]]:
        sampler = Sampler({"": self.source.for_statistics}, self.origin.seed, "statistics")
        for turn in range(len(self)):
            batch = self.setup.as_loaded(self.source.read(sampler.of_pool("", self.pool, turn)))
            if "fparam" in batch:
                # It holds the default if the system has none. Stock would drop that, and then go by the first
                # system alone: either all get the default, or it fails at one without.
                batch["find_fparam"] = np.float32(1)
            yield {name: value for name, value in batch.items() if name not in ("sid", "fid")}


class Setup(ABC):
    """Prepares a backend for building a trainer."""

    def __init__(self, package: Package) -> None:
        self.package = package

    @abstractmethod
    def check_installed(self) -> None: ...

    @abstractmethod
    def command(self) -> Scope:
        """Return the context in which DeePMD-kit's `train` runs."""

    @abstractmethod
    def join_ranks(self) -> Ranks:
        """Connect the ranks now, inside `command()`. DeePMD-kit does so only after counting neighbours."""

    @abstractmethod
    def constructing(self, origin: Origin) -> Scope:
        """Return the context in which the trainer's constructor runs."""

    def keeping_best(self, origin: Origin) -> Scope:
        """Return a context that keeps the constructor from deleting an earlier run's best checkpoints."""
        return nullcontext()

    def source(self, data: Any, section: Mapping[str, Any]) -> Source | None:
        """Return the source for `data`, which the constructor is given, or None if its kind is unknown."""
        if type(data) is not self.package.module("utils.dataloader").DpLoaderSet:
            return None
        systems, paths = [each._data_system for each in data.systems], [each.system for each in data.systems]
        return Systems(systems, paths, data.batch_sizes, section)

    def is_database(self, path: str) -> bool:
        from deepmd.dpmodel.utils.lmdb_data import is_lmdb

        return is_lmdb(path)

    def as_loaded(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Convert what a source has read to the form that DeePMD-kit's loader yields."""
        tensor = self.package.framework.tensor
        return {name: tensor(v) if isinstance(v, np.ndarray) else v for name, v in arrays.items()}

    def order_statistics(self, data: Any, source: Source, origin: Origin) -> None:
        """Have the statistics take the same frames on any ranks. DeePMD-kit's take rank 0's shard."""
        if isinstance(source, Systems):
            patches.check(self.package.name, data=data)
            samples = [_Sample(self, source, pool, origin) for pool in range(len(source.pools))]
            patches.STATISTICS_LOADERS[self.package.name].install(samples, on=data)
