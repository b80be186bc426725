"""How accum reaches into DeePMD-kit: its log, checked attributes, and replacements that are undone."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .. import ConfigError

log = logging.getLogger("deepmd.accum")

TESTED_VERSION = "3.2.0"


def require(owner: Any, names: str, what: str) -> None:
    """Fail clearly if DeePMD-kit has moved something that accum relies on."""
    from deepmd import __version__

    if missing := [name for name in names.split() if not hasattr(owner, name)]:
        raise ConfigError(
            f"The {what} of DeePMD-kit {__version__} has no `{missing[0]}`, which accum relies on. "
            f"Install the tested version: pip install deepmd-kit=={TESTED_VERSION}"
        )


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give a module, a class or an object other attributes for a while."""
    with ExitStack() as undo:
        for name, value in attributes.items():
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield
