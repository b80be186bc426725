"""One owner of the update: while an accumulator holds an optimizer, nobody else steps or clears it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from .backends.base import Optimizers
from .errors import ConfigError, UsageError
from .lifecycle import Call, Lifecycle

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
        needs = _required_arguments(getattr(type(optimizer), "step", optimizer.step))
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


def _unguarded_state(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's schedulers save all their attributes, and the guards are among them."""
    state = type(scheduler).state_dict(scheduler, *args, **kwargs)
    for name in ("step", "state_dict"):
        if isinstance(state, dict) and isinstance(state.get(name), MethodType):
            state = {key: value for key, value in state.items() if key != name}
    return state


_unguarded_state.__name__ = "state_dict"  # a bound method is pickled by this name


class Claim:
    """An accumulator's hold on its optimizers and schedulers. Its lifecycle says when they may be called."""

    def __init__(self, optimizers: Optimizers, lifecycle: Lifecycle, on_lost: Callable[[], None]) -> None:
        self._optimizers = optimizers
        self._lifecycle = lifecycle
        self._on_lost = on_lost
        self._undo: list[Callable[[], object]] = []

    def __deepcopy__(self, memo: object) -> None:
        """A copy of the optimizer belongs to nobody."""

    def _rivals(self) -> set[Claim]:
        return {vars(o).get(_MARK) for o in self._optimizers.guarded} - {None}

    def check_available(self) -> None:
        if not all(rival._lifecycle.may_be_taken_over for rival in self._rivals()):
            raise UsageError(
                "Another Accumulator holds this optimizer and has an open window. "
                "Call its flush() or discard() first."
            )

    def take(self, schedulers: Sequence[Any]) -> None:
        for rival in self._rivals():
            rival._on_lost()
        optimizers = self._optimizers
        for optimizer in optimizers.guarded:
            self._put(optimizer, _MARK, self)
            if unhook := optimizers.before_step(optimizer, self._check("step", "optimizer.step()")):
                self._undo.append(unhook)
            for name in () if unhook else optimizers.step_methods:
                self._guard(optimizer, name, self._check("step", f"optimizer.{name}()"))
            for name in optimizers.clear_methods:  # neither framework has a hook for these
                self._guard(optimizer, name, self._check("clear", f"optimizer.{name}()"))
        for scheduler in filter(lambda s: hasattr(s, "__dict__"), schedulers):
            self._guard(scheduler, "step", self._check("schedule", "scheduler.step()"))
            if hasattr(type(scheduler), "state_dict"):
                self._put(scheduler, "state_dict", MethodType(_unguarded_state, scheduler))

    def release(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _check(self, call: Call, spelled: str) -> Callable[[], object]:
        return functools.partial(self._lifecycle.check, call, spelled)

    def _put(self, owner: Any, name: str, value: object) -> None:
        own = vars(owner).get(name)  # PyTorch's schedulers put a wrapper on `step`
        vars(owner)[name] = value

        def undo() -> None:
            if vars(owner).get(name) is value:  # else someone has wrapped it, and it lets all calls pass
                del vars(owner)[name]
                if own is not None:
                    vars(owner)[name] = own

        self._undo.append(undo)

    def _guard(self, owner: Any, name: str, check: Callable[[], object]) -> None:
        own = vars(owner).get(name)
        if own is None and not hasattr(type(owner), name):
            return

        @functools.wraps(own or getattr(type(owner), name))
        def guarded(this: Any, *args: Any, **kwargs: Any) -> Any:
            if this is owner:
                check()
                if own is not None:
                    return own(*args, **kwargs)
            return getattr(type(this), name)(this, *args, **kwargs)

        # Bound, because a scheduler that is built later unwraps `step.__func__`.
        self._put(owner, name, MethodType(guarded, owner))
