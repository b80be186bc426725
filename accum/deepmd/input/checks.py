"""Checks a training input in full, before DeePMD-kit writes anything."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dargs import Argument
from dargs.dargs import ArgumentError

from ... import ConfigError
from ... import config as schema
from ..data import arrays
from ..internals import log
from ..patches import check_release
from ..trainers import Variant
from . import reading
from .settings import Settings, as_count, clean, counts_epochs


def load(variant: Variant, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Read, clean and check the input that `flags`, the arguments of DeePMD-kit's `train`, name."""
    check_release()
    variant.setup.check_installed()
    try:
        content = reading.read(flags["input_file"])
        _check(variant, content, borrowed_model=bool(flags.get("use_pretrain_script")))
    except ConfigError as error:
        raise ConfigError(f"{flags['input_file']}: {error}") from None
    return content


def _check(variant: Variant, content: dict[str, Any], borrowed_model: bool) -> None:
    for section in ("model", "training"):
        if not isinstance(content.get(section), dict):
            near = schema.nearest(section, [name for name in map(str, content) if name != section], 0.7)
            raise ConfigError(
                f"the section {section!r} is missing." + (f" Is {near!r} meant?" if near else "")
            )
    training = content["training"]
    if "acc_freq" in training:
        training["acc_freq"] = as_count(training["acc_freq"])
    if "accum" in training:
        training["accum"] = {} if training["accum"] is None else clean(training["accum"])
    settings = Settings.of(training)
    full = _normalized(variant, content, borrowed_model)
    training, ranks = full["training"], variant.launched_ranks()

    zero_stage = training.get("zero_stage", 0) if "zero_stage" not in variant.lacks else 0
    settings.check_run(full.get("optimizer", {}).get("type", "Adam"), zero_stage, ranks)
    if counts_epochs(training):
        settings.batches_per_epoch_unit(ranks)
    for name in variant.lacks:
        if training.get(name):
            log.warning(
                "accum: training.%s has no effect, since DeePMD-kit lacks it on %s.", name, variant.title
            )
    for where, data in _data_sections(training):
        _check_data(variant, where, data)


def _normalized(variant: Variant, content: dict[str, Any], borrowed_model: bool) -> dict[str, Any]:
    """Return a copy of the input that has passed DeePMD-kit's own schema.

    With `borrowed_model` the model will come from a checkpoint, so its section is left out.
    """
    from deepmd.utils import argcheck
    from deepmd.utils.compat import update_deepmd_input

    full = copy.deepcopy(content)
    multi_task = "model_dict" in full["model"]
    try:
        if multi_task and not borrowed_model:
            full["model"], _ = variant.module("utils.multi_task").preprocess_shared_params(full["model"])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # stock gives the same ones in a moment
            full = update_deepmd_input(full, warning=False, dump=None)
        if not borrowed_model:
            return argcheck.normalize(full, multi_task=multi_task)
        del full["model"]
        rest = Argument("base", dict, [a for a in argcheck.gen_args(multi_task) if a.name != "model"])
        full = rest.normalize_value(full, trim_pattern="_*")
        rest.check_value(full, strict=True)
        return full
    except KeyError as error:
        raise ConfigError(f"the key {error} is needed but missing.") from None
    except (ArgumentError, AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(
            repr(re.sub(r"[ \n]+", " ", str(error)).strip()[:500])[1:-1].replace("\\'", "'")
        ) from None


def full_model(variant: Variant, content: dict[str, Any]) -> dict[str, Any]:
    """Return the section `model` of a checked input, as DeePMD-kit would store it."""
    return _normalized(variant, content, borrowed_model=False)["model"]


def _data_sections(training: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    tasks = {f"training.data_dict.{k}": v for k, v in training.get("data_dict", {}).items()}
    for prefix, task in (tasks or {"training": training}).items():
        if not task.get("training_data"):
            raise ConfigError(f"{prefix}.training_data is missing.")
        for name in ("training_data", "validation_data"):
            if task.get(name):
                yield f"{prefix}.{name}", task[name]


def _check_data(variant: Variant, section: str, data: dict[str, Any]) -> None:
    from deepmd.utils.data_system import process_systems

    systems, where = data["systems"], f"{section}.systems"
    if not systems:
        raise ConfigError(f"{where} is empty. Name at least one system.")
    paths = [systems] if isinstance(systems, str) else systems
    for system in paths:
        if not Path(system.split("#")[0]).exists():
            raise ConfigError(f"{where}: {system} does not exist. Paths are relative to {Path.cwd()}.")
        if not variant.setup.is_database(system) and Path(system).is_dir() and not data.get("rglob_patterns"):
            found = process_systems(system)
            if not found:
                raise ConfigError(f"{where}: {system} holds no system (a folder with type.raw and set.*).")
            for folder in found:
                if not any(Path(folder).glob("set.*/coord.npy")):
                    raise ConfigError(f"{where}: {folder} has no set.*/coord.npy.")
                for fault in arrays.faults(Path(folder)):
                    raise ConfigError(f"{where}: {fault}")
        elif Path(system).is_file() and not variant.setup.is_database(system):
            try:
                process_systems(system)
            except OSError as error:
                raise ConfigError(f"{where}: {system} is cut short or is no HDF5 file ({error}).") from None
    if data.get("sys_probs") is not None and not any(map(variant.setup.is_database, paths)):
        _check_chances(section, data["sys_probs"], len(process_systems(systems, data.get("rglob_patterns"))))


def _check_chances(section: str, chances: list[float], systems: int) -> None:
    where = f"{section}.sys_probs"
    if len(chances) != systems:
        raise ConfigError(f"{where} has {len(chances)} entries for {systems} systems. Fix the list.")
    given = sum(chance for chance in chances if chance >= 0)
    if given > 1 + 1e-8 or (given < 1 - 1e-5 and min(chances) >= 0):
        raise ConfigError(f"{where} adds up to {given:g}. Make it 1, or let negative entries share the rest.")
