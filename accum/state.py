"""The saved form of an accumulator: plain values and tensors, which both frameworks' `save` accept."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from .backends.base import Backend, Grads, Tensor
from .errors import ConfigError
from .noise import NoiseScale
from .ranks import Alone
from .sums import SCALARS, Sums
from .window import Counters, Totals, Window

FORMAT = 1


def _describe(backend: Backend, params: list[Tensor]) -> list[str]:
    return [f"{list(spec.shape)} {spec.dtype}" for spec in map(backend.spec, params)]


def dump(
    backend: Backend, params: list[Tensor], ranks: Alone, totals: Totals, noise: NoiseScale
) -> dict[str, Any]:
    """The state at a boundary. `params` are all the optimizers', so unfreezing does not renumber them."""
    return {
        "format": FORMAT,
        "backend": backend.name,
        "world_size": ranks.size,
        "rank": ranks.rank,
        "parameters": ";".join(_describe(backend, params)),
        "counters": asdict(totals),
        "noise": asdict(noise),
    }


def dump_window(
    backend: Backend, params: list[Tensor], window: Window, sums: Sums, grads: Grads
) -> dict[str, Any]:
    position = {id(param): i for i, param in enumerate(params)}
    scalars = {name: getattr(sums, name) for name in SCALARS}
    return {
        "micro_steps": window.micro_steps,
        "weight": window.weight,
        "due": window.due,
        "sharded": backend.sharded,
        "scalars": {name: float(backend.read(v)) for name, v in scalars.items() if v is not None},
        "gradients": {
            str(position[id(backend.params[i])]): backend.copy(grad, i)
            for i, grad in enumerate(grads)
            if grad is not None
        },
    }


@dataclass
class Loaded:
    """A state that has been checked and converted, so that adopting it cannot fail."""

    totals: Totals
    noise: NoiseScale
    micro_steps: int
    weight: float
    due: bool
    scalars: dict[str, float]
    grads: Grads


def parse(state: Any, backend: Backend, params: list[Tensor], ranks: Alone) -> Loaded:
    if isinstance(state, Counters):
        return Loaded(Totals(**asdict(state)), NoiseScale(), 0, 0.0, False, {}, [])
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise ConfigError("This is not an Accumulator's state. Pass what acc.state_dict() returned.")
    if state["format"] > FORMAT:
        raise ConfigError(
            f"The state has format {state['format']}, and this accum reads up to {FORMAT}. Upgrade accum."
        )
    try:
        return _parse(state, backend, params, ranks)
    except ConfigError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"The state is damaged ({error!r}). Load another checkpoint.") from error


def _parse(state: Mapping[str, Any], backend: Backend, params: list[Tensor], ranks: Alone) -> Loaded:
    saved, mine = state["parameters"].split(";"), _describe(backend, params)
    if saved != mine:
        pairs = (f"{a} there and {b} here" for a, b in zip(saved, mine, strict=False) if a != b)
        detail = next(pairs, f"{len(saved)} there and {len(mine)} here")
        raise ConfigError(f"The state is of another model (parameters: {detail}). Build the same model.")
    totals = Totals(**{k: type(v)(state["counters"][k]) for k, v in asdict(Totals()).items()})
    noise = NoiseScale(**{k: float(state["noise"][k]) for k in asdict(NoiseScale())})
    if state["world_size"] != ranks.size:
        totals.local_micro_steps = 0
    grads: Grads = [None] * len(backend.params)
    window = state.get("window")
    if window is None:
        return Loaded(totals, noise, 0, 0.0, False, {}, grads)
    for what, then, now in (
        ("world size", state["world_size"], ranks.size),
        ("rank", state["rank"], ranks.rank),
        ("backend", state["backend"], backend.name),
        ("sharding", window["sharded"], backend.sharded),
    ):
        if then != now:
            raise ConfigError(
                f"The state holds an open window of {what} {then}, but this is {what} {now}. "
                "Give each rank its own state on the same layout, or use a state saved at a boundary."
            )
    trained = {id(param): i for i, param in enumerate(backend.params)}
    for position, grad in window["gradients"].items():
        index = trained.get(id(params[int(position)]))
        if index is None:
            raise ConfigError(
                f"The state has a gradient for parameter {position}, which is frozen. Unfreeze it."
            )
        grads[index] = backend.copy(grad, index)
        if not backend.sharded and tuple(grads[index].shape) != backend.specs[index].shape:
            raise ValueError(f"gradient {position} has the shape {list(grads[index].shape)}")
    scalars = {name: float(window["scalars"][name]) for name in SCALARS if name in window["scalars"]}
    return Loaded(
        totals,
        noise,
        int(window["micro_steps"]),
        float(window["weight"]),
        bool(window["due"]),
        scalars,
        grads,
    )
