"""Makes an update of a NequIP module. A window's batches are joined, and run in passes that fit."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from lightning.pytorch.utilities import move_data_to_device
from nequip.data import AtomicDataDict as Keys
from nequip.train import EMALightningModule
from nequip.train.callbacks import SoftAdapt

from .. import Accumulator
from ..passes.pooling import Exchanges, PooledLoss
from ..passes.runner import Runner
from ..plan import regions
from ..plan.passes import Part
from ..runs.ranks import Ranks
from ..runs.stopping import Stopper
from ..runs.updates import Result, Updater, WeightedBatch
from ..runs.verify import Comparison, Verifier, Way
from . import patches
from .batches import Data, NequipBatch
from .loss import NequipTraining
from .potential import SUMS

log = logging.getLogger("accum")


class Training:
    """If it `verifies`, the first window is compared with NequIP's own gradient, and the process ends."""

    def __init__(
        self, trainer: Any, ranks: Ranks, max_atoms: int | str | None, verifies: bool, undo: ExitStack
    ) -> None:
        self._module, self._ranks, self._max_atoms = trainer.lightning_module, ranks, max_atoms
        self._potential, self._verifies = NequipTraining(trainer), verifies
        say = log.debug if ranks.rank else log.info
        self.runner = Runner(self._potential, max_atoms, training=True, say=say, announces=True)
        self._updater = Updater(self.runner, Stopper(ranks))
        self.trained = 0, 0
        """This rank's frames and atoms in the last window."""
        for callback in trainer.callbacks:
            if isinstance(callback, SoftAdapt):
                undo.enter_context(patches.SOFT_ADAPT.wrap(_once_a_window, on=callback))

    def add(self, acc: Accumulator, batches: list[Data], batch_idx: int) -> Any:
        """Add the batches' gradient to the window of `acc`, and log. Returns their loss."""
        batch = NequipBatch.of(batches, self._potential.needed)
        self._potential.begin(batch_idx)
        if self._verifies:
            with acc.paused():
                raise SystemExit(0 if self._verify(batch) else 1)
        if self._is_worth_sharing(batch):
            result = self._add_in_regions(acc, batch, len(batches))
        else:
            result = self._add(acc, WeightedBatch(batch, len(batches)))
        if result.details:
            self._potential.log(batch, **result.details)
        self.trained = len(batch.counts.atoms), int(batch.counts.atoms.sum())
        return result.loss

    def _add(self, acc: Accumulator, batch: WeightedBatch) -> Result:
        self._updater.add(acc, [batch])
        (result,), self._updater.results = self._updater.results, []
        return result

    def _is_worth_sharing(self, batch: NequipBatch) -> bool:
        """Whether one rank has a frame that dwarfs the window's others. Every rank calls it."""
        if self._ranks.size == 1 or not self._potential.has_regions:
            return False
        sizes = np.concatenate(self._ranks.gather(batch.counts.edges)) / regions.EDGES_AN_ATOM
        return regions.is_worth_sharing(sizes.max(), sizes.sum(), self._ranks.size)

    def _of_all_ranks(self, own: NequipBatch) -> list[Data]:
        return move_data_to_device(
            self._ranks.gather(move_data_to_device(own.data, "cpu")), self._module.device
        )

    def _add_in_regions(self, acc: Accumulator, own: NequipBatch, weight: float) -> Result:
        """All ranks run the frames of all. The result is that of this rank's own, for its metrics."""
        potential, ranks, every = self._potential, self._ranks, self._of_all_ranks(own)
        whole, part = NequipBatch.of(every, potential.needed), Part(0, ranks.rank, ranks.size, regions=True)
        result = self._add(acc, WeightedBatch(whole, weight * ranks.size, part=part))
        first = sum(map(Keys.num_frames, every[: ranks.rank]))
        outputs = {}
        for field in SUMS & result.details["output"].keys():
            start = int(potential.rows(whole, field)[:first].sum())
            outputs[field] = result.details["output"][field][start:][: potential.rows(own, field).sum()]
        loss = PooledLoss(potential, own, Exchanges(ranks.gather, ranks.rank, ranks.size, 0))
        return result._replace(details=loss(loss.settle(outputs)).details)

    def _verify(self, batch: NequipBatch) -> bool:
        ranks = self._ranks

        def window_of(own: NequipBatch) -> Comparison:
            every = self._of_all_ranks(own)
            words = "NequIP's own gradient of them as one batch, in one process."
            return Comparison([(NequipBatch.of(every), 1.0)], words, lambda _: ([WeightedBatch(own)], False))

        def windows() -> Iterator[Comparison]:
            frames = len(batch.counts.atoms)
            for halvings in range(max(ranks.gather(frames)).bit_length()):
                yield window_of(batch.take(slice(0, max(frames >> halvings, 1))))

        return Verifier("NequIP", self._potential, ranks).check(windows(), Way(self._max_atoms))

    @contextmanager
    def averaging_unless(self, skipped: Callable[[], bool]) -> Iterator[None]:
        """The context for a batch. NequIP would move its EMA after a window that was not applied."""
        with ExitStack() as undo:
            if isinstance(self._module, EMALightningModule):
                undo.enter_context(
                    patches.EMA.wrap(lambda move, model: skipped() or move(model), self._module.ema)
                )
            yield


def _once_a_window(hook: Callable[..., None], trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
    if not batch_idx % trainer.accumulate_grad_batches:
        hook(trainer, module, batch, batch_idx)
