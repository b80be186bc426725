"""Notices what others do to PyTorch's gradients."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter, is_
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..base import Grads, Scalar

_VERSION = attrgetter("_version")
_SEEN = "_accum_seen"
unnoticed = torch._C.DisableTorchFunctionSubclass
"""The context for accum's own use of the gradients."""


class Untouched(torch.Tensor):  # type: ignore[misc]
    """A gradient that nobody but autograd has used. At its first use it is a plain tensor again, and copied.

    An edit through `.data`, NumPy or a collective bumps no version. But each must start from this object,
    so only a gradient that somebody has used needs comparing.
    """

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for grad in tree_leaves((args, kwargs)):
            if type(grad) is cls:
                grad.__class__ = torch.Tensor
                getattr(grad, _SEEN).append([grad, _bits(grad).clone()])
                delattr(grad, _SEEN)
        with unnoticed():
            return function(*args, **(kwargs or {}))


def _bits(grad: torch.Tensor) -> torch.Tensor:
    """In which a NaN equals itself."""
    return grad.detach().view(torch.int64 if grad.element_size() == 8 else torch.int32)


class TorchWatch:
    """A backward pass or most other changes in place bump a gradient's version. `Untouched` has the rest."""

    def __init__(self, params: list[torch.Tensor]) -> None:
        self._waiting = params
        self._params: list[torch.Tensor] = []
        self._grads: list[torch.Tensor] = []
        self._seen: list[list[torch.Tensor]] = []  # a gradient that was used, and its bits at the mark
        self._changed: Any = 0.0
        self.mark()

    def __del__(self) -> None:
        for grad in self._grads:
            if type(grad) is Untouched and vars(grad)[_SEEN] is self._seen:
                grad.__class__ = torch.Tensor
                delattr(grad, _SEEN)

    def lend(self) -> None:
        for grad, before in self._seen:
            same_form = grad.shape == before.shape and grad.element_size() == before.element_size()
            differs = (_bits(grad) != before).any().to(self._grads[0].device) if same_form else 1.0
            self._changed = differs + self._changed

    def mark(self) -> None:
        with unnoticed():
            if self._waiting:
                self._adopt()
            self._versions = sum(map(_VERSION, self._grads))
        for pair in self._seen:
            pair[1] = _bits(pair[0]).clone()

    def _adopt(self) -> None:
        waiting, self._waiting = self._waiting, []
        for param in waiting:
            if (grad := param.grad) is None:
                self._waiting.append(param)
                continue
            self._params.append(param)
            self._grads.append(grad)
            if type(grad) in (torch.Tensor, Untouched) and not grad.is_sparse:
                grad.__class__, vars(grad)[_SEEN] = Untouched, self._seen

    def intact(self) -> bool:
        with unnoticed():
            return (
                sum(map(_VERSION, self._grads)) == self._versions
                and (not self._grads or self._params[0].grad is self._grads[0])
                and not [1 for param in self._waiting if param.grad is not None]
            )

    def drift(self, grads: Grads) -> Scalar:
        if not (all(map(is_, [p.grad for p in self._params], self._grads)) and self.intact()):
            return 1.0
        self.lend()
        return self._changed if isinstance(self._changed, float) else self._changed.double()
