"""One update in the place of MACE's `take_step`, and `--verify`, which compares the two."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import NonFiniteError, Update
from ..passes.runner import Runner
from ..plan.passes import Part
from ..runs.ranks import Ranks
from ..runs.stopping import Stopper
from ..runs.updates import Updater, WeightedBatch
from ..runs.verify import Comparison, Verifier, Way
from .potential import MaceBatch, MaceTraining
from .sampler import RankBatch, WindowSampler, own_frames


def _group(ranks: Ranks) -> Any:
    return torch.distributed.group.WORLD if ranks.size > 1 else None


class Step:
    """`arguments` are those of `mace.tools.train`. The loss, the optimizer and the EMA are MACE's own."""

    def __init__(
        self, arguments: Mapping[str, Any], way: Way, sampler: WindowSampler, stopper: Stopper, readers: int
    ) -> None:
        self._ranks, self._divides = stopper.ranks, sampler.divides
        self._potential = MaceTraining(arguments, sampler.divides)
        sampler.has_regions = self._potential.has_regions
        self.runner = Runner(
            self._potential,
            way.max_atoms,
            training=True,
            setting="--max_atoms",
            max_frames=way.max_frames,
            readers=readers,
            say=logging.info,
            announces=True,
        )
        self._updater = Updater(self.runner, stopper)
        most = arguments["max_grad_norm"]
        self.acc = self._updater.accumulator(
            arguments["model"],
            arguments["optimizer"],
            group=_group(self._ranks),
            clip=lambda norm: 1.0 if most is None else min(1.0, most / (norm + 1e-6)),  # as PyTorch's
        )
        self.latest: tuple[Update, int, int] | None = None
        """The last update, with this rank's frames and atoms in it."""

    def take(self, *, loss_fn: Any, batch: RankBatch, ema: Any, device: Any, **_: Any) -> tuple[Any, Any]:
        """Stands in for `take_step`. The accumulator has the model, the optimizer and the clip already."""
        began, self._potential.loss_fn = time.time(), loss_fn
        own = [] if batch.collated is None else [MaceBatch.of(batch.collated)]
        for each in own:
            each.collated.to(device, non_blocking=True)
        if self._divides and self._potential.follows_periodicity:
            periodic = any(self._ranks.gather(any(each.periodic for each in own)))
            own = [each._replace(periodic=periodic) for each in own]
        part = Part(0, self._ranks.rank, self._ranks.size, regions=True) if batch.regions else Part(0)
        try:
            update = self._updater.run(
                self.acc, [WeightedBatch(each, batch.weight, part=part) for each in own]
            )
        except NonFiniteError as error:
            raise NonFiniteError(
                "A batch's gradient is not finite, so training stopped before it could reach the weights. "
                "Mend the data and go on with --resume, or lower --lr and use --restart_latest."
            ) from error
        if ema is not None:
            ema.update()
        atoms = [count for each in own if not part.place for count in each.counts.atoms.tolist()]
        self.latest = update, len(atoms), sum(atoms)
        # MACE's own ranks each log their own part of the loss.
        loss = update.loss if self._divides or self._ranks.size == 1 else self._updater.results[0].loss.item()
        return loss, {"loss": loss, "time": time.time() - began}


def verify(arguments: Mapping[str, Any], way: Way, sampler: WindowSampler, ranks: Ranks) -> bool:
    """Whether the first update's gradient is that of MACE's own step. Every rank calls it."""
    potential, loader = MaceTraining(arguments, sampler.divides), arguments["train_loader"]

    def read(frames: list[Any], periodic: bool = False) -> MaceBatch:
        batch = MaceBatch.of(loader.collate_fn(frames))
        batch.collated.to(arguments["device"])
        return batch._replace(periodic=batch.periodic or periodic)

    def window_of(frames: list[Any]) -> Comparison:
        whole = read(frames)
        places = (
            own_frames([f.num_edges + 1 for f in frames], ranks) if sampler.divides else range(len(frames))
        )
        own = [WeightedBatch(read([frames[at] for at in places], whole.periodic))] if places else []
        per_rank = ranks.size > 1 and not sampler.divides
        words = f"MACE's own step on them as one batch{' on each rank' * per_rank}."
        return Comparison([(whole, 1.0)], words, lambda _: (own, False), per_rank)

    def windows() -> Iterator[Comparison]:
        frames = [loader.dataset[at] for at in next(sampler.windows())]
        while frames:
            yield window_of(frames)
            frames = frames[: len(frames) // 2]

    return Verifier("MACE", potential, ranks).check(windows(), way)
