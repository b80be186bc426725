"""What a command starts from: the files that its flags name, or with `resume` the newest checkpoint."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ... import ConfigError
from ...runs import files
from ...runs.folder import Folder
from ..input import checks
from ..input.outputs import Outputs
from ..input.settings import Settings
from ..trainers import Variant
from . import checkpoints, same_model
from .run_files import DeepmdFiles

_SOURCES = ("init_model", "restart", "finetune", "init_frz_model")
_ARCHIVES = (".pth", ".pte", ".pt2")


@dataclass
class StartingPoint:
    """How a command starts: from which checkpoint, with which model, or not at all."""

    flags: dict[str, Any] = field(default_factory=dict)
    """The arguments of DeePMD-kit's `train` that change."""
    warnings: list[str] = field(default_factory=list)
    resumed: bool = False
    finished: str = ""
    """What to say in place of training, if nothing is left to do."""
    model: Any = None
    """The section `model`, if a checkpoint decides it or a part of it."""
    folder: Folder | None = None


def _file(variant: Variant, flag: str, name: str) -> Path:
    """Return the file that a flag names. `--init-model` and `--restart` may leave out the suffix."""
    bare = flag in ("init_model", "restart") and not name.endswith((variant.suffix, ".pte", ".pt2"))
    return Path(name + variant.suffix * bare)


def check_sources(variant: Variant, flags: Mapping[str, Any], step_unit: str) -> dict[str, tuple[Path, Any]]:
    """Load and check the checkpoints that the flags name, and return them by flag."""
    found = {}
    for flag in filter(flags.get, _SOURCES):
        path, given = _file(variant, flag, flags[flag]), f"--{flag.replace('_', '-')} {flags[flag]}"
        if flag == "finetune" and path.suffix not in (".pt", ".pd", *_ARCHIVES):
            continue  # the name of a published model
        if not path.is_file():
            raise ConfigError(f"{given}: there is no such file. Check the path.")
        if path.suffix in _ARCHIVES and not zipfile.is_zipfile(path):
            raise ConfigError(f"{given}: the file is cut short, or is no frozen model. Copy it again.")
        if path.suffix == variant.suffix:
            try:
                found[flag] = path, checkpoints.read(variant.framework, path)
            except files.Damaged as error:
                raise ConfigError(
                    f"{error} Name another checkpoint, or use --resume, which takes the newest that loads."
                ) from error
            if flag == "restart":
                checkpoints.own_part(found[flag][1], path, step_unit)
    return found


@contextmanager
def claimed(
    variant: Variant, flags: Mapping[str, Any], content: dict[str, Any], resume: bool = False
) -> Iterator[StartingPoint]:
    """Holds the run's folder, and writes nothing else. `resume` is the flag; `content` is a checked input."""
    from deepmd.utils import argcheck

    schema = argcheck.training_args(multi_task="model_dict" in content["model"])
    training = schema.normalize_value(content["training"], trim_pattern="_*")
    outputs = Outputs(variant, training, content.get("validating"))
    step_unit = Settings.of(content["training"]).step_unit
    with ExitStack() as stack:
        with files.reading(outputs.folder):
            folder = Folder(DeepmdFiles(variant, outputs, training, step_unit), stack)
            start = _choose(variant, flags, content, resume, outputs, folder)
        if variant.launched_rank():  # it holds no lock, so it must not write
            start.flags["output"] = os.devnull
        elif not start.finished:
            folder.lock()
        yield start


def _go_on_with(start: StartingPoint, model: dict[str, Any], path: Path, checkpoint: Any, *free: str) -> None:
    same_model.require_same(model, checkpoint, path, free)
    if (pinned := same_model.with_saved_sel(model, same_model.saved_model(checkpoint))) != model:
        start.model = pinned


def _choose(
    variant: Variant,
    flags: Mapping[str, Any],
    content: dict[str, Any],
    resume: bool,
    outputs: Outputs,
    folder: Folder,
) -> StartingPoint:
    start, settings = StartingPoint(folder=folder), Settings.of(content["training"])
    borrowed = flags.get("use_pretrain_script") and any(flags.get(f) for f in _SOURCES if f != "restart")
    model = content["model"] if borrowed else checks.full_model(variant, content)
    if flags.get("restart") and not resume:  # a checkpoint that is named by its number outranks the key
        named = _file(variant, "restart", flags["restart"])
        resume = settings.resume and (named.is_symlink() or outputs.number_of(named) is None)
    else:
        resume = resume or settings.resume
    newest = folder.newest(start.warnings) if resume else None
    if newest:
        path, checkpoint = newest.path, newest.content
        start.resumed, start.flags = True, {**dict.fromkeys(_SOURCES), "restart": str(path)}
        if borrowed:
            start.model, start.flags["use_pretrain_script"] = same_model.saved_model(checkpoint), False
            if flags.get("finetune"):  # which keeps the input's elements
                same_model.require_same_types(model, checkpoint, path)
        else:
            _go_on_with(start, model, path, checkpoint)
        if newest.finished:
            start.finished = folder.start_from(newest).finished
            return start
        start.warnings += [
            f"accum: resuming from {path}, so --{flag.replace('_', '-')} {flags[flag]} is not used."
            for flag in _SOURCES
            if flags.get(flag)
        ]
    else:
        named_by = check_sources(variant, flags, settings.step_unit)
        if "restart" in named_by and not (borrowed or flags.get("force_load")):
            _go_on_with(start, model, *named_by["restart"], "precision")
        for flag in named_by.keys() - {"finetune"} if not borrowed else ():
            same_model.require_same_types(model, named_by[flag][1], named_by[flag][0])
    outputs.check(flags)
    return start
