"""`accum train` and `accum verify`, both through DeePMD-kit's own entry point."""

from __future__ import annotations

import argparse
import functools
import importlib
import importlib.util
import logging
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from . import inputs, plugin
from .settings import Settings
from .stock import replaced

_BACKENDS = {"pytorch": "pt", "paddle": "pd", "pytorch-exportable": "pt_expt"}
_INSTALL = {"torch": 'pip install "deepmd-kit[torch]"', "paddle": "pip install paddlepaddle"}


def _prepare(argv: list[str]) -> tuple[str, argparse.Namespace, dict[str, Any]]:
    from deepmd.main import BACKEND_TABLE, parse_args

    flags = parse_args(argv)
    backend = _BACKENDS.get(BACKEND_TABLE.get(flags.backend, ""))
    if backend is None:
        raise ConfigError(f"the {flags.backend} backend is not supported. Put --pt, --pd or --pt-expt first.")
    framework = "paddle" if backend == "pd" else "torch"
    if importlib.util.find_spec(framework) is None:
        raise ConfigError(f"{framework} is not installed. Install it with: {_INSTALL[framework]}")
    return backend, flags, inputs.load(backend, {**vars(flags), "input_file": flags.INPUT})


def _run(backend: str, flags: argparse.Namespace, content: dict[str, Any]) -> None:
    plugin.require_hooks(backend)
    with plugin.using(content):
        sys.modules[f"deepmd.{backend}.entrypoints.main"].main(flags)


def train(argv: list[str]) -> int:
    _run(*_prepare(argv))
    return 0


def verify(argv: list[str]) -> int:
    """`argv` is a `train` command line. The trainer is built as for it, with every output sent elsewhere."""
    from .verify import Verifier

    backend, flags, content = _prepare(argv)
    if inputs.launched_ranks(backend) > 1:
        raise ConfigError("verify runs in one process. Start it without a launcher.")
    settings, verdicts = Settings.of(content["training"]), []

    def check(trainer: Any) -> None:
        verifier = Verifier(trainer, settings)
        verdicts.extend([verifier.check(task) for task in trainer.model_keys])

    plugin.require_hooks(backend)
    entry = sys.modules[f"deepmd.{backend}.entrypoints.main"]
    build = entry.get_trainer

    def get_trainer(*args: Any, **kwargs: Any) -> Any:
        trainer = build(*args, **kwargs)
        trainer.run = functools.partial(check, trainer)
        return trainer

    converter = sys.modules["deepmd.dpmodel.train.entrypoint"] if backend == "pt_expt" else entry
    convert = converter.update_deepmd_input
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        training = content["training"]
        for section in (training, *training.get("data_dict", {}).values()):
            for name in ("stat_file", "stat_file_mode", "save_dir") if isinstance(section, dict) else ():
                section.pop(name, None)
        content.pop("validating", None)
        training["save_ckpt"], flags.output = str(scratch / "model.ckpt"), str(scratch / "out.json")
        flags.log_level = logging.WARNING if flags.log_level == logging.INFO else flags.log_level
        stack.enter_context(replaced(entry, get_trainer=get_trainer))
        stack.enter_context(replaced(converter, update_deepmd_input=lambda c, **_: convert(c, False, None)))
        _run(backend, flags, content)
    return 0 if all(verdicts) else 1
