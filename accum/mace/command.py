"""The command line: MACE's own, with a few more flags."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import NoReturn
from unittest.mock import patch

from ..runs import signals
from . import flags, internals


def main(argv: list[str]) -> int:
    """Run `mace_run_train` with these arguments."""
    with signals.handled(_exit):
        internals.require_installed()
        internals.require_seams("cli.run_train:main", "cli.run_train:run", "tools:build_default_arg_parser")
        tools, script, statuses = internals.module("tools"), internals.module("cli.run_train"), list[int]()
        # MACE reads sys.argv twice: to parse it, and to warn of flags that it will drop.
        with patch.object(sys, "argv", ["accum mace", *argv]):
            parser = flags.add_to(tools.build_default_arg_parser())
            run = partial(_run, script.run)
            with (
                patch.object(tools, "build_default_arg_parser", lambda: parser),
                patch.object(script, "run", lambda args: statuses.append(run(args))),
            ):
                script.main()
    return max(statuses)


def _exit(number: int) -> NoReturn:
    """Before and after the training there is nothing to save."""
    raise SystemExit(signals.exit_status(number))


def _run(stock_run: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> int:
    ours = flags.Flags.take(args)
    if not ours.asked and (moved := internals.moved("")):
        warnings.warn(f"{moved} Until then, this run is MACE's own, with no limit of memory.", stacklevel=2)
        stock_run(args)
        return 0
    internals.require_seams("")
    ours.check(args)
    internals.warn_if_untested()
    from .session import Session

    return Session(args, ours).run(stock_run)
