"""What accum relies on inside MACE, and the check that it is still there."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import warnings
from typing import Any

from .. import ConfigError

TESTED_VERSION = "0.3.17"

# The parameters of each function that accum replaces or calls. None leaves them unchecked.
_RELIED_ON = {
    "cli.run_train:main": "",
    "cli.run_train:run": "args",
    "cli.visualise_train:model_inference": "all_data_loaders model output_args device distributed",
    "data:estimate_e0s_from_foundation": "foundation_model foundation_e0s collections_train z_table device",
    "modules.loss:is_ddp_enabled": "",
    "modules.loss:reduce_loss": "raw_loss ddp",
    "tools:build_default_arg_parser": "",
    "tools:check_args": "args",
    "tools:setup_logger": "level tag directory rank",
    "tools:train": None,
    "tools.distributed_tools:init_distributed": "args",
    "tools.multihead_tools:generate_pseudolabels_for_configs": None,
    "tools.tables_utils:evaluate": "model loss_fn data_loader output_args device",
    "tools.train:evaluate": "model loss_fn data_loader output_args device",
    "tools.train:take_step": "model loss_fn batch optimizer ema output_args max_grad_norm device",
    "tools.train:train_one_epoch": None,
    "tools.train:valid_err_log": None,
}


def module(name: str) -> Any:
    """One of MACE's modules. `import mace.tools.train as m` would give the function of that name."""
    return importlib.import_module(f"mace.{name}")


def require_installed() -> None:
    if importlib.util.find_spec("mace") is None:
        raise ConfigError('MACE is not installed. Install it with: pip install "accum[mace]"')


def moved(*prefixes: str) -> str | None:
    """The message, if MACE has moved something whose name begins with one of `prefixes`."""
    for name, expected in _RELIED_ON.items():
        if name.startswith(prefixes) and not _is_intact(name, expected):
            return (
                f"MACE {_version()} has moved or changed mace.{name.replace(':', '.')}, which accum relies "
                f"on. Install the tested version with `pip install mace-torch=={TESTED_VERSION}`."
            )
    return None


def require_seams(*prefixes: str) -> None:
    if message := moved(*prefixes):
        raise ConfigError(message)


def warn_if_untested() -> None:
    if _version() != TESTED_VERSION:
        warnings.warn(
            f"accum was tested with MACE {TESTED_VERSION}, and this is {_version()}. Compare a short run "
            "with mace_run_train before you rely on it.",
            stacklevel=2,
        )


def _version() -> str:
    return importlib.import_module("mace").__version__


def _is_intact(name: str, expected: str | None) -> bool:
    where, _, function = name.partition(":")
    try:
        found = getattr(module(where), function, None)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("mace."):
            raise
        return False
    return callable(found) and expected in (None, " ".join(inspect.signature(found).parameters))
