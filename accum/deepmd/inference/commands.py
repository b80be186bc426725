"""`accum test`, `model-devi`, `eval-desc`, `change-bias` and `neighbor-stat`: `dp`'s own, in pieces."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ... import ConfigError
from ...passes.heap import resident
from ...plan import memory
from ...runs import flags, progress, signals
from .. import patches, plugin
from ..data import cells
from ..data.reader import without_races
from ..input.settings import Settings
from ..internals import log
from ..passes import neighbour_statistics, statistics
from ..trainers import VARIANTS, Variant
from .evaluator import Evaluator, say_it_runs_whole
from .models import CannotCut

MaxAtoms = int | str | None


def _parse(command: str, argv: list[str]) -> argparse.Namespace:
    import deepmd.main

    parser = deepmd.main.main_parser()
    (commands,) = (action for action in parser._actions if action.dest == "command")
    flags.add_max_atoms(commands.choices[command])
    with patches.MAIN_PARSER.replace(lambda: parser):
        return deepmd.main.parse_args(argv)


def main(command: str, argv: list[str]) -> int:
    """Run `dp` with `argv`, in which `command` is the subcommand. Returns the exit status."""
    import deepmd.main

    parsed = _parse(command, argv)
    max_atoms = flags.take_max_atoms(parsed)
    variant = VARIANTS.get(deepmd.main.BACKEND_TABLE.get(parsed.backend, ""))
    with signals.quiet_interrupt(), ExitStack() as stack:
        if variant:
            patches.check_release()
            variant.setup.check_installed()
            stack.enter_context(without_races())
        if command in patches.LOAD_MODEL:  # whose backend is that of the model's file
            if max_atoms is not None:
                stack.enter_context(
                    patches.LOAD_MODEL[command].wrap(functools.partial(_load, stack, max_atoms))
                )
        elif variant:
            _hook_statistics(stack, command, variant, max_atoms)
        elif isinstance(max_atoms, int) or memory.budget():
            raise ConfigError(
                f"accum cannot bound the memory of the {parsed.backend} backend. Put --pt, --pd or --pt-expt "
                "first, or run dp."
            )
        stack.enter_context(patches.PARSE_ARGS.replace(lambda args=None: parsed))
        deepmd.main.main(argv)
    return 0


def _load(stack: ExitStack, max_atoms: MaxAtoms, load: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """Load a model as `dp` does, but leave a checkpoint uncompiled, so that its layers can be reached."""
    patches.TABLE.warn_if_untested("Compare one result with dp's before you rely on it.", log.warning)
    loaded = load(*given, **named, no_jit=True)
    try:
        stack.enter_context(Evaluator(loaded.deep_eval, max_atoms, "--max_atoms", True).cutting())
    except CannotCut as why:
        say_it_runs_whole(why)
    return loaded


def _hook_statistics(stack: ExitStack, command: str, variant: Variant, max_atoms: MaxAtoms) -> None:
    """These take a few atoms at a time, as they do before a training."""
    if command == "change-bias":
        plugin.require_hooks(variant)
    if "cpu" in str(variant.module("utils.env").DEVICE):
        memory.check_budget(resident(), "the host's memory")
    stack.enter_context(cells.of_either_handedness(variant.name))
    if max_atoms is None:
        return
    bar = stack.enter_context(progress.bar("frame"))

    def counting(work: Callable[..., Any], coord: Any, *given: Any, **named: Any) -> Any:
        found = work(coord, *given, **named)
        bar.update(len(coord))
        return found

    def counting_neighbours(execute: Callable[..., Any], self: Any, *given: Any) -> Any:
        return counting(functools.partial(execute, self), *given)

    def counting_passes(change: Callable[..., Any], model: Any, *given: Any, **named: Any) -> Any:
        forward = functools.partial(counting, patches.BIAS_FORWARD.original(model.atomic_model)())
        with patches.BIAS_FORWARD.replace(lambda: forward, on=model.atomic_model):
            return change(model, *given, **named)

    if command == "neighbor-stat":
        stack.enter_context(neighbour_statistics.in_linear_time(variant))
        stack.enter_context(patches.COUNT_NEIGHBOURS[variant.name].wrap(counting_neighbours))
    else:
        stack.enter_context(patches.CHANGE_BIAS[variant.name].wrap(counting_passes))
        stack.enter_context(statistics.in_pieces(variant, Settings.parse(1, None, {"max_atoms": max_atoms})))
