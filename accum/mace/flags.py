"""The flags that accum adds to MACE's, and how they combine with those."""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass, fields
from pathlib import Path

from .. import ConfigError
from ..runs.flags import count, max_atoms

_FILES = ("train_file", "valid_file", "test_file", "statistics_file", "pt_valid_file")


@dataclass(frozen=True)
class Flags:
    max_atoms: int | str | None
    """None if it was not given."""
    acc_freq: int
    global_batch_size: int | None
    resume: bool
    verify: bool

    @classmethod
    def take(cls, args: argparse.Namespace) -> Flags:
        """Out of `args`, which is then MACE's own."""
        return cls(**{field.name: vars(args).pop(field.name) for field in fields(cls)})

    def check(self, args: argparse.Namespace) -> None:
        own_loop = {**vars(self), "acc_freq": self.acc_freq > 1, "max_atoms": None}
        for name in (name for name, is_set in own_loop.items() if is_set and args.lbfgs):
            raise ConfigError(
                f"--lbfgs cannot be used with --{name}, because L-BFGS makes one update of the whole "
                "training set, in a loop of its own. Drop that flag; --max_atoms keeps it within memory."
            )
        if self.global_batch_size and self.acc_freq > 1:
            raise ConfigError("--global_batch_size takes the place of --acc_freq. Keep only one.")
        if args.data_aug_magmom and (self.resume or self.global_batch_size):
            raise ConfigError(
                "--data_aug_magmom draws its rotations as it reads, so no run can be repeated, as "
                "--resume and --global_batch_size need. Use --restart_latest and --batch_size."
            )
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        if ranks > 1 and "TORCHELASTIC_RUN_ID" in os.environ and not args.distributed:
            raise ConfigError(
                f"Each of the {ranks} ranks would train alone. Add --distributed --launcher torchrun."
            )
        for name in ("batch_size", "valid_batch_size", "eval_interval"):
            if getattr(args, name) < 1:
                raise ConfigError(f"--{name} is {getattr(args, name)}, but it must be an integer >= 1.")
        if not (args.train_file or args.heads):
            raise ConfigError("There is no data to train on. Give --train_file, or --heads.")
        for name in _FILES:
            path = getattr(args, name)
            if isinstance(path, str) and path and not (set(path) & set("*?[,") or os.path.exists(path)):
                raise ConfigError(f"--{name}: {path} does not exist. Paths are relative to {Path.cwd()}.")


def add_to(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("accum")
    group.add_argument(
        "--max_atoms",
        type=max_atoms,
        metavar="N|auto|none",
        help="hold the inner tensors of at most N atoms at a time, cutting a batch or a frame to do so; "
        "auto, the default, measures what fits",
    )
    group.add_argument(
        "--acc_freq",
        type=count,
        default=1,
        metavar="K",
        help="train as with K times the --batch_size, in the memory of one --batch_size",
    )
    group.add_argument(
        "--global_batch_size",
        type=count,
        metavar="N",
        help="frames an update over all ranks, in place of --batch_size and --acc_freq; the weights are the "
        "same on any number of ranks",
    )
    group.add_argument(
        "--resume",
        action="store_true",
        help="go on from the update at which the run stopped; if there is no run, start one",
    )
    group.add_argument(
        "--verify",
        action="store_true",
        help="check one update's passes against MACE's own, and write nothing",
    )
    return parser
