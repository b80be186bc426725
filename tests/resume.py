"""`save` trains and saves before every micro-step; `resume`, in a new process, goes on from each save."""

import sys
from pathlib import Path

import kits
from engine.test_scaler import make_scaler
from problems import Run, batches

name, ranks, phase = sys.argv[1:]
kit, rank = kits.make(name), 0
if ranks != "1":
    kit.start_ranks()
    rank = kit.rank
data = batches([3, 1, 7, 2, 50, 1, 1, 4], seed=rank, heads=(("a", "c"), ("b",))[rank])
VARIANTS = {
    "plain": lambda: {"acc_freq": 3, "max_grad_norm": 0.5, "noise_scale": True},
    "ramp": lambda: {"acc_freq": lambda updates: 2 + updates, "budget": 40},
    "scaled": lambda: {"acc_freq": 3, "scaler": make_scaler(kit, 1000.0, grow_after=2)},
}
resumed = 0


def build(variant):
    if name == "paddle":
        kit.lib.utils.unique_name.switch()  # its optimizers save their state under generated names
    options = VARIANTS[variant]()
    run = Run(kit, wrap=kit.wrap if ranks != "1" else None, **options)
    parts = {"model": run.bare, "optimizer": run.optimizer, "scheduler": run.scheduler}
    return run, parts, options.get("scaler")


def outcome(run):
    return repr((run.weights.tolist(), run.acc.counters, run.acc._noise.estimate()))


for variant in VARIANTS:
    as_tensor = variant == "scaled"
    if phase == "save":
        run, parts, scaler = build(variant)
        for i in range(len(data) + 1):
            state = {key: part.state_dict() for key, part in parts.items()}
            state |= {"acc": run.acc.state_dict(), "scaler": scaler.state_dict() if scaler else 0}
            kit.save(state, f"{variant}-{i}-{rank}")
            run.feed(data[i : i + 1], as_tensor)
        Path(f"{variant}-{rank}.txt").write_text(outcome(run.finish()))
        continue
    for i in range(len(data) + 1):
        run, parts, scaler = build(variant)
        state = kit.load(f"{variant}-{i}-{rank}")
        for key, part in parts.items():
            kit.restore(part, state[key])
        if scaler:
            scaler.load_state_dict(state["scaler"])
        run.acc.load_state_dict(state["acc"])
        got = outcome(run.finish(data[i:], as_tensor=as_tensor))
        assert got == Path(f"{variant}-{rank}.txt").read_text(), (variant, i)
        resumed += 1
if phase == "resume":
    Path(f"resumed-{rank}").write_text(str(resumed))
