"""Paddle's optimizers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from ...errors import ConfigError
from ..base import Tensor
from ..wrappers import holders, within

_KIND = paddle.optimizer.Optimizer
_PARAMS = itemgetter("params")


def _groups(optimizer: Any) -> list[dict[str, Any]]:
    groups = optimizer._param_groups
    return groups if groups and isinstance(groups[0], dict) else [{"params": groups or []}]


def _params(optimizer: Any) -> list[Tensor]:
    return [param for group in _groups(optimizer) for param in group["params"]]


class PaddleOptimizers:
    step_methods: tuple[str, ...] = ("step", "minimize")
    clear_methods: tuple[str, ...] = ("clear_grad", "clear_gradients")

    def __init__(self, optimizers: list[Any]) -> None:
        self.stepped: list[Any] = []
        self.guarded: list[Any] = []
        for optimizer in optimizers:
            # fleet's wrapper is no Optimizer, and its step() can reduce a second time.
            while "_inner_opt" in getattr(optimizer, "__dict__", ()):
                self.guarded.append(optimizer)
                optimizer = optimizer._inner_opt
            self.guarded += within(optimizer, _KIND)
            self.stepped.append(optimizer)
        self._by_stepped = [holders(optimizer, _KIND, _params) for optimizer in self.stepped]
        self._holders = [holder for found in self._by_stepped for holder in found]

    def check_kinds(self) -> None:
        for optimizer, found in zip(self.stepped, self._by_stepped, strict=True):
            if not found or not hasattr(optimizer, "step"):
                raise ConfigError(
                    f"The model is Paddle's but the optimizer is a {type(optimizer).__name__}; "
                    "pass a paddle.optimizer.Optimizer."
                )

    def refusals(self, clips: bool, schedulers: Sequence[Any]) -> Iterator[str]:
        for optimizer in self._holders:
            if clips and (optimizer._grad_clip or any(g.get("grad_clip") for g in _groups(optimizer))):
                yield "Both max_grad_norm and the optimizer's grad_clip are set; keep one of them."
        for scheduler in schedulers:
            if isinstance(scheduler, LRScheduler) and all(
                scheduler is not o._learning_rate for o in self._holders
            ):
                yield f"No optimizer reads the {type(scheduler).__name__}; make it the `learning_rate`."

    def before_step(self, optimizer: Any, check: Callable[[], object]) -> None:
        """Paddle's optimizers have no hooks."""

    def params(self) -> list[list[Tensor]]:
        return [[param for holder in found for param in _params(holder)] for found in self._by_stepped]

    def count_params(self) -> int:
        count = 0
        for optimizer in self._holders:  # this runs before each pass, so it spares the calls of `_groups`
            groups = optimizer._param_groups or ()
            count += (
                sum(map(len, map(_PARAMS, groups))) if groups and isinstance(groups[0], dict) else len(groups)
            )
        return count

    def rates(self) -> list[float]:
        # A group's `learning_rate` multiplies the optimizer's.
        return [float(o.get_lr() * g.get("learning_rate", 1.0)) for o in self._holders for g in _groups(o)]

    def settings(self) -> list[Any]:
        return [optimizer.get_lr() for optimizer in self._holders]

    def configure(self, settings: list[Any]) -> None:
        for optimizer, rate in zip(self._holders, settings, strict=True):
            if isinstance(optimizer._learning_rate, LRScheduler):
                optimizer._learning_rate.last_lr = rate
            else:
                optimizer.set_lr(rate)
