"""The dargs schema of the accumulator's settings."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from dargs import Argument
from dargs.dargs import ArgumentError

from .errors import ConfigError

POLICIES = ("auto", "raise", "skip", "drop")


def is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_positive(value: Any) -> bool:
    return _is_number(value) and 0 < value < math.inf


def key(name: str, types: Any, default: Any, valid: Callable[[Any], bool], must: str, doc: str) -> Argument:
    """An optional key whose value must pass `valid`; `must` finishes the sentence "it must be ..."."""
    return Argument(
        name,
        types,
        optional=True,
        default=default,
        extra_check=lambda value: (
            (isinstance(types, list) and type(None) in types) if value is None else valid(value)
        ),
        extra_check_errmsg=f"it must be {must}",
        doc=doc,
    )


def arguments() -> list[Argument]:
    """The keys of `Accumulator.from_config`. Nest them with `Argument(name, dict, arguments())`."""
    number, flag = [int, float, type(None)], "true or false"
    return [
        key("acc_freq", [int, type(None)], None, is_count, "an integer >= 1",
            "Micro-steps a window on this rank. 1 if neither it nor `budget` is given."),
        key("budget", number, None, _is_positive, "a finite number > 0",
            "Close the window once this rank's weight reaches it."),
        key("lr_scale", [int, float], 1.0, _is_positive, "a finite number > 0",
            "Multiplies the rate that each update uses. The schedule does not see it."),
        key("max_grad_norm", number, None, lambda v: _is_number(v) and v >= 0, "a number >= 0 (0: no clip)",
            "Clip the global norm of the accumulated gradient to this, once an update."),
        key("nonfinite", str, "auto", POLICIES.__contains__, "one of " + ", ".join(map(repr, POLICIES)),
            "On NaN or infinity: `raise`, `skip` the window, or `drop` the micro-step whose loss it is. "
            "`auto` skips with a loss scaler and raises without."),
        key("max_size", [int, float, str, type(None)], "auto", lambda v: v == "auto" or _is_positive(v),
            'a finite number > 0, "auto", or None for no limit',
            "The most that the sizes of one pass of `backward_split` or `forward_split` add up to. "
            "`auto` is what fits."),
        key("overlap", bool, False, lambda _: True, flag,
            "Let DDP's reducer and its hooks run during the closing backward."),
        key("noise_scale", bool, False, lambda _: True, flag,
            "Estimate the gradient noise scale."),
    ]  # fmt: skip


def nearest(name: str, known: Iterable[str], cutoff: float = 0.0) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)), None)


def unknown_key(name: str, value: object, known: Iterable[str], prefix: str = "") -> ConfigError:
    shown = repr(value) if len(repr(value)) < 60 else repr(value)[:57] + "..."
    return ConfigError(
        f"Unknown key {prefix + name!r} (value {shown}). Did you mean {nearest(name, known)!r}?"
    )


def check(mapping: Mapping[str, Any], schema: Sequence[Argument], prefix: str = "") -> dict[str, Any]:
    """`mapping` with its defaults filled in. Keys that begin with `_` are comments, as in DeePMD-kit."""
    if not isinstance(mapping, Mapping):
        raise ConfigError(f"{prefix.rstrip('.') or 'The settings'} must be a mapping, not {mapping!r}.")
    by_name = {argument.name: argument for argument in schema}
    given = {}
    for name, raw in mapping.items():
        if str(name).startswith("_"):
            continue
        if name not in by_name:
            raise unknown_key(str(name), raw, by_name, prefix)
        given[name] = raw.item() if isinstance(raw, np.generic) else raw
        try:
            by_name[name].check({name: given[name]})
        except ArgumentError:
            raise ConfigError(f"{prefix}{name} is {raw!r}, but {by_name[name].extra_check_errmsg}.") from None
    return {name: given.get(name, argument.default) for name, argument in by_name.items()}
