"""What each batch weighs in its window: the same as any other, or what it would in one batch of them all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ... import ConfigError
from ..data.batch import Batch, is_tensor, stack
from ..data.terms import count_atoms
from ..input.settings import Settings
from ..trainers import Trainer


class Weighed(NamedTuple):
    """The weights are those of each of the like batches that `batch` joins."""

    batch: Batch
    weight: float = 1.0
    atom_weight: float = 1.0
    """For the errors that average over atoms."""
    factor: float = 1.0
    """For the whole loss."""

    def some(self, start: int, stop: int) -> Weighed:
        return self._replace(batch=self.batch.some(start, stop))


def joins_windows(trainer: Trainer, settings: Settings) -> bool:
    """Whether `weight: "frames"` needs a real batch of all the frames, as a loss's terms are unknown."""
    if settings.weight != "frames" or not any(
        trainer.compute.terms(task).only_whole for task in trainer.tasks
    ):
        return False
    for name, is_set in {
        'nonfinite: "drop"': settings.nonfinite == "drop",
        "noise_scale": settings.noise_scale,
        'data_order "stock" on several ranks': settings.data_order == "stock" and trainer.ranks > 1,
        f"zero_stage {trainer.zero_stage}": trainer.zero_stage >= 2,
    }.items():
        if is_set:
            raise ConfigError(
                f'With this loss, "weight": "frames" makes one batch of each window, so it cannot be '
                f"combined with {name}. Drop one of the two."
            )
    return True


def can_join(first: Batch, other: Batch) -> bool:
    inputs = [{name for name, value in batch.inputs.items() if is_tensor(value)} for batch in (first, other)]
    return first.task == other.task and inputs[0] == inputs[1] and first.found == other.found


def joined(trainer: Trainer, batches: Sequence[Batch]) -> Batch:
    """One batch of all their frames, padded if need be."""
    for other in batches:
        if not can_join(batches[0], other):
            paths = " and ".join(batch.source[0].path for batch in (batches[0], other) if batch.source)
            raise ConfigError(
                f'With this loss, "weight": "frames" makes one batch of each window, but '
                f'{paths or "two systems"} differ in their labels or in being periodic. Use "equal".'
            )
    inputs = stack(trainer.framework, [batch.inputs for batch in batches])
    labels = stack(trainer.framework, [batch.labels for batch in batches])
    source = tuple(frame for batch in batches for frame in batch.source)
    return batches[0]._replace(inputs=inputs, labels=labels, source=source)


def _atoms(trainer: Trainer, batches: Sequence[Batch]) -> list[int]:
    """Those that each batch's per-atom terms average over, in one read from the device."""
    framework, types = trainer.framework, [batch.inputs["atype"] for batch in batches]
    flat = (
        framework.numpy(framework.concat([each.reshape([-1]) for each in types])) if batches else np.zeros(0)
    )
    parts = np.split(flat, np.cumsum([math.prod(each.shape) for each in types], dtype=int))
    return [
        count_atoms(part, trainer.compute.terms(batch.task), trainer.compute.excluded_types(batch.task))
        for batch, part in zip(batches, parts, strict=False)
    ]


def by_frames(trainer: Trainer, batches: Sequence[Batch]) -> list[Weighed]:
    """Every rank calls it, with its own batches."""
    tasks, atoms = trainer.tasks, _atoms(trainer, batches)
    totals = [0.0] * (2 * len(tasks))
    for batch, own in zip(batches, atoms, strict=True):
        if not batch.place:  # one that ranks share counts once
            totals[2 * tasks.index(batch.task)] += batch.frames
            totals[2 * tasks.index(batch.task) + 1] += own
    totals, weighed = np.sum(trainer.framework.gather(totals), axis=0).tolist(), []
    for batch, own in zip(batches, atoms, strict=True):
        all_frames, all_atoms = totals[2 * tasks.index(batch.task) :][:2]
        per_atom = own * all_frames / (all_atoms * batch.frames) if all_atoms else 1.0
        terms, frames, batch = trainer.compute.terms(batch.task), batch.frames / batch.joins, batch.copy()
        for name, factor in terms.factors(per_atom, all_frames / frames).items():
            if name in batch.labels and factor != 1:
                batch.labels[name] = trainer.compute.scaled_flag(batch.labels[name], factor)
        weighed.append(
            Weighed(batch, frames, frames * per_atom, all_frames / frames if terms.all_summed else 1.0)
        )
    return weighed
