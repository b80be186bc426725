"""The keys under `training.accum`, and how they combine with `acc_freq` and DeePMD-kit's own."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dargs import Argument

from ... import ConfigError, config
from ...config import is_count, key

_PREFIX = "training.accum."
_FROM_THE_ENGINE = ("nonfinite", "lr_scale", "noise_scale")


def as_count(value: Any) -> Any:
    """Turn `4.0` or `"4"`, as editors and scripts write it, into 4. Return anything else as it is."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?\d{1,18}(\.0*)?\s*", value):
        return int(value.split(".")[0])
    return value


def _is_ramp(ramp: Mapping[Any, Any]) -> bool:
    entries = [(as_count(start), n) for start, n in ramp.items() if not str(start).startswith("_")]
    return all(type(start) is int and start >= 0 and is_count(as_count(n)) for start, n in entries)


def arguments() -> list[Argument]:
    units, weights, orders = ("micro_batch", "update"), ("auto", "equal", "frames"), ("global", "stock")
    return [
        key("step_unit", str, units[0], units.__contains__, '"micro_batch" or "update"',
            "What `numb_steps`, `decay_steps`, warm-up, `disp_freq`, `save_freq`, `lcurve.out` and "
            "checkpoint names count: `micro_batch` or `update`."),
        key("weight", str, weights[0], weights.__contains__, '"auto", "equal" or "frames"',
            "`auto` keeps what the input optimises: each system keeps its share, its frames count alike, "
            "and a loss that is no mean is computed as with `frames`. `equal`: `acc_freq = K` behaves as K "
            "times the GPUs. `frames`: as one batch of all the frames."),
        key("data_order", str, orders[0], orders.__contains__, '"global" or "stock"',
            "`global`: one sequence of batches, the same on any ranks and through any restart. "
            "`stock`: DeePMD-kit's own loaders."),
        key("global_acc_freq", [int, type(None)], None, is_count, "an integer >= 1",
            "Batches an update over all ranks, in place of `acc_freq`. Needs `step_unit: update`. "
            "With fewer than there are ranks, the ranks share a batch's frames or atoms."),
        key("max_atoms", [int, str, type(None)], "auto", lambda v: v == "auto" or is_count(v),
            'an integer >= 1, "auto" or null',
            "The most atoms whose inner tensors are held at once. A batch may be cut, and so may a frame. "
            "`auto` is what fits, and `null` is no limit."),
        key("pack", bool, True, lambda _: True, "true or false",
            "Let a window's batches share passes, wherever they can."),
        key("ramp", [dict, type(None)], None, _is_ramp,
            'a mapping from update index (>= 0) to acc_freq (>= 1), such as {"0": 2, "1000": 8}',
            '`{"update index": acc_freq, ...}`. `acc_freq` holds until the first index.'),
        key("resume", bool, False, lambda _: True, "true or false",
            "As the flag `--resume`: go on from the newest checkpoint that loads, if there is one."),
        *(argument for argument in config.arguments() if argument.name in _FROM_THE_ENGINE),
    ]  # fmt: skip


def counts_epochs(training: Mapping[str, Any]) -> bool:
    return bool(training.get("numb_epoch") or training.get("num_epoch_dict"))


def length_of(training: Mapping[str, Any]) -> str:
    """Return a text that changes whenever the input asks for a run of another length."""
    return repr([training.get(name) or None for name in ("numb_steps", "numb_epoch", "num_epoch_dict")])


def clean(keys: Any) -> Any:
    """Return `keys` with its counts as integers."""
    if not isinstance(keys, Mapping):
        return keys
    return {k: as_count(v) if k in ("global_acc_freq", "max_atoms") else v for k, v in keys.items()}


