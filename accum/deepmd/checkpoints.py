"""What accum adds to a checkpoint, where a restart goes on, and saving that a kill cannot spoil."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ConfigError, NonFiniteError
from .stock import Stock, replaced

KEY = "accum"
FORMAT = 1


def resume_point(stock: Stock, step_unit: str) -> tuple[int, dict[str, Any] | None]:
    """The position at which training goes on, and accum's own part of the checkpoint if it has one."""
    trainer = stock.trainer
    if not trainer.restart_training:
        return 0, None
    path = getattr(trainer, "_accum_restart", None)
    checkpoint = stock.framework.load(path) if path else {}
    if (saved := checkpoint.get(KEY)) is not None:
        if saved["format"] > FORMAT:
            raise ConfigError(f"{path} was written by a newer accum (format {saved['format']}). Upgrade it.")
        if saved["step_unit"] != step_unit:
            raise ConfigError(
                f"{path} counts in {saved['step_unit']!r}, but training.accum.step_unit is {step_unit!r}. "
                "Set it back, or start a new schedule with --init-model."
            )
        return int(saved["position"]), saved
    if stock.backend == "pt_expt":
        return trainer.start_step, None
    # These two store the index of the last batch done, and 0 with a rate of 0 if none was.
    infos = checkpoint.get("model", {}).get("_extra_state", {}).get("train_infos", {})
    return (trainer.start_step + 1 if trainer.start_step or infos.get("lr") else 0), None


@contextmanager
def careful_saving(stock: Stock, addition: Callable[[], dict[str, Any]]) -> Iterator[None]:
    """Has the framework's `save` check the weights, add accum's state and write atomically."""
    framework = stock.framework
    save = framework.lib.save
    names = {name for name, _ in stock.inner.named_parameters()}

    def checked_save(checkpoint: Any, path: Any) -> None:
        if not isinstance(path, str | Path):  # ZeRO sends its state between ranks through `save`
            save(checkpoint, path)
            return
        for name, value in checkpoint["model"].items():
            if name in names and not np.isfinite(framework.numpy(value)).all():
                raise NonFiniteError(
                    f"{name} is not finite, so {path} was not written. Restart from the last checkpoint "
                    "with a lower rate."
                )
        if "optimizer" in checkpoint:
            checkpoint = {**checkpoint, KEY: {"format": FORMAT, **addition()}}
        target = Path(path)
        scratch = target.with_name(f".{target.name}.partial")
        try:
            save(checkpoint, str(scratch))
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)

    with replaced(framework.lib, save=checked_save):
        yield
