"""The command line: MACE's own, with a few more flags."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import NoReturn

from ..patches import replaced
from ..runs import signals
from . import flags, patches


def main(argv: list[str]) -> int:
    """Run `mace_run_train` with these arguments."""
    statuses: list[int] = []
    # MACE reads sys.argv twice: to parse it, and to warn of flags that it will drop.
    with signals.handled(_exit), replaced(sys, "argv", ["accum mace", *argv]):
        patches.check()
        parser = flags.add_to(patches.PARSER.original()())
        with (
            patches.PARSER.replace(lambda: parser),
            patches.RUN.wrap(lambda *given: statuses.append(_run(*given))),
        ):
            patches.MAIN.original()()
    return max(statuses)


def _exit(number: int) -> NoReturn:
    """Before and after the training there is nothing to save."""
    raise SystemExit(signals.exit_status(number))


def _run(stock_run: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> int:
    from .session import Session

    ours = flags.Flags.take(args)
    ours.check(args)
    return Session(args, ours).run(stock_run)
