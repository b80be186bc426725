"""How accum reaches into DeePMD-kit: its log, checked attributes, and replacements that are undone."""

from __future__ import annotations

import importlib.metadata
import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .. import ConfigError

log = logging.getLogger("deepmd.accum")

TESTED_VERSIONS = ("3.1.3", "3.2.0")
POINTER = Path("checkpoint")
"""Names the newest checkpoint, for `dp freeze`."""


def installed_release() -> tuple[int, ...]:
    """DeePMD-kit's, without importing it. Empty if that is not known."""
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("deepmd-kit"))[:3]))
    except importlib.metadata.PackageNotFoundError:
        return ()


def check_release() -> None:
    # A build from a shallow clone calls itself 0.1.
    if (1,) <= (release := installed_release()) < (3, 1, 3):
        raise ConfigError(
            f"DeePMD-kit {'.'.join(map(str, release))} is too old: accum needs {TESTED_VERSIONS[0]} or "
            f"later. Install the tested version: pip install deepmd-kit=={TESTED_VERSIONS[-1]}"
        )


def require(owner: Any, names: str, what: str) -> None:
    """Fail clearly if DeePMD-kit has moved something that accum relies on."""
    from deepmd import __version__

    if missing := [name for name in names.split() if not hasattr(owner, name)]:
        raise ConfigError(
            f"The {what} of DeePMD-kit {__version__} has no `{missing[0]}`, which accum relies on. "
            f"Install the tested version: pip install deepmd-kit=={TESTED_VERSIONS[-1]}"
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
