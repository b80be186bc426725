"""What a command starts from: the files that its flags name, or with `resume` the newest checkpoint."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ... import ConfigError
from ...runs import files, lock
from ..input import checks
from ..input.outputs import Outputs
from ..input.settings import Settings, length_of
from ..trainers import Variant
from . import checkpoints, finite, identity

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
    with files.reading(outputs.folder):
        before = outputs.checkpoints(outputs.prefix)
        start = _choose(variant, flags, content, resume, outputs, training)
    if variant.launched_rank():  # it holds no lock, so it must not write
        start.flags["output"] = os.devnull
    with nullcontext() if start.finished or variant.launched_rank() else outputs.locked():
        if not (start.finished or variant.launched_rank()) and outputs.checkpoints(outputs.prefix) != before:
            raise lock.in_use(outputs.folder)
        yield start


def _go_on_with(start: StartingPoint, model: dict[str, Any], path: Path, checkpoint: Any, *free: str) -> None:
    identity.require_same(model, checkpoint, path, free)
    if (pinned := identity.with_saved_sel(model, identity.saved_model(checkpoint))) != model:
        start.model = pinned


def _choose(
    variant: Variant,
    flags: Mapping[str, Any],
    content: dict[str, Any],
    resume: bool,
    outputs: Outputs,
    training: Mapping[str, Any],
) -> StartingPoint:
    start, settings = StartingPoint(), Settings.of(content["training"])
    borrowed = flags.get("use_pretrain_script") and any(flags.get(f) for f in _SOURCES if f != "restart")
    model = content["model"] if borrowed else checks.full_model(variant, content)
    if flags.get("restart") and not resume:  # a checkpoint that is named by its number outranks the key
        named = _file(variant, "restart", flags["restart"])
        resume = settings.resume and (named.is_symlink() or outputs.number_of(named) is None)
    else:
        resume = resume or settings.resume
    if resume and (newest := _newest(variant, outputs, start.warnings)):
        path, checkpoint = newest
        saved = checkpoints.own_part(checkpoint, path, settings.step_unit)
        start.resumed, start.flags = True, {**dict.fromkeys(_SOURCES), "restart": str(path)}
        if borrowed:
            start.model, start.flags["use_pretrain_script"] = identity.saved_model(checkpoint), False
            if flags.get("finetune"):  # which keeps the input's elements
                identity.require_same_types(model, checkpoint, path)
        else:
            _go_on_with(start, model, path, checkpoint)
        if _is_finished(outputs, training, path, saved):
            start.finished = f"accum: the run has already finished, in {path}. Nothing was changed."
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
            identity.require_same_types(model, named_by[flag][1], named_by[flag][0])
    outputs.check(flags)
    return start


def _newest(variant: Variant, outputs: Outputs, warnings: list[str]) -> tuple[Path, Any] | None:
    """Return the newest checkpoint that a run can go on from, and add a warning for each newer one."""
    framework, bare = variant.framework, outputs.link(outputs.prefix)
    paths = list(reversed(outputs.checkpoints(outputs.prefix).values()))
    if bare.is_file() and not bare.is_symlink():  # a copy of a run has a file for the link
        paths.append(bare)
    for path in paths:
        try:
            checkpoint = checkpoints.read(framework, path)
        except files.Damaged as error:
            fault = str(error)
        else:
            if "optimizer" not in checkpoint:
                fault = f"{path} has no optimizer's state."
            elif name := finite.first_bad(framework, checkpoint["model"]):
                fault = f"In {path}, {name} is not finite."
            else:
                return path, checkpoint
        warnings.append(f"accum: {fault} Passing over it.")
    return None


def _is_finished(outputs: Outputs, training: Mapping[str, Any], path: Path, saved: Mapping[str, Any]) -> bool:
    """Whether the run has ended and its last save is whole. A kill may come between that save's files."""
    number = outputs.number_of(path)
    position, end = saved.get("position", number) or 0, training.get("numb_steps")
    if saved.get("bias_due") or (
        position < end if end is not None else saved.get("done") != length_of(training)
    ):
        return False
    return number is None or all(
        outputs.link(prefix).is_file()
        and number == max(newest := outputs.checkpoints(prefix), default=None)
        and (not outputs.link(prefix).is_symlink() or outputs.link(prefix).samefile(newest[number]))
        for prefix in outputs.prefixes[: 1 + outputs.averages]
    )
