"""What a second PyTorch rank gains for a DeePMD-kit recipe: a shared batch, and batches dealt by their atoms.

    python benchmarks/deepmd_sharing.py [--inputs FOLDER] [--effort 1]

Each figure is the time an update of whole training, data loading included, with the default loader workers.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from deepmd_packing import arguments, build, config_of, has_inputs, measure
from run import paired, table

Turns = dict[str, list[list[float]]]
"""For each contender's turns, this rank's seconds an update and its share of them spent in collectives."""


class Clock:
    def __init__(self) -> None:
        import torch.distributed as dist

        from accum.backends.torch.link import TorchLink
        from accum.deepmd.run.loop import TrainingLoop

        def train(*args: Any, real: Any = TrainingLoop.train) -> None:
            real(*args)
            self._stamps.append((time.perf_counter(), self._waited))

        self._stamps: list[tuple[float, float]] = []
        self._waited, TrainingLoop.train = 0.0, train
        TorchLink.allreduce = self._timed(TorchLink.allreduce)
        dist.all_gather_object = self._timed(dist.all_gather_object)

    def _timed(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.perf_counter()
            result = real(*args)
            self._waited += time.perf_counter() - start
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
    trainers = {name: build("pt", config_of(inputs, "water", n, 8, accum=keys)) for name, n in sizes.items()}
    dist.init_process_group("gloo")
    trainers["shared"] = build("pt", config_of(inputs, "water", 8, 8, accum=keys))
    turns: Turns = {name: [] for name in trainers}
    generator, first = np.random.default_rng(0), dist.get_rank() == 0
    for name in (name for _ in range(rounds) for name in generator.permutation(list(trainers)).tolist()):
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
    trainer, clock, generator = build("pt", config), Clock(), np.random.default_rng(0)
    dealers = {
        "by atoms": planner.deal,
        "in turn": lambda sizes, ranks, *_: planner.in_turn(len(sizes), ranks),
    }
    turns: Turns = {name: [] for name in dealers}
    for name in (name for _ in range(rounds) for name in generator.permutation(list(dealers)).tolist()):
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
        result = Path(f"rank-{os.environ['RANK']}.json").resolve()
        result.with_suffix("").mkdir()
        os.chdir(result.with_suffix(""))  # each process saves what it trains alone
        work = water if flags.one == ["water"] else mixed
        result.write_text(json.dumps(work(flags.inputs, max(2, round(16 * flags.effort)))))
    elif has_inputs(flags):
        ranks = measure(__file__, flags, 2, "water")
        alone, (shared, idle) = np.array(ranks[0]["one rank"])[:, 0], _of_both(ranks, "shared")
        apart = np.max([turns["apart"] for turns in ranks], axis=0)[:, 0]
        rows = [
            ["Water, batch 8, global_acc_freq 1", "one rank", paired(alone, shared), idle],
            ["The same in two processes that never meet", "one rank", paired(alone, apart), ""],
        ]
        ranks = measure(__file__, flags, 2, "mixed")
        (ours, idle), (theirs, other) = (_of_both(ranks, name) for name in ("by atoms", "in turn"))
        work = "Water and combustion, 8 batches"
        rows.append([work, "dealing in turn", paired(theirs, ours), f"{idle}, against {other}"])
        table("Two PyTorch ranks", ["work", "against", "times as fast", "idle share"], rows)


if __name__ == "__main__":
    main()
