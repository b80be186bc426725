"""The saved form of an accumulator: plain values and tensors, which both frameworks' `save` accept."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from ..backends.base import Backend, Grads, Scalar, Tensor
from ..errors import ConfigError, UsageError
from ..window import Counters, Totals, Window
from .gain import Gain
from .losses import PLAIN
from .noise import NoiseScale
from .open import Notes, Sum, Sums
from .report import FAULTS, Fault, Report

FORMAT = 2


def _migrated(window: Mapping[str, Any]) -> dict[str, Any]:
    """An open window of format 1, which has one sum, and no span where that is in half precision."""
    scalars = {"loss": 0.0, "tensor_weight": 0.0, "span": 1.0, **window["scalars"]}
    notes = {name: scalars.get(name, 0.0) for name in vars(Notes())} | {"weight": scalars["tensor_weight"]}
    if "gain" not in scalars:
        return {**window, "half": False, "notes": notes, "sums": {}}
    total = {
        "scale": scalars["gain"] * scalars["span"],
        "span": scalars["span"],
        "loss": scalars["loss"],
        "known": window["weight"],
        "unread": scalars["tensor_weight"],
        "gradients": window["gradients"],
    }
    return {**window, "half": "span" not in window["scalars"], "notes": notes, "sums": {PLAIN: total}}


class Loaded(NamedTuple):
    """A state that has been checked and converted, so that adopting it cannot fail."""

    totals: Totals
    noise: NoiseScale
    reopen: Callable[[], None] | None = None
    """Puts the saved window in the place of an empty one."""


class Saver(NamedTuple):
    backend: Backend
    params: list[Tensor]
    """All the optimizers', so that unfreezing does not renumber them."""
    rank: int
    size: int
    window: Window
    sums: Sums
    no_terms: str | None
    """Why the layout cannot take terms."""

    def _describe(self) -> list[str]:
        return [f"{list(spec.shape)} {spec.dtype}" for spec in map(self.backend.gradients.spec, self.params)]

    def dump(self, totals: Totals, noise: NoiseScale, paused: bool) -> dict[str, Any]:
        state = {
            "format": FORMAT,
            "backend": self.backend.name,
            "world_size": self.size,
            "rank": self.rank,
            "parameters": ";".join(self._describe()),
            "counters": asdict(totals),
            "noise": asdict(noise),
        }
        return {**state, "window": self._dump_window(paused)} if self.window.micro_steps else state

    def _read(self, figures: Mapping[str, Scalar]) -> dict[str, float]:
        return dict(zip(figures, map(float, self.backend.read(list(figures.values()))), strict=True))

    def _dump_sum(self, total: Sum) -> dict[str, Any]:
        gradients, position = self.backend.gradients, {id(p): str(i) for i, p in enumerate(self.params)}
        figures = {**vars(total.gain), "loss": total.loss, "known": total.known, "unread": total.unread}
        grads = {
            position[id(gradients.params[i])]: gradients.arithmetic.copy(grad, i)
            for i, grad in enumerate(total.store.grads())
            if grad is not None
        }
        return {**self._read(figures), "gradients": grads}

    def _dump_window(self, paused: bool) -> dict[str, Any]:
        window, sums = self.window, self.sums
        report = Report(**self._read(sums.share(watched=not paused).figures))
        if (fault := Fault(int(report.settled().fault))) not in (Fault.NONE, Fault.WEIGHT):
            raise UsageError(FAULTS[fault] + " acc.discard() drops this window.")
        return {
            "micro_steps": window.micro_steps,
            "weight": window.weight,
            "due": window.due,
            "sharded": self.backend.model.sharded,
            "half": sums.half and bool(sums.by_name),
            "notes": self._read(vars(sums.notes)),
            "sums": {name: self._dump_sum(total) for name, total in sums.by_name.items()},
        }

    def parse(self, state: Any) -> Loaded:
        if isinstance(state, Counters):
            return Loaded(Totals(**asdict(state)), NoiseScale())
        if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
            raise ConfigError("This is not an Accumulator's state. Pass what acc.state_dict() returned.")
        if state["format"] > FORMAT:
            raise ConfigError(
                f"The state has format {state['format']}, and this accum reads up to {FORMAT}. Upgrade accum."
            )
        try:
            return self._parse(state)
        except ConfigError:
            raise
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"The state is damaged ({error!r}). Load another checkpoint.") from error

    def _parse(self, state: Mapping[str, Any]) -> Loaded:
        saved, mine = state["parameters"].split(";"), self._describe()
        if saved != mine:
            pairs = (f"{a} there and {b} here" for a, b in zip(saved, mine, strict=False) if a != b)
            detail = next(pairs, f"{len(saved)} there and {len(mine)} here")
            raise ConfigError(f"The state is of another model (parameters: {detail}). Build the same model.")
        totals = Totals(**{k: type(v)(state["counters"][k]) for k, v in asdict(Totals()).items()})
        noise = NoiseScale(**{k: float(state["noise"][k]) for k in asdict(NoiseScale())})
        if state["world_size"] != self.size:
            totals.local_micro_steps = 0
        if (window := state.get("window")) is None:
            return Loaded(totals, noise)
        for what, then, now in (
            ("world size", state["world_size"], self.size),
            ("rank", state["rank"], self.rank),
            ("backend", state["backend"], self.backend.name),
            ("sharding", window["sharded"], self.backend.model.sharded),
        ):
            if then != now:
                raise ConfigError(
                    f"The state holds an open window of {what} {then}, but this is {what} {now}. "
                    "Give each rank its own state on the same layout, or use a state saved at a boundary."
                )
        return Loaded(
            totals, noise, self._parse_window(_migrated(window) if state["format"] == 1 else window)
        )

    def _parse_gradients(self, saved: Mapping[str, Any]) -> Grads:
        gradients = self.backend.gradients
        grads: Grads = [None] * len(gradients.params)
        trained = {id(param): i for i, param in enumerate(gradients.params)}
        for position, grad in saved.items():
            index = trained.get(id(self.params[int(position)]))
            if index is None:
                raise ConfigError(
                    f"The state has a gradient for parameter {position}, which is frozen. Unfreeze it."
                )
            grads[index] = copy = gradients.arithmetic.copy(grad, index)
            if not self.backend.model.sharded and tuple(copy.shape) != gradients.specs[index].shape:
                raise ValueError(f"gradient {position} has the shape {list(copy.shape)}")
        return grads

    def _parse_window(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        progress = int(saved["micro_steps"]), float(saved["weight"]), bool(saved["due"])
        notes = Notes(**{name: float(saved["notes"][name]) for name in vars(Notes())})
        sums = {
            name: (
                Gain(float(total["scale"]), float(total["span"])),
                self._parse_gradients(total["gradients"]),
                [float(total[key]) for key in ("loss", "known", "unread")],
            )
            for name, total in saved["sums"].items()
        }
        if saved["half"] and not self.sums.half:
            raise ConfigError(
                "The state's open window trains a float16 or bfloat16 parameter, which is frozen here. "
                "Unfreeze it, or use a state saved at a boundary."
            )
        if sums.keys() - {PLAIN} and self.no_terms:
            raise ConfigError(f"The state's open window has terms. {self.no_terms}")

        def reopen() -> None:
            self.window.micro_steps, self.window.weight, self.window.due = progress
            self.sums.notes = notes
            for name, (gain, grads, figures) in sums.items():
                self.sums.by_name[name] = Sum(gain, self.sums.store(name, grads), *figures)

        return reopen
