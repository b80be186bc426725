"""When a window closes, and what has been counted so far. Pure Python, no tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral

from .errors import ConfigError

# Ten weights of 0.1 add up to just under 1, and must still fill a budget of 1.
_BUDGET_SLACK = 1 - 1e-12


@dataclass(frozen=True)
class Counters:
    """Totals since training began. All but `local_micro_steps` are the same on every rank."""

    updates: int = 0
    """Updates applied."""
    skipped: int = 0
    """Windows that closed without an update."""
    micro_steps: int = 0
    """Micro-steps of closed windows, over all ranks."""
    weight: float = 0.0
    """Weight of closed windows, over all ranks."""
    local_micro_steps: int = 0
    """Micro-steps of this rank alone, the open window included."""


@dataclass(frozen=True)
class Update:
    """What one closed window did. It is the same on every rank."""

    index: int
    """Updates applied before this one."""
    applied: bool
    """False if the window was skipped."""
    micro_steps: int
    """Micro-steps of the window, over all ranks."""
    weight: float
    """Weight of the window, over all ranks."""
    loss: float
    """Weighted mean of the losses, over all ranks. NaN if the weight is 0."""
    grad_norm: float
    """Norm of the large batch's gradient, before clipping. NaN if the weight is 0."""
    lrs: tuple[float, ...]
    """The rate of each parameter group, `lr_scale` included."""
    noise_scale: float | None
    """Smoothed gradient noise scale in units of weight, or None if there is no estimate."""
    terms: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Each term's weighted mean, if the loss has terms. `loss` is then their sum."""


@dataclass
class Totals:
    """The running form of `Counters`."""

    updates: int = 0
    skipped: int = 0
    micro_steps: int = 0
    weight: float = 0.0
    local_micro_steps: int = 0
    skips_in_a_row: int = 0

    def record(self, micro_steps: int, weight: float, applied: bool) -> None:
        self.micro_steps += micro_steps
        self.weight += weight
        if applied:
            self.updates += 1
            self.skips_in_a_row = 0
        else:
            self.skipped += 1
            self.skips_in_a_row += 1

    def freeze(self) -> Counters:
        return Counters(self.updates, self.skipped, self.micro_steps, self.weight, self.local_micro_steps)


class Window:
    """This rank's open window: how far it has come, and whether it is due to close."""

    def __init__(self, acc_freq: int | Callable[[int], int] | None, budget: float | None) -> None:
        self.acc_freq = 1 if acc_freq is None and budget is None else acc_freq
        self.budget = budget
        self.reset()

    def reset(self) -> None:
        self.micro_steps = 0
        self.weight = 0.0  # plain numbers only: tensor weights are not read inside a window
        self.due = False
        self.length = None if callable(self.acc_freq) else self.acc_freq

    def begin(self, updates: int) -> None:
        """Ask a function `acc_freq` for the window's length, once a window."""
        if self.length is None and callable(self.acc_freq):
            length: object = self.acc_freq(updates)
            if isinstance(length, bool) or not isinstance(length, Integral) or int(length) < 1:
                raise ConfigError(f"acc_freq({updates}) returned {length!r}; it must return an int >= 1.")
            self.length = int(length)

    def would_close(self, weight: float, last: bool | None) -> bool:
        """Whether one more micro-step of this weight ends the window."""
        if last is not None:
            return last
        if self.length is not None and self.micro_steps + 1 >= self.length:
            return True
        return self.budget is not None and self.weight + weight >= self.budget * _BUDGET_SLACK

    def count(self, weight: float, last: bool | None) -> None:
        self.due = self.would_close(weight, last)
        self.micro_steps += 1
        self.weight += weight
