"""What a batch weighs when `training_step` does not say."""

from __future__ import annotations

from typing import Any

import torch.distributed
from lightning.pytorch.utilities.data import _extract_batch_size

from .. import UsageError

_FIX = 'Return {"loss": loss, "weight": n} from training_step, where the loss is a mean over n things.'


class BatchSizes:
    """A batch weighs its size, which `self.log` too takes from the first axis of the batch's tensors.

    If those axes differ, any of them may be the one that the loss is a mean over. That is harmless only
    while all the window's batches, on all ranks, have the same ones.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.seen: list[list[int]] = []
        """The first axes of each batch that was weighed in the open window, without repeats."""

    def weigh(self, batch: Any) -> int:
        axes = [size for size in _extract_batch_size(batch) if size is not None]
        if not axes and self._trainer.accumulate_grad_batches * self._trainer.world_size > 1:
            raise UsageError(
                f"The batch is a {type(batch).__name__} that shows no tensor, so its size is unknown. {_FIX}"
            )
        if axes not in self.seen:
            self.seen.append(axes)
        return max(axes, default=1)

    def check(self) -> None:
        """Refuse a window whose weights are in doubt. Every rank calls it, before the update."""
        seen = self.seen
        if self._trainer.world_size > 1:
            if not self._in_doubt_anywhere():
                return
            everyone = [seen] * self._trainer.world_size
            torch.distributed.all_gather_object(everyone, seen)
            seen = [axes for theirs in everyone for axes in theirs]
        if pair := _doubtful_pair(seen):
            raise UsageError(
                f"The tensors of one batch have the lengths {pair[0]}, and those of another {pair[1]}, so it "
                f"is unclear how much each batch should count. No weight has changed. {_FIX}"
            )

    def _in_doubt_anywhere(self) -> bool:
        """Whether `_doubtful_pair` may find one, by a collective of five numbers."""
        unclear = any(len(set(axes)) > 1 for axes in self.seen)
        counts = [len(axes) for axes in self.seen]
        marks = [hash(tuple(axes)) % 2**60 for axes in self.seen]
        ends = [max((sign * n for n in ns), default=-(2**60)) for ns in (counts, marks) for sign in (1, -1)]
        figures = torch.tensor([unclear, *ends], device=self._trainer.strategy.root_device)
        torch.distributed.all_reduce(figures, torch.distributed.ReduceOp.MAX)
        unclear, most, fewest, highest, lowest = figures.tolist()
        return bool(most > -fewest or (unclear and highest > -lowest))


def _doubtful_pair(seen: list[list[int]]) -> tuple[list[int], list[int]] | None:
    """Batches with different numbers of tensors are in doubt too: they may be lists of samples."""
    for axes in seen[1:]:
        if axes != seen[0] and (len(axes) != len(seen[0]) or len(set(axes)) > 1 or len(set(seen[0])) > 1):
            return seen[0], axes
    return None
