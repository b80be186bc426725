"""Optimizers that wrap others, as Lookahead does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def within(optimizer: Any, kind: type) -> list[Any]:
    """`optimizer`, and every optimizer of this `kind` that it holds, outermost first."""
    found = [optimizer]
    for holder in found:
        for value in getattr(holder, "__dict__", {}).values():
            for item in value if type(value) in (list, tuple) else [value]:
                if isinstance(item, kind) and not any(item is known for known in found):
                    found.append(item)
    return found


def holders(optimizer: Any, kind: type, params: Callable[[Any], list[Any]]) -> list[Any]:
    """Those that really hold the rates: the innermost, if all of `optimizer`'s parameters are theirs."""
    inner = [o for o in within(optimizer, kind) if isinstance(o, kind) and len(within(o, kind)) == 1]
    if not isinstance(optimizer, kind):
        return inner
    theirs = {id(param) for o in inner for param in params(o)}
    return inner if theirs == set(map(id, params(optimizer))) else [optimizer]
