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
    sys.exit(getattr(importlib.import_module(module), function)())


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), *sys.argv[2:])
