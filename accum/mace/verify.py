"""`--verify`: the gradient of the first update, through accum's passes and through MACE's own step."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .. import ConfigError
from ..passes.frames import Frames
from . import internals, pieces
from .order import Order
from .pieces import Passes
from .team import Team
from .training import Updater, predictor

_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4}


class _Counted(Passes):
    """Notes the pieces of the last batch."""

    parts: list[Frames]

    def run(self, model: Any, batch: Any, call: Any, work: Any, undo: Any = lambda: None) -> Any:
        def noting(forward: Any, parts: list[Frames]) -> Any:
            self.parts = parts
            return work(forward, parts)

        return super().run(model, batch, call, noting, undo)


def verify(
    arguments: dict[str, Any], acc_freq: int, max_atoms: int | str | None, max_frames: float, team: Team
) -> bool:
    """`arguments` are those of `mace.tools.train`. Every rank calls it, and rank 0 prints."""
    model, loader, device = arguments["model"], arguments["train_loader"], arguments["device"]
    say: Callable[[str], object] = print if team.rank == 0 else len
    params, gradients = [param for param in model.parameters() if param.requires_grad], []

    def keep(*_: Any) -> None:
        flat = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten().double() for p in params]
        gradients.append(torch.cat(flat))

    order = Order(loader, acc_freq, team)
    whole = next(order.epoch(whole=True)).to(device)
    whole = _as_much_as_fits(arguments, whole, team, say)
    optimizer = torch.optim.SGD(params, lr=0.0)  # both see the same weights
    wrapper = arguments["distributed_model"]
    step = {name: arguments[name] for name in ("loss_fn", "output_args", "device")}
    step |= {
        "model": model if wrapper is None else wrapper,
        "optimizer": optimizer,
        "ema": None,
        "max_grad_norm": None,
    }
    internals.module("tools.train").take_step(batch=whole.clone(), **step)
    keep()
    optimizer.zero_grad()
    if not (norm := float(gradients[0].norm())) or not math.isfinite(norm):
        raise ConfigError(
            f"MACE's own gradient of the first batch has the norm {norm}. Check the data and the loss."
        )

    own, atoms = order.own_part(whole), int(whole.ptr[-1])
    if max_atoms == "auto" and whole.num_graphs <= max_frames and not team.deals:
        max_atoms = math.ceil(atoms / 2)
        say(f"That batch fits as it is, so this checks --max_atoms {max_atoms}.")
    passes = _Counted(model, "verifying", max_atoms, max_frames, 0)
    updater = Updater({**arguments, **step, "model": model}, passes, order, team, keep)
    updater.take_step(batch=own, **step)
    updater.acc.close()

    error, limit = float((gradients[1] - gradients[0]).norm()) / norm, _TOLERANCE[params[0].dtype]
    error = max(team.gather(error if math.isfinite(error) else math.inf))
    count = sum(team.gather(len(passes.parts)))
    frames = whole.num_graphs if team.deals else sum(team.gather(whole.num_graphs))
    how = "one batch on each rank" if team.size > 1 and not team.deals else "one batch"
    say(f"{frames} frames in {count} piece{'s' * (count > 1)}, against MACE's own step on them as {how}")
    verdict = "OK" if error <= limit else "MISMATCH"
    say(f"  relative error of the gradient: {error:.1e} (limit {limit:.0e}): {verdict}")
    return verdict == "OK"


def _as_much_as_fits(arguments: dict[str, Any], batch: Any, team: Team, say: Callable[[str], object]) -> Any:
    """Its first frames, if MACE alone would run out of memory on all."""
    passes, call = (
        Passes(arguments["model"], "measuring", "auto", math.inf, 0),
        predictor(arguments["output_args"]),
    )
    first = passes.run(arguments["model"], batch, call, lambda _, parts: parts[0].frames)
    if (frames := min(team.gather(first))) < batch.num_graphs:
        say(f"{batch.num_graphs} frames do not fit in memory without accum, so this compares on {frames}.")
    return pieces.frames_of(batch, slice(0, frames))
