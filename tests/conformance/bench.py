"""Runs one trainer's commands, each in a process and a folder of its own, and reads what they wrote."""

import functools
import itertools
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import launch
import numpy as np

from . import frames, server
from .trainer import Recipe, Trainer

TOLERANCE = {"float64": 1e-10, "float32": 2e-4}


def _as_users_have_it():
    """Other tests keep DeePMD-kit from forking its readers."""
    kept = {name: value for name, value in os.environ.items() if name != "NUM_WORKERS"}
    return mock.patch.dict(os.environ, kept, clear=True)


@dataclass
class Run:
    trainer: Trainer
    folder: Path
    status: int
    output: str
    peak: int = 0
    """The most bytes that its process held."""

    @functools.cached_property
    def weights(self):
        return self.trainer.flat(self.trainer.weights(self.folder))

    def journal(self, key):
        return [json.loads(line)[key] for line in self.trainer.journal(self.folder).read_text().splitlines()]

    def assert_matches(self, other, dtype="float64"):
        np.testing.assert_allclose(
            self.weights, other.weights, rtol=0, atol=TOLERANCE[dtype], equal_nan=False
        )


class Bench:
    def __init__(self, trainer, folder):
        self.trainer, self._folder, self._numbers = trainer, folder, itertools.count()
        with _as_users_have_it():
            command = [sys.executable, "-m", "conformance.server", *trainer.imports]
            self._server = subprocess.Popen(
                command, stdin=subprocess.PIPE, text=True, env=launch.environment()
            )
        self.frames = frames.small(trainer.mixed_sizes)
        self.recipe = Recipe(self.data(self.frames))
        self._known = {}

    def close(self):
        self._server.stdin.close()
        self._server.wait(60)

    def new_folder(self):
        (folder := self._folder / str(next(self._numbers))).mkdir()
        return folder

    def data(self, training, validation=None, folder=None):
        """A folder with those frames."""
        folder = folder or self.new_folder()
        self.trainer.write_data(
            folder, training, validation or frames.small(self.trainer.mixed_sizes, 10)[:2]
        )
        frames.write_xyz(folder / "frames.xyz", training)  # for ASE
        return folder

    def start(self, command, folder, options=None, environment=None):
        """Begin a command. The function that this returns waits for its `Run`."""
        output, ended = (self._folder / f"{kind}-{next(self._numbers)}" for kind in ("output", "ended"))
        job = {"folder": folder, "output": output, "ended": ended, "command": [*map(str, command)]}
        job |= {"options": options or {}, "environment": environment or {}}
        print(json.dumps(job, default=str), file=self._server.stdin, flush=True)

        def wait():
            deadline = time.monotonic() + server.LIMIT + 60
            while not ended.exists():
                assert time.monotonic() < deadline and self._server.poll() is None, "the run has not ended"
                time.sleep(0.02)
            status, peak = json.loads(ended.read_text())
            return Run(self.trainer, folder, status, output.read_text(errors="replace"), peak)

        return wait

    def run(self, folder=None, status=0, options=None, environment=None, through=(), **changes):
        """Run the recipe with those changes. `options` are for `child.py`, and `through` goes before it."""
        folder, recipe = folder or self.new_folder(), replace(self.recipe, **changes)
        command = self.trainer.command(folder, recipe)
        if through or recipe.ranks > 1:
            before = [*launch.launcher(self.trainer.framework, recipe.ranks), *through]
            script = [Path(__file__).with_name("child.py"), json.dumps(options or {}), *command]
            with _as_users_have_it():
                done = launch.run([*before, *script], folder, check=False, **environment or {})
            run = Run(self.trainer, folder, *done)
        else:
            run = self.start(command, folder, options, environment)()
        assert status in (None, run.status), run.output[-5000:]
        return run

    def once(self, **changes):
        """A run that several tests read, and none changes."""
        if (key := repr(sorted(changes.items()))) not in self._known:
            self._known[key] = self.run(**changes)
        return self._known[key]

    @functools.cached_property
    def dense(self):
        """A recipe for two large frames, its run without a limit, and the bytes that the frames add."""
        recipe = {
            "data": self.data(frames.sparse_then_dense()),
            "frames": 2,
            "batches": 1,
            "updates": 2,
            "large": True,
        }
        free = self.run(**recipe, max_atoms=10**6)
        added = free.peak - self.once().peak
        assert added > 400 << 20, (
            f"the model adds only {added >> 20} MB, which is too little to show anything"
        )
        return recipe, free, added

    def large_batch(self, **changes):
        """The trainer alone, with all the frames in each batch."""
        return self.once(alone=True, batch=4, batches=1, **changes)


def contents(folder):
    """Every file but the locks, the inputs, and the logs that each start of a trainer writes to."""
    paths = (
        path for path in folder.rglob("*") if path.is_file() and path.suffix not in (".lock", ".log", ".yaml")
    )
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in paths if p.name not in ("input.json", "waiting")
    }