@dataclass(frozen=True)
class Settings:
    """The checked values of `training.accum`, with `acc_freq` and the norm at which gradients are clipped."""

    acc_freq: int
    max_grad_norm: float | None
    step_unit: str
    weight: str
    data_order: str
    global_acc_freq: int | None
    max_atoms: int | str | None
    pack: bool
    resume: bool
    ramp: dict[int, int]
    nonfinite: str
    lr_scale: float
    noise_scale: bool

    @classmethod
    def parse(cls, acc_freq: Any, gradient_max_norm: Any, keys: Any) -> Settings:
        acc_freq = as_count(acc_freq)
        if not is_count(acc_freq):
            raise ConfigError(f"training.acc_freq is {acc_freq!r}, but it must be an integer >= 1.")
        clip = gradient_max_norm or 0.0
        if isinstance(clip, bool) or not isinstance(clip, int | float) or not clip >= 0:
            raise ConfigError(f"training.gradient_max_norm is {clip!r}, but it must be a number >= 0.")
        for name in ("acc_freq", "gradient_max_norm"):
            if isinstance(keys, Mapping) and name in keys:
                raise ConfigError(f"{_PREFIX}{name} is in the wrong place. Move it up, to training.{name}.")
        values = config.check(clean({} if keys is None else keys), arguments(), _PREFIX)
        ramp = {as_count(k): as_count(v) for k, v in (values.pop("ramp") or {}).items() if str(k)[:1] != "_"}
        settings = cls(acc_freq, clip or None, ramp=dict(sorted(ramp.items())), **values)
        if settings.global_acc_freq is not None:
            if acc_freq != 1 or ramp:
                raise ConfigError(f"{_PREFIX}global_acc_freq replaces acc_freq and ramp. Keep only one.")
            if settings.step_unit != "update":
                raise ConfigError(f'{_PREFIX}global_acc_freq needs "step_unit": "update" beside it.')
        return settings

    @classmethod
    def of(cls, training: Mapping[str, Any]) -> Settings:
        """Read the settings from the `training` section of an input."""
        return cls.parse(
            training.get("acc_freq", 1), training.get("gradient_max_norm"), training.get("accum")
        )

    @property
    def weight_in_effect(self) -> str:
        """The `weight` to use. Under "auto", one batch a rank in each update trains as DeePMD-kit does."""
        most = max(self.global_acc_freq or self.acc_freq, *self.ramp.values(), 1)
        return "equal" if self.weight == "auto" and most == 1 else self.weight

    def passes_under(self, zero_stage: int) -> tuple[int | str | None, bool]:
        """Return `max_atoms` and `pack` as they apply. ZeRO 2 and 3 need the same passes on every rank."""
        if zero_stage < 2:
            return self.max_atoms, self.pack
        return None if self.max_atoms == "auto" else self.max_atoms, False

    def check_run(self, optimizer: str, zero_stage: int, ranks: int) -> None:
        """Refuse what cannot work with this optimizer and this layout."""
        if optimizer == "LKF":
            raise ConfigError(
                "optimizer.type LKF makes its own passes and cannot accumulate. Use Adam, or stock dp."
            )
        if (self.global_acc_freq or ranks) < ranks and self.data_order == "stock":
            raise ConfigError(
                f"{_PREFIX}global_acc_freq is {self.global_acc_freq}, which leaves some of the {ranks} ranks "
                'without a batch, since data_order "stock" cannot share one. Drop that key, or raise it.'
            )
        uneven = {
            "a number for max_atoms": isinstance(self.max_atoms, int),
            'nonfinite: "drop"': self.nonfinite == "drop",
            "a global_acc_freq that the ranks do not divide": (self.global_acc_freq or 0) % ranks,
        }
        for name, is_set in uneven.items():
            if is_set and zero_stage >= 2 and ranks > 1:
                raise ConfigError(
                    f"training.zero_stage {zero_stage} needs the same passes on every rank, so it cannot be "
                    f"combined with {name}. Use zero_stage 1, or drop that."
                )

    def batches_per_epoch_unit(self, ranks: int) -> float:
        """How many batches a rank reads for each unit of `numb_steps`, which `numb_epoch` must allow for."""
        if self.step_unit != "update":
            return 1
        if self.ramp:
            raise ConfigError(
                f'With {_PREFIX}ramp and "step_unit": "update", an epoch has no fixed length. '
                "Give numb_steps in place of numb_epoch."
            )
        return self.acc_freq if self.global_acc_freq is None else self.global_acc_freq / ranks
