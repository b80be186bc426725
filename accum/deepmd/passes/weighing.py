"""Decides what each batch weighs in its window, as `training.accum.weight` asks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ... import ConfigError
from ..data.batch import LoadedBatch, is_tensor, stack
from ..data.terms import count_atoms
from ..input.settings import Settings
from ..trainers import Trainer


class Weighed(NamedTuple):
    """A batch with its weights. If it merges several like batches, the weights are those of each one."""

    batch: LoadedBatch
    weight: float = 1.0
    atom_weight: float = 1.0
    """The weight of the errors that average over atoms."""
    factor: float = 1.0
    """The factor by which the whole loss is multiplied."""


def can_join(first: LoadedBatch, other: LoadedBatch) -> bool:
    """Whether one batch can stand for both. A cell is the model's concern, and no loss reads it."""
    inputs = [{k for k, v in batch.inputs.items() if is_tensor(v) and k != "box"} for batch in (first, other)]
    return first.task == other.task and inputs[0] == inputs[1] and first.found == other.found


class Weigher:
    """Gives the batches of a window their weights, and joins those whose loss must see them all at once."""

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._trainer, self._weight = trainer, settings.weight_in_effect
        terms = {task: trainer.compute.terms(task) for task in trainer.tasks}
        self.as_one = {
            task
            for task in trainer.tasks
            if self._weight == "frames" or (self._weight == "auto" and not terms[task].is_a_mean)
        }
        """The tasks whose batches count as one batch of all their frames."""
        self.joined = {task for task in self.as_one if terms[task].only_whole}
        """The tasks for which that takes a real batch, since the loss is no sum of terms that accum knows."""
        self.merges = {task for task in trainer.tasks if terms[task].is_a_mean and not terms[task].only_whole}
        """The tasks whose loss on like batches together is the mean of its losses on each."""
        for name, is_set in {
            'nonfinite: "drop"': settings.nonfinite == "drop",
            "noise_scale": settings.noise_scale,
            'data_order "stock" on several ranks': settings.data_order == "stock" and trainer.ranks > 1,
            f"zero_stage {trainer.zero_stage}": trainer.zero_stage >= 2,
        }.items():
            if is_set and self.joined:
                raise self._refusal(f"which cannot be combined with {name}. Drop that")

    def _refusal(self, why: str) -> ConfigError:
        return ConfigError(
            f'With this loss, "weight": "{self._weight}" makes one batch of each window, {why}, or set '
            'training.accum.weight to "equal", which averages the losses of the batches.'
        )

    def weigh(self, batches: Sequence[LoadedBatch]) -> list[Weighed]:
        """Weigh this rank's batches of a window. Every rank calls it."""
        weighed = [self.alone(batch) for batch in batches if batch.task not in self.joined]
        if self.as_one - self.joined:
            weighed = self._by_frames(weighed)
        for task in (task for task in self._trainer.tasks if task in self.joined):
            if own := [batch for batch in batches if batch.task == task]:
                weight = sum(self.alone(batch).weight for batch in own)
                weighed.append(Weighed(self.join(own), weight, weight))
        return weighed

    def alone(self, batch: LoadedBatch) -> Weighed:
        """Weigh a batch without regard to the others in its window."""
        frames = batch.frames / batch.merged
        weight = {"equal": 1.0, "auto": batch.relative_size, "frames": frames}[self._weight]
        return Weighed(batch, weight, weight)

    def join(self, batches: Sequence[LoadedBatch]) -> LoadedBatch:
        """Return one batch of all their frames."""
        first, trainer = batches[0], self._trainer
        for other in batches:
            paths = " and ".join(batch.source[0].path for batch in (first, other) if batch.source)
            if not can_join(first, other):
                raise self._refusal(
                    f"but {paths or 'two systems'} differ in their arrays. Give them the same"
                )
            if not (
                first.is_ragged or first.width == other.width or trainer.compute.terms(first.task).masked
            ):
                raise self._refusal(f"but this loss cannot take frames of two sizes ({paths}). Use one size")
        shapes = {(batch.width, batch.inputs.get("box") is None) for batch in batches}
        return first._replace(
            inputs=stack(trainer.framework, [batch.inputs for batch in batches]),
            labels=stack(trainer.framework, [batch.labels for batch in batches]),
            source=tuple(frame for batch in batches for frame in batch.source),
            graphs=tuple(g for batch in batches for g in batch.graphs) * all(b.graphs for b in batches),
            members=tuple(batches) * (len(shapes) > 1 and not first.is_ragged),
        )

    def _atoms(self, batches: Sequence[LoadedBatch]) -> list[int]:
        """Count the atoms that each batch's per-atom terms average over, in one read from the device."""
        framework, compute = self._trainer.framework, self._trainer.compute
        types = [batch.inputs["atype"].reshape([-1]) for batch in batches]
        flat = framework.numpy(framework.concat(types)) if batches else np.zeros(0)
        parts = np.split(flat, np.cumsum([math.prod(each.shape) for each in types], dtype=int))
        return [
            count_atoms(part, compute.terms(batch.task), compute.excluded_types(batch.task))
            for batch, part in zip(batches, parts, strict=False)
        ]

    def _by_frames(self, weighed: list[Weighed]) -> list[Weighed]:
        """Divide each task's weight in the window among its batches, as one batch of them all would."""
        trainer, compute = self._trainer, self._trainer.compute
        atoms, totals = self._atoms([each.batch for each in weighed]), np.zeros((len(trainer.tasks), 3))
        for (batch, weight, _, _), own in zip(weighed, atoms, strict=True):
            if not batch.part.place:  # one that ranks share counts once
                totals[trainer.tasks.index(batch.task)] += batch.frames, own, weight * batch.merged
        totals, result = np.sum(trainer.framework.gather(totals), axis=0), []
        for each, own in zip(weighed, atoms, strict=True):
            if each.batch.task not in self.as_one:
                result.append(each)
                continue
            batch, terms = each.batch.copy(), compute.terms(each.batch.task)
            all_frames, all_atoms, all_weight = totals[trainer.tasks.index(batch.task)].tolist()
            per_atom = own * all_frames / (all_atoms * batch.frames) if all_atoms else 1.0
            frames = batch.frames / batch.merged
            for name, factor in terms.factors(per_atom, all_frames / frames).items():
                if name in batch.labels and factor != 1:
                    batch.labels[name] = compute.scaled_flag(batch.labels[name], factor)
            weight = frames * (all_weight / all_frames)
            result.append(
                Weighed(batch, weight, weight * per_atom, all_frames / frames if terms.all_summed else 1.0)
            )
        return result
