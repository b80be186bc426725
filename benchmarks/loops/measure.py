"""One measurement of run.py's, in one process or on each rank of a launch."""

from __future__ import annotations

import argparse
import functools
import gc
import time
import warnings
from typing import Any

from harness import figures, processes

import accum
from loops import losses, paths
from loops.contenders import ACC_FREQ, SHAPES, SUITES, Window

# Rounds for each build, and windows in each contender's turn.
EFFORT = {
    "torch": {"tiny": (30, 8), "many": (40, 1), "wide": (16, 1)},
    "paddle": {"tiny": (30, 8), "many": (15, 1), "wide": (5, 1)},
}
# Where a model happens to lie in memory moves its time by a few percent, so each is built several times.
BUILDS = 4
PHASES = {
    "backward": "gradients.backward",
    "optimizer": "optimizer.step",
    "collective": "link.allreduce",
    "packing": "link.pack link.unpack gradients.set",
    "norm and clip": "arithmetic.sum_squares arithmetic.scale",
    "bookkeeping": "acc._enter acc._backward acc._exit",
}
# Depth, width and acc_freq.
SCALES = {
    "base": (10, 320, ACC_FREQ),
    "10 x tensors": (100, 320, ACC_FREQ),
    "10 x parameters": (10, 1012, ACC_FREQ),
    "10 x acc_freq": (10, 320, 10 * ACC_FREQ),
}


def interleave(suite: Any, windows: dict[str, Window], rounds: int, turn: int) -> dict[str, list[float]]:
    """Seconds a window, for each contender in each round."""
    times: dict[str, list[float]] = {name: [] for name in windows}
    for name in figures.turns(windows, 1 + rounds):
        if suite.ranks > 1:
            suite.dist.barrier()
        suite.synchronize()
        start = time.perf_counter()
        for _ in range(turn):
            windows[name]()
        suite.synchronize()
        times[name].append((time.perf_counter() - start) / turn)
    return {name: seconds[1:] for name, seconds in times.items()}  # the first round warms up


def profile(window: Any, count: int) -> dict[str, float]:
    """The share of accum's window that each phase takes, from timers around its internal calls."""
    acc, spent = window.acc, dict.fromkeys(PHASES, 0.0)
    backend = acc._backend
    owners = {**backend._asdict(), "acc": acc, "link": backend.model.link}
    owners.update(arithmetic=backend.gradients.arithmetic, optimizer=backend.optimizers.stepped[0])

    def timed(phase: str, call: Any, *args: Any, **kwargs: Any) -> Any:
        start, nested = time.perf_counter(), sum(spent.values())
        result = call(*args, **kwargs)
        spent[phase] += time.perf_counter() - start - (sum(spent.values()) - nested)
        return result

    for phase, calls in PHASES.items():
        for owner, name in (call.split(".") for call in calls.split()):
            if owners[owner] is not None:
                setattr(owners[owner], name, functools.partial(timed, phase, getattr(owners[owner], name)))
    start = time.perf_counter()
    for _ in range(count):
        window()
    total = time.perf_counter() - start
    spent = {"forward": total - sum(spent.values()), **spent}
    return {phase: seconds / total for phase, seconds in spent.items()}


def host_synchronisations(suite: Any) -> dict[str, int]:
    model = suite.wrap(suite.model(*SHAPES["many"]))
    acc = accum.Accumulator(model, suite.optimizer(model), ACC_FREQ, max_grad_norm=1e-3)
    counts = []
    for x, y in suite.data(SHAPES["many"][1]) * 2:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            suite.torch.cuda.set_sync_debug_mode("warn")
            with acc.micro_step() as step:
                step.backward(suite.mse(model(x), y))
            suite.torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("called a synchronizing" in str(w.message) for w in caught))
    return {"inside a window": sum(counts[ACC_FREQ:-1]), "at the boundary": counts[-1]}


def speed(suite: Any, effort: float, shapes: list[str]) -> dict[str, Any]:
    result: dict[str, Any] = {"version": suite.version, "times": {}, "profile": {}}
    for shape in shapes:
        size, (rounds, turn) = SHAPES[shape], EFFORT[suite.name][shape]
        rounds = max(2, round(rounds * effort))
        builds = result["times"][shape] = []
        for build in range(BUILDS):
            windows = {"by hand": suite.by_hand(*size), "accum": suite.with_accum(*size)}
            if build % 2:
                windows["accum, noise_scale"] = suite.with_accum(*size, noise_scale=True)
            else:
                windows.update({"floor": suite.floor(*size), **suite.peers(*size)})
            gc.collect()
            builds.append(interleave(suite, windows, rounds, turn))
        result["profile"][shape] = profile(windows["accum"], max(1, rounds // 3) * turn)
    if suite.device == "cuda" and hasattr(suite, "torch"):
        result["host synchronisations"] = host_synchronisations(suite)
    return result


def fast_paths(suite: Any, shape: str, effort: float) -> list[dict[str, list[float]]]:
    rounds, turn = EFFORT[suite.name][shape]
    rounds = max(2, round(rounds * effort / 2))
    return [interleave(suite, paths.windows(suite, SHAPES[shape]), rounds, turn) for _ in range(BUILDS)]


def scaling(suite: Any, effort: float) -> dict[str, list[float]]:
    windows = {name: suite.with_accum(*size) for name, size in SCALES.items()}
    return interleave(suite, windows, max(2, round(5 * effort)), 1)


def memory(suite: Any) -> dict[str, float]:
    """The peak of resident memory, in gradients, for a model with its Adam state: 4 with no overhead."""
    result, keep = {}, [suite.with_accum(*SHAPES["tiny"])]
    suite.wrap = lambda model: model  # a wrapper's own buckets are not accum's
    world = (
        None
        if suite.ranks == 1
        else suite.dist.group.WORLD
        if hasattr(suite, "torch")
        else suite.dist.get_group()
    )
    for name, (depth, width, acc_freq) in SCALES.items():
        gc.collect()
        before = processes.resident(trim=True)
        keep.append(suite.with_accum(depth, width, acc_freq, group=world))
        processes.reset_peak()
        keep[-1]()
        result[name] = (processes.peak_resident() - before) / (4 * depth * width * (width + 1))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "scaling", "memory", "losses", "paths"])
    parser.add_argument("framework", choices=list(SUITES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--effort", type=float, default=1.0)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES))
    flags = parser.parse_args()
    result: Any
    suite = SUITES[flags.framework](flags.device)
    if flags.what == "speed":
        result = speed(suite, flags.effort, flags.shapes)
    elif flags.what == "paths":
        result = {shape: fast_paths(suite, shape, flags.effort) for shape in flags.shapes}
    elif flags.what == "losses":
        result = interleave(suite, losses.windows(suite), max(2, round(60 * flags.effort)), 1)
    else:
        result = scaling(suite, flags.effort) if flags.what == "scaling" else memory(suite)
    if suite.ranks > 1:
        suite.dist.barrier()
        if flags.framework == "torch":
            suite.dist.destroy_process_group()
    processes.hand_back(result, suite.rank)


if __name__ == "__main__":
    main()
