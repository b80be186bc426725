"""Turns a window of DeePMD-kit's batches into an update, and collects the errors that it displays."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ... import Accumulator, Update
from ...passes.runner import Runner
from ...runs.stopping import Stopper
from ...runs.updates import Updater, WeightedBatch
from ..data.batch import LoadedBatch, RankBatches
from ..data.reader import most_workers
from ..input.settings import Settings
from ..internals import log
from ..trainers import Trainer
from . import metrics
from .metrics import Record
from .potential import DeepmdPotential
from .weighing import Weighed, Weigher


def weighted(potential: DeepmdPotential, weighed: Sequence[Weighed], rate: float) -> list[WeightedBatch]:
    """The batches as the `Updater` takes them. `rate` is the schedule's, and sets the loss's prefactors."""
    return [
        WeightedBatch(potential.prepare(batch, rate), weight * batch.merged, factor, batch.part)
        for batch, weight, _, factor in weighed
    ]


class Updates:
    """The accumulator of a run, and the passes that feed it. `on_update` is the accumulator's."""

    def __init__(
        self, trainer: Trainer, settings: Settings, stopper: Stopper, on_update: Callable[[Update], object]
    ) -> None:
        settings.check_run(trainer.optimizer_type, trainer.zero_stage, trainer.ranks)
        self.potential, self.weigher = DeepmdPotential(trainer), Weigher(trainer, settings)
        limit, self.packs = settings.passes_under(trainer.zero_stage)
        say = log.debug if trainer.rank else log.info
        self.runner = Runner(self.potential, limit, training=True, readers=most_workers(), say=say)
        self._updater = Updater(
            self.runner,
            stopper,
            pack=self.packs,
            nonfinite=settings.nonfinite,
            noise_scale=settings.noise_scale,
        )
        self.acc: Accumulator = self._updater.accumulator(
            trainer.wrapper,
            trainer.optimizer,
            max_grad_norm=settings.max_grad_norm,
            lr_scale=settings.lr_scale,
            on_update=on_update,
        )
        self.records: list[Record] = []
        """The errors of this rank's batches in the last window."""

    def measure(self, batches: Sequence[LoadedBatch], rate: float) -> None:
        self.runner.measure([self.potential.prepare(batch, rate) for batch in batches], self.acc.paused)

    def run(self, local: RankBatches, rate: float) -> Update:
        """Make one update from this rank's batches. Every rank calls it."""
        weighed = self.weigher.weigh(local.batches)
        update = self._updater.run(self.acc, weighted(self.potential, weighed, rate), local.shared)
        self.records = []
        for place, share, _, errors in self._updater.results:
            (batch, weight, atom_weight, _), share = weighed[place], share * weighed[place].batch.merged
            self.records.append(Record(batch.task, weight * share, atom_weight * share, dict(errors)))
        return update

    def evaluate(self, batch: LoadedBatch, rate: float) -> dict[str, float]:
        """The errors of a batch that is not trained on, from passes no larger than training's."""
        errors = self.runner.loss(self.potential.prepare(batch, rate), self.acc.paused).details
        return metrics.pool([Record(batch.task, 1.0, 1.0, dict(errors)).on_host()], batch.task)
