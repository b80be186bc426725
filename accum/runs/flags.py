"""The flags and values that the commands of several trainers share."""

from __future__ import annotations

import argparse


def max_atoms(text: str) -> int | str:
    word = text.lower()
    return word if word in ("auto", "none") else count(text, "an integer >= 1, auto or none")


def count(text: str, must: str = "an integer >= 1") -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it is {text!r}, but it must be {must}")
    return int(text)


def add_max_atoms(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """For a command that runs a model and does not train it."""
    parser.add_argument_group("accum").add_argument(
        "--max_atoms",
        type=max_atoms,
        default="auto",
        metavar="N|auto|none",
        help="hold the inner tensors of at most N atoms at a time; auto measures what fits, within "
        "ACCUM_MAX_MEMORY if that is set",
    )
    return parser


def take_max_atoms(flags: argparse.Namespace) -> int | str | None:
    """Out of `flags`, which are then the trainer's own. None is no limit."""
    given = vars(flags).pop("max_atoms")
    return None if given == "none" else given
