"""`accum`: `dp`'s command line and MACE's, with exact accumulation and within a budget of memory."""

from __future__ import annotations

import importlib.util
import sys

from . import AccumError, ConfigError, __version__
from .plan import memory
from .runs import launcher

HELP = """\
usage: accum (--pt | --pd | --pt-expt) COMMAND ...
       accum (mace | mace-eval) ARGS...

DeePMD-kit's dp and MACE's mace_run_train, with gradient accumulation that equals the large batch.

commands:
  train INPUT    train as dp does, with an exact training.acc_freq; takes all of dp train's flags,
                 and --resume, which goes on from the newest checkpoint if there is one
  verify INPUT   compare the accumulated gradient with that of one large batch, on your model and data
  plot RUN...    draw the errors and the accumulation log of some runs into one PNG
  mace ARGS...   train as mace_run_train does, with more flags: --max_atoms, --acc_freq,
                 --global_batch_size, --resume and --verify
  test, model-devi, change-bias, eval-desc, neighbor-stat
                 as dp does, in the memory that there is; each takes dp's flags and --max_atoms
  mace-eval ARGS...
                 as mace_eval_configs does, likewise
  freeze, compress, ...
                 passed on to dp

options:
  -h, --help     show this message; after a command, that command's flags
  --version      show the version

environment:
  ACCUM_MAX_MEMORY
                 the most memory that one rank may hold, such as 1300M or 20G
"""
_INFERENCE = ("test", "model-devi", "change-bias", "eval-desc", "neighbor-stat")


def _command(argv: list[str]) -> int | None:
    """Where the subcommand is."""
    words = (
        i for i, word in enumerate(argv) if word[:1] != "-" and argv[i - 1 : i] not in (["-b"], ["--backend"])
    )
    return next(words, None)


def _dispatch(argv: list[str]) -> int:
    at = _command(argv)
    if at is None:
        print(f"accum {__version__}\n" if "--version" in argv else HELP, end="")
        return 0 if {"-h", "--help", "--version"}.intersection(argv) else 2
    memory.check_budget(0, "memory")  # what the process holds is checked once its device is known
    if argv[at] in ("mace", "train", "verify"):
        launcher.follow()
    if argv[at] in ("mace", "mace-eval") and at:
        raise ConfigError(
            f"{argv[0]} stands before `{argv[at]}`. Put MACE's flags after it: accum {argv[at]} ARGS..."
        )
    if argv[at] == "mace-eval":
        from .mace import eval_command

        return eval_command.main(argv[1:])
    if argv[at] == "mace":
        from .mace import command as mace

        return mace.main(argv[1:])
    if argv[at] == "plot":
        from .deepmd import curves
        from .mace.curves import runs_in
        from .runs import plot

        return plot.main(
            argv[at + 1 :], lambda where: runs_in(where) or [*map(curves.read_run, curves.runs_in(where))]
        )
    if importlib.util.find_spec("deepmd") is None:
        raise ConfigError(
            'DeePMD-kit is not installed. Install it with: pip install "deepmd-kit[torch]==3.2.0" '
            "(and paddlepaddle, for --pd)"
        )
    if argv[at] in ("train", "verify"):
        from .deepmd import commands

        command = commands.train if argv[at] == "train" else commands.verify
        return command([*argv[:at], "train", *argv[at + 1 :]])
    if argv[at] in _INFERENCE:
        from .deepmd.inference import commands as inference

        return inference.main(argv[at], argv)
    from deepmd.main import main as dp

    dp(argv)
    return 0


def main(argv: list[str] | None = None) -> int:
    """Returns the exit status: 2 for bad input, and 1 for a run that failed."""
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except AccumError as error:
        print(f"accum: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
