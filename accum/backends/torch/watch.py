"""Notices what others do to PyTorch's gradients."""

from __future__ import annotations

from operator import attrgetter, is_

import torch

from ..base import Grads

_VERSION = attrgetter("_version")


class TorchWatch:
    """A backward pass or any other change in place bumps a gradient's version."""

    def __init__(self, params: list[torch.Tensor]) -> None:
        self._waiting = params
        self._params: list[torch.Tensor] = []
        self._grads: list[torch.Tensor] = []
        self.mark()

    def lend(self) -> None:
        """The versions tell everything."""

    def mark(self) -> None:
        if self._waiting:
            waiting, self._waiting = self._waiting, []
            for param in waiting:
                if (grad := param.grad) is None:
                    self._waiting.append(param)
                else:
                    self._params.append(param)
                    self._grads.append(grad)
        self._versions = sum(map(_VERSION, self._grads))

    def intact(self) -> bool:
        return (
            sum(map(_VERSION, self._grads)) == self._versions
            and (not self._grads or self._params[0].grad is self._grads[0])
            and not [1 for param in self._waiting if param.grad is not None]
        )

    def drift(self, grads: Grads) -> float:
        same = all(map(is_, grads, self._grads)) or all(map(is_, [p.grad for p in self._params], self._grads))
        return float(not (same and self.intact()))
