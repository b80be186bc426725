"""The command line: MACE's own, with two more flags."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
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
        type=lambda text: text if text == "auto" else _count(text, "an integer >= 1, or auto"),
        metavar="N|auto",
        help="run each batch in pieces of whole frames with at most N atoms (one frame at least); "
        "auto finds N from out-of-memory errors",
    )
    group.add_argument(
        "--acc_freq",
        type=_count,
        default=1,
        metavar="K",
        help="train as with K times the --batch_size, in the memory of one --batch_size",
    )
    return parser


def _count(text: str, must: str = "an integer >= 1") -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it is {text!r}, but it must be {must}")
    return int(text)


def _run(stock_run: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    max_atoms, acc_freq = vars(args).pop("max_atoms"), vars(args).pop("acc_freq")
    if max_atoms is None and acc_freq == 1:
        return stock_run(args)
    if args.lbfgs:
        raise ConfigError(
            "--lbfgs cannot be used with --max_atoms or --acc_freq, because L-BFGS makes its own passes. It "
            "already sums over the whole training set, so drop these flags and lower --batch_size instead."
        )
    internals.require_seams("")
    internals.warn_if_untested()
    with ExitStack() as undo:
        for place, replacement in _replacements(args, max_atoms).items():
            module, _, name = place.partition(":")
            owner = internals.module(module)
            undo.enter_context(patch.object(owner, name, partial(replacement, getattr(owner, name))))
        # MACE's loader then makes the joined batch, so its order and its remainder are stock's.
        args.batch_size *= acc_freq
        return stock_run(args)


def _replacements(args: argparse.Namespace, max_atoms: int | str | None) -> dict[str, Callable[..., Any]]:
    """What stands in for each function of MACE that runs a model. Each is first given the original."""
    from . import evaluation, training
    from .pieces import Cutter

    cutter = Cutter(max_atoms)
    # Without a number of atoms, the batch sizes that were asked for say what fits.
    in_training = math.inf if isinstance(max_atoms, int) else args.batch_size
    in_evaluation = max(in_training, args.valid_batch_size)
    in_labelling = args.batch_size if max_atoms is None else 1

    def evaluate(stock: Any, *rest: Any, **keywords: Any) -> Any:
        return evaluation.evaluate(stock, cutter, in_evaluation, *rest, **keywords)

    return {
        "tools:train": lambda stock, **keywords: training.train(stock, cutter, in_training, **keywords),
        "tools.train:evaluate": evaluate,
        "tools.tables_utils:evaluate": evaluate,
        "cli.visualise_train:model_inference": lambda stock, *rest, **keywords: evaluation.model_inference(
            stock, cutter, in_evaluation, *rest, **keywords
        ),
        "cli.run_train:apply_pseudolabels_to_pt_head_configs": lambda stock, **keywords: stock(
            **{**keywords, "batch_size": in_labelling}
        ),
    }
