"""What a second PyTorch rank gains for a DeePMD-kit recipe: a shared batch, and batches dealt by their atoms.

    python benchmarks/deepmd_sharing.py [--inputs FOLDER] [--effort 1]

Each figure is the time an update of whole training, data loading included, with the default loader workers.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from harness import figures
from harness.figures import paired, table
from harness.inputs import arguments, build_trainer, config_of, for_child, has_inputs
from harness.processes import hand_back, measured

Turns = dict[str, list[list[float]]]
"""For each contender's turns, this rank's seconds an update and its share of them spent in collectives."""


class Clock:
    def __init__(self) -> None:
        import torch.distributed as dist
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self._stamps: list[tuple[float, float]] = []
        self._waited = 0.0
        register_optimizer_step_post_hook(lambda *_: self._stamps.append((time.perf_counter(), self._waited)))
        for name in ("all_reduce", "all_gather", "all_gather_object", "all_to_all_single", "broadcast"):
            setattr(dist, name, self._timed(getattr(dist, name)))
        dist.Work.wait = self._timed(dist.Work.wait)

    def _timed(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start, before = time.perf_counter(), self._waited
            result = real(*args, **kwargs)
            self._waited = before + time.perf_counter() - start  # so a call inside another counts once
            return result

        return call

    def turn(self, trainer: Any, keys: dict[str, Any]) -> list[float]:
        import accum.deepmd

        accum.deepmd.wrap(trainer, **keys)
        self._stamps.clear()
        trainer.run()
        seconds, waiting = np.subtract(self._stamps[-1], self._stamps[1])  # the readers have started by then
        return [seconds / (len(self._stamps) - 2), waiting / seconds]


def water(inputs: Path, rounds: int) -> Turns:
    """One rank takes its turns in the same launch, as the machine's speed drifts from one launch to the next.

    "apart" is both processes at once, each alone on half the batch: the most that two ranks could gain.
    """
    import torch.distributed as dist

    keys, clock = {"step_unit": "update", "global_acc_freq": 1}, Clock()
    sizes = {"one rank": 8, "apart": 4}
    trainers = {
        name: build_trainer("pt", config_of(inputs, "water", n, 8, accum=keys)) for name, n in sizes.items()
    }
    dist.init_process_group("gloo")
    trainers["shared"] = build_trainer("pt", config_of(inputs, "water", 8, 8, accum=keys))
    turns: Turns = {name: [] for name in trainers}
    first = dist.get_rank() == 0
    for name in figures.turns(trainers, rounds):
        dist.barrier()
        if first or name != "one rank":
            with mock.patch.object(dist, "is_initialized", lambda name=name: name == "shared"):
                turns[name].append(clock.turn(trainers[name], keys))
    dist.barrier()
    return turns


def mixed(inputs: Path, rounds: int) -> Turns:
    import torch.distributed as dist

    from accum.plan import passes as planner

    dist.init_process_group("gloo")
    keys = {"step_unit": "update", "global_acc_freq": 8}
    config = config_of(inputs, "water", 1, 14, accum=keys)
    molecules = config_of(inputs, "combustion", 1, 1)["training"]["training_data"]["systems"]
    config["training"]["training_data"]["systems"] += molecules
    config["training"]["training_data"]["sys_probs"] = [1 / 6] * 6
    config["model"]["type_map"].append("C")
    config["model"]["descriptor"]["sel"].append(4)
    trainer, clock = build_trainer("pt", config), Clock()
    dealers = {
        "by atoms": planner.deal,
        "in turn": lambda sizes, ranks, *_: planner.in_turn(len(sizes), ranks),
    }
    turns: Turns = {name: [] for name in dealers}
    for name in figures.turns(dealers, rounds):
        with mock.patch.object(planner, "deal", dealers[name]):
            turns[name].append(clock.turn(trainer, keys))
    return turns


def _of_both(ranks: list[Turns], name: str) -> tuple[Any, str]:
    """The mean seconds of each turn, and the idle share."""
    seconds, idle = np.mean([turns[name] for turns in ranks], axis=0).T
    return seconds, f"{np.median(idle):.0%}"


def main() -> None:
    flags = arguments(__doc__).parse_args()
    if flags.one:
        Path(rank := os.environ["RANK"]).mkdir()
        os.chdir(rank)  # each process saves what it trains alone
        work = water if flags.one == ["water"] else mixed
        hand_back(work(flags.inputs, max(2, round(16 * flags.effort))), int(rank))
    elif has_inputs(flags):
        ranks = measured(for_child(__file__, flags, "water"), 2)
        alone, (shared, idle) = np.array(ranks[0]["one rank"])[:, 0], _of_both(ranks, "shared")
        apart = np.max([turns["apart"] for turns in ranks], axis=0)[:, 0]
        rows = [
            ["Water, batch 8, global_acc_freq 1", "one rank", paired(alone, shared), idle],
            ["The same in two processes that never meet", "one rank", paired(alone, apart), ""],
        ]
        ranks = measured(for_child(__file__, flags, "mixed"), 2)
        (ours, idle), (theirs, other) = (_of_both(ranks, name) for name in ("by atoms", "in turn"))
        work = "Water and combustion, 8 batches"
        rows.append([work, "dealing in turn", paired(theirs, ours), f"{idle}, against {other}"])
        table("Two PyTorch ranks", ["work", "against", "times as fast", "idle share"], rows)


if __name__ == "__main__":
    main()
