"""`accum train` and `accum verify`, both through DeePMD-kit's own entry point."""

from __future__ import annotations

import argparse
import logging
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .. import ConfigError
from ..runs import signals
from . import patches, plugin
from .input import checks
from .input.settings import Settings
from .run import starting
from .run.starting import StartingPoint
from .trainers import VARIANTS, Trainer, Variant
from .verify import TaskCheck


def _parse(argv: list[str]) -> argparse.Namespace:
    """Parse DeePMD-kit's flags, and `--resume`."""
    import deepmd.main

    parser = deepmd.main.main_parser()
    (commands,) = (action for action in parser._actions if action.dest == "command")
    train = commands.choices["train"]
    train.add_argument(
        "--resume",
        action="store_true",
        help="Go on from the newest checkpoint that loads. Without one, start as the other flags say.",
    )
    with patches.MAIN_PARSER.replace(lambda: parser):
        return deepmd.main.parse_args(argv)


def _prepare(argv: list[str]) -> tuple[Variant, argparse.Namespace, dict[str, Any]]:
    from deepmd.main import BACKEND_TABLE

    flags = _parse(argv)
    variant = VARIANTS.get(BACKEND_TABLE.get(flags.backend, ""))
    if variant is None:
        raise ConfigError(f"the {flags.backend} backend is not supported. Put --pt, --pd or --pt-expt first.")
    content = checks.load(variant, {**vars(flags), "input_file": flags.INPUT})
    plugin.require_hooks(variant)
    return variant, flags, content


def _run(
    variant: Variant, flags: argparse.Namespace, content: dict[str, Any], start: StartingPoint | None = None
) -> None:
    with plugin.using(content, start):
        variant.module("entrypoints.main").main(flags)


def train(argv: list[str]) -> int:
    """Run `accum train`, and return its exit status."""
    with signals.quiet_interrupt():
        variant, flags, content = _prepare(argv)
        with starting.claimed(variant, vars(flags), content, flags.resume) as start:
            if start.finished:
                print(start.finished)
            else:
                _run(variant, flags, content, start)
    return 0


def verify(argv: list[str]) -> int:
    """Run `accum verify`, and return its exit status.

    `argv` is a `train` command line. The trainer is built as for that, with every output sent elsewhere.
    """
    variant, flags, content = _prepare(argv)
    settings, verdicts = Settings.of(content["training"]), []
    starting.check_sources(variant, vars(flags), settings.step_unit)

    def check(trainer: Any) -> None:
        seen = Trainer(trainer, variant)
        verdicts.extend([TaskCheck(seen, settings, task).passes() for task in seen.tasks])

    def get_trainer(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = build(*args, **kwargs)
        stack.enter_context(patches.TRAINER_RUN[variant.name].replace(lambda: check(trainer), on=trainer))
        return trainer

    def convert_quietly(convert: Callable[..., Any], config: dict[str, Any], **_: Any) -> Any:
        return convert(config, warning=False, dump=None)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        training = content["training"]
        for section in (training, *training.get("data_dict", {}).values()):
            for name in ("stat_file", "stat_file_mode", "save_dir") if isinstance(section, dict) else ():
                section.pop(name, None)
        content.pop("validating", None)
        training["save_ckpt"], flags.output = str(scratch / "model.ckpt"), str(scratch / "out.json")
        flags.log_level = logging.WARNING if flags.log_level == logging.INFO else flags.log_level
        stack.enter_context(patches.GET_TRAINER[variant.name].wrap(get_trainer))
        stack.enter_context(patches.CONVERT_INPUT[variant.name].wrap(convert_quietly))
        _run(variant, flags, content)
    return 0 if all(verdicts) else 1
