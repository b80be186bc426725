"""One owner of the update: while an accumulator holds an optimizer, nobody else steps or clears it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from .backends.base import Backend
from .errors import ConfigError, UsageError

_MARK = "_accum_claim"


def _required_arguments(method: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(method).parameters.values()
    except (TypeError, ValueError):
        return []
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [
        p.name for p in parameters if p.default is p.empty and p.kind not in variadic and p.name != "self"
    ]


def check_steppable(optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
    """Refuse what cannot be advanced by a plain `step()`."""
    for optimizer in optimizers:
        needs = _required_arguments(type(optimizer).step)
        if needs or getattr(optimizer, "hessian_approx", False):
            raise ConfigError(
                f"{type(optimizer).__name__}.step() needs a {(needs or ['closure'])[0]}, and a window cannot "
                "be run again. Use an optimizer that works from the gradient alone, such as AdamW."
            )
    for scheduler in schedulers:
        if not callable(getattr(scheduler, "step", None)):
            raise ConfigError(f"scheduler is {scheduler!r}; pass an object with a step() method.")
        if needs := _required_arguments(scheduler.step):
            raise ConfigError(
                f"{type(scheduler).__name__}.step() needs `{needs[0]}`, which accum cannot supply. Leave "
                "`scheduler` out and step it yourself with the metric, after validation or in on_update."
            )


class Claim:
    """An accumulator's hold on its optimizers."""

    def __init__(
        self, backend: Backend, window_open: Callable[[], bool], on_lost: Callable[[], None]
    ) -> None:
        self.may_step = False
        self.may_clear = False
        self._backend = backend
        self._window_open = window_open
        self._on_lost = on_lost
        self._replaced: list[tuple[Any, str, Any, Any]] = []

    def __deepcopy__(self, memo: object) -> None:
        """A copy of the optimizer belongs to nobody."""

    def _rivals(self) -> set[Claim]:
        return {vars(o).get(_MARK) for o in self._backend.guarded} - {None}

    def check_available(self) -> None:
        if any(rival._window_open() for rival in self._rivals()):
            raise UsageError(
                "Another Accumulator holds this optimizer and has an open window. "
                "Call its flush() or discard() first."
            )

    def take(self) -> None:
        for rival in self._rivals():
            rival._on_lost()
        for optimizer in self._backend.guarded:
            vars(optimizer)[_MARK] = self
            for name in self._backend.step_methods:
                self._guard(optimizer, name, self._check_step)
            for name in self._backend.clear_methods:
                self._guard(optimizer, name, self._check_clear)

    def release(self) -> None:
        self.may_step = self.may_clear = True  # for a guard that someone has wrapped in the meantime
        for optimizer, name, guard, own in self._replaced:
            vars(optimizer).pop(_MARK, None)
            if vars(optimizer).get(name) is guard:
                del vars(optimizer)[name]
                if own is not None:
                    vars(optimizer)[name] = own
        self._replaced.clear()

    def _check_step(self, name: str) -> None:
        if not self.may_step:
            raise UsageError(
                f"optimizer.{name}() was called while an Accumulator owns the update, which would apply it "
                "twice. Remove that call (a wrapper or scaler.step() may be making it), or call acc.close()."
            )

    def _check_clear(self, name: str) -> None:
        if not self.may_clear and self._window_open():
            raise UsageError(
                f"optimizer.{name}() would wipe the open window. accum clears after each update, so remove "
                "the call; for validation use `with acc.paused():`, and to drop the window acc.discard()."
            )

    def _guard(self, optimizer: Any, name: str, check: Callable[[str], None]) -> None:
        if not hasattr(type(optimizer), name):
            return
        own = vars(optimizer).get(name)  # PyTorch's schedulers put a wrapper here

        @functools.wraps(own or getattr(type(optimizer), name))
        def guarded(this: Any, *args: Any, **kwargs: Any) -> Any:
            if this is optimizer:
                check(name)
                if own is not None:
                    return own(*args, **kwargs)
            return getattr(type(this), name)(this, *args, **kwargs)

        # Bound, because a scheduler that is built later unwraps `step.__func__`.
        guard = vars(optimizer)[name] = MethodType(guarded, optimizer)
        self._replaced.append((optimizer, name, guard, own))
