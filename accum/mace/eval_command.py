"""`accum mace-eval`: MACE's own `mace_eval_configs`, with its model in passes that fit."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from .. import ConfigError
from ..patches import replaced
from ..runs import flags, progress, signals
from . import patches

# The model's outputs that are large or rare, by the flag that has MACE write them.
_ON_REQUEST = {
    "compute_bec": "BEC",
    "return_contributions": "contributions",
    "return_descriptors": "node_feats",
    "return_node_energies": "node_energy",
    "return_magforces": "magforces",
}


def _parse(argv: list[str]) -> argparse.Namespace:
    ours = flags.add_max_atoms(argparse.ArgumentParser(add_help=False))
    names = {**vars(argparse), "ArgumentParser": partial(argparse.ArgumentParser, parents=[ours])}
    with (
        replaced(sys, "argv", ["accum mace-eval", *argv]),
        patches.EVAL_ARGPARSE.replace(SimpleNamespace(**names)),
    ):
        return patches.EVAL_PARSE.original()()


def _check_paths(args: argparse.Namespace) -> None:
    """MACE would find that it cannot write only after it has evaluated every frame."""
    paths = {"configs": args.configs, "model": args.model, "output": str(Path(args.output).parent)}
    for name, path in paths.items():
        if path != "-" and "@" not in path and not Path(path).exists():  # ASE reads `-` and `file@frames`
            raise ConfigError(f"--{name}: {path} does not exist. Paths are relative to {Path.cwd()}.")


def main(argv: list[str]) -> int:
    """Run `mace_eval_configs` with these arguments."""
    patches.check()
    from .evaluation import Evaluator, remembering_batches
    from .potential import LATENT

    args = _parse(argv)
    _check_paths(args)
    asked = [name for flag, name in _ON_REQUEST.items() if getattr(args, flag)]
    evaluator = Evaluator(
        flags.take_max_atoms(args),
        readers=0,
        wanted=("energy", "forces", "stress", *LATENT, *asked),
        say=partial(print, file=sys.stderr),
    )
    with (
        signals.quiet_interrupt(),
        remembering_batches(),
        patches.EVAL_OUTPUT.wrap(evaluator.run),
        patches.EVAL_BATCHES.wrap(lambda loader, **given: progress.bar("batch", loader(**given))),
    ):
        patches.EVAL_RUN.original()(args)
    return 0
