"""The command line: MACE's own, with two more flags."""

from __future__ import annotations

import argparse
import math
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any
from unittest.mock import patch

from .. import ConfigError
from . import internals


def main(argv: list[str]) -> int:
    """Run `mace_run_train` with these arguments."""
    internals.require_installed()
    internals.require_seams("cli.run_train:main", "cli.run_train:run", "tools:build_default_arg_parser")
    tools, script = internals.module("tools"), internals.module("cli.run_train")
    # MACE reads sys.argv twice: to parse it, and to warn of flags that it will drop.
    with patch.object(sys, "argv", ["accum mace", *argv]):
        parser = _with_our_flags(tools.build_default_arg_parser())
        with (
            patch.object(tools, "build_default_arg_parser", lambda: parser),
            patch.object(script, "run", partial(_run, script.run)),
        ):
            script.main()
    return 0


def _with_our_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("accum")
    group.add_argument(
        "--max_atoms",
        type=_max_atoms,
        metavar="N|auto|none",
        help="hold the inner tensors of at most N atoms at a time, cutting a batch or a frame to do so; "
        "auto, the default, measures what fits",
    )
    group.add_argument(
        "--acc_freq",
        type=_count,
        default=1,
        metavar="K",
        help="train as with K times the --batch_size, in the memory of one --batch_size",
    )
    return parser


def _max_atoms(text: str) -> int | str:
    word = text.lower()
    return word if word in ("auto", "none") else _count(text, "an integer >= 1, auto or none")


def _count(text: str, must: str = "an integer >= 1") -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it is {text!r}, but it must be {must}")
    return int(text)


def _run(stock_run: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    max_atoms, acc_freq = vars(args).pop("max_atoms"), vars(args).pop("acc_freq")
    if max_atoms is None and acc_freq == 1 and not args.lbfgs and (moved := internals.moved("")):
        warnings.warn(f"{moved} Until then, this run is MACE's own, with no limit of memory.", stacklevel=2)
        max_atoms = "none"
    max_atoms = max_atoms or ("none" if args.lbfgs else "auto")
    if max_atoms == "none" and acc_freq == 1:
        return stock_run(args)
    if args.lbfgs:
        raise ConfigError(
            "--lbfgs cannot be used with --max_atoms or --acc_freq, because L-BFGS makes its own passes. It "
            "already sums over the whole training set, so drop these flags and lower --batch_size instead."
        )
    internals.require_seams("")
    internals.warn_if_untested()
    replacements = _replacements(args, None if max_atoms == "none" else max_atoms, acc_freq)
    with ExitStack() as undo:
        for place, replacement in replacements.items():
            module, _, name = place.partition(":")
            owner = internals.module(module)
            undo.enter_context(patch.object(owner, name, partial(replacement, getattr(owner, name))))
        return stock_run(args)


def _replacements(
    args: argparse.Namespace, max_atoms: int | str | None, acc_freq: int
) -> dict[str, Callable[..., Any]]:
    """What stands in for each function of MACE that runs a model. Each is first given the original."""
    from . import evaluation, training
    from .pieces import Passes

    # Without a number of atoms, a window takes the memory of one of its batches at most.
    max_frames = math.inf if isinstance(max_atoms, int) else args.batch_size

    def train(stock: Any, **keywords: Any) -> None:
        passes = Passes(keywords["model"], "training", max_atoms, max_frames, args.num_workers)
        training.train(stock, passes, acc_freq, **keywords)

    @lru_cache(maxsize=1)
    def passes_of(model: Any) -> Passes:
        return Passes(model, "evaluating", max_atoms, math.inf, args.num_workers)

    evaluators = (
        "tools.train:evaluate",
        "tools.tables_utils:evaluate",
        "cli.visualise_train:model_inference",
        "tools.multihead_tools:generate_pseudolabels_for_configs",
        "data:estimate_e0s_from_foundation",
    )
    return {"tools:train": train, **dict.fromkeys(evaluators, partial(evaluation.in_pieces, passes_of))}
