"""Runs a trainer's console script, and can step in at a given update. Only the engine is hooked for that.

python -m conformance.child OPTIONS_AS_JSON module:function ARGS...
"""

import importlib
import json
import operator
import os
import signal
import sys
import time
from pathlib import Path

SCRIPTS = {"nequip.scripts.train:main": "nequip-train"}


def _at_update(number, action):
    """Call `action` when the gradient of that update, counted from 1, is complete."""
    from accum import Accumulator

    pool = Accumulator._pool

    def pool_after_action(self, running):
        if self.counters.updates + 1 == number and not done:
            done.append(True)
            action()
        return pool(self, running)

    done, Accumulator._pool = [], pool_after_action


def _wait_for_the_test():
    Path("waiting").touch()
    while Path("waiting").exists():
        time.sleep(0.05)


def _spoil_cut_frames():
    """A planted bug: the gradient of whatever is cut into atoms is a thousandth off."""
    from accum.passes import cut_layers, runner

    run, cut = cut_layers.Cutter.run, runner.CutBatch.of_atoms

    def spoilt(tensor):
        return tensor if tensor is None else tensor + 1e-3 * (tensor - tensor.detach())

    def cut_badly(potential, batch, pieces, predict, *rest):
        return cut(potential, batch, pieces, lambda at: {k: spoilt(v) for k, v in predict(at).items()}, *rest)

    cut_layers.Cutter.run = lambda *given: {name: spoilt(value) for name, value in run(*given).items()}
    runner.CutBatch.of_atoms = cut_badly


def _share_frames(events):
    """Frames of any size are shared. `events` has what happens to rank 1, by the number of the update."""
    from accum.passes.halo import Halo
    from accum.plan import regions
    from accum.runs.updates import Updater

    add, bisected, moved, now = Updater._add, regions._bisected, Halo._moved, {}

    def add_update(self, acc, *given, **named):
        now.update(
            event=events.get(str(acc.counters.updates + 1)), rank=self._stopper.ranks.rank, transfers=0
        )
        return add(self, acc, *given, **named)

    def divide(atoms, keys, work, ranks):
        if now["event"] != "empty":
            return bisected(atoms, keys, work, ranks)
        now["event"] = None
        first, *others = bisected(atoms, keys, work, ranks - 1)
        return [first, atoms[:0], *others]

    def move(*given, **named):
        now["transfers"] += 1
        if now["rank"] == 1 and now["transfers"] == 3:  # which is inside a backward pass
            for _ in range(2 * (now["event"] == "signals")):
                signal.raise_signal(signal.SIGTERM)
            if now["event"] in ("memory", "error"):
                raise RuntimeError("CUDA out of memory." if now["event"] == "memory" else "a planted fault")
        return moved(*given, **named)

    def end_in_order():
        Path(f"rank {now['rank']} has ended").touch()
        deadline = time.monotonic() + 60
        while not Path("rank 0 has ended").exists() and time.monotonic() < deadline:
            time.sleep(0.05)

    regions.LEAST_GAIN, regions._bisected, Updater._add, Halo._moved = 0, divide, add_update, move
    return end_in_order


def _change(target):
    """As in a later release of the trainer, the function takes other arguments."""
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    owner = (
        operator.attrgetter(owner)(importlib.import_module(module))
        if owner
        else importlib.import_module(module)
    )
    setattr(owner, name, lambda something_else: None)


def main(options, script, *arguments):
    if "signal" in options:
        _at_update(options["update"], lambda: os.kill(os.getpid(), signal.Signals[options["signal"]]))
    if options.get("waits"):
        _at_update(options["update"], _wait_for_the_test)
    if options.get("spoils"):
        _spoil_cut_frames()
    if options.get("changes"):
        _change(options["changes"])
    module, _, function = script.partition(":")
    sys.argv = [SCRIPTS.get(script, module), *arguments]
    at_the_end = _share_frames(options["shares"]) if "shares" in options else lambda: None
    try:
        sys.exit(getattr(importlib.import_module(module), function)())
    finally:
        at_the_end()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), *sys.argv[2:])
