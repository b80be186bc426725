"""What DeePMD-kit's entry points load, in every process that imports one of its backends.

It adds the key `training.accum` to the schema. The rest of accum is imported, and hooks the trainers, only
when an input asks for it: one that `dp train` names, or any that passes through the schema with that key.
"""

from __future__ import annotations

import functools
import re
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from dargs import Argument
from deepmd.utils import argcheck

_ASKS = re.compile(rb"""\baccum["']?\s*:|\bacc_freq["']?\s*:\s*(?!1\b)\S""")
"""`acc_freq` alone gets a warning that `dp` does not accumulate."""


def _wake(_: object = None) -> bool:
    import_module("accum.deepmd")
    return True


def _with_key(stock_arguments: Any) -> Any:
    @functools.wraps(stock_arguments)
    def training_args(*args: Any, **kwargs: Any) -> Any:
        section = stock_arguments(*args, **kwargs)
        doc = "Gradient accumulation by accum, whose manual has the keys. It may be empty."
        if "accum" not in section.sub_fields:
            section.add_subfield(Argument("accum", dict, optional=True, extra_check=_wake, doc=doc))
        return section

    return training_args


def _names_such_an_input(word: str) -> bool:
    """`dp train` opens its log and its checkpoints before the schema sees the input, so that is too late."""
    with suppress(OSError):
        is_input = word.lower().endswith(("json", "yaml", "yml"))
        return is_input and bool(_ASKS.search(Path(word).read_bytes().replace(b"\0", b"")))
    return False


# accum/deepmd/patches.py declares this name, and checks it once an input asks for accum. Until then that
# table is not imported, and a DeePMD-kit that has moved the name must still work.
if hasattr(argcheck, "training_args"):
    argcheck.training_args = _with_key(argcheck.training_args)
if "train" in sys.argv and any(map(_names_such_an_input, sys.argv)):
    _wake()
