"""Runs a trainer's own command, and records each update of its optimizer.

    python -m harness.watch [FLAGS] MODULE ARGS...

`Record.read` gives what it wrote. It knows nothing of accum, so it serves the trainers alone and any commit.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import runpy
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from . import processes

COMMAND = ("-m", "harness.watch")
_FILE = "watched.npz"


class Record(NamedTuple):
    """Of rank 0. With `--device cuda`, bytes are those of the GPU's allocator."""

    wall: Any
    """The clock when the optimizer was made, and after each update."""
    cpu: Any
    """Likewise the process's CPU time."""
    cpu_with_children: Any
    imported: int
    """The bytes held once the modules of `--imports` had been imported."""
    before_training: int
    """The bytes held when the optimizer was made."""
    peak: int
    training_peak: int
    """The most since the optimizer was made."""
    weights: Any
    """All that the optimizer has, in one row, after the last update."""
    modules: Any
    """With `--modules`, those of accum in which a function ran during the last update."""
    accum: str
    """The file from which accum was imported, if it was."""

    @classmethod
    def read(cls, folder: Path) -> Record:
        with np.load(folder / _FILE) as saved:
            return cls(**{name: saved[name][()] for name in cls._fields})


class Watcher:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags, self._on_gpu = flags, flags.device == "cuda"
        self._path = Path(_FILE).resolve()  # a trainer may change its folder
        self._times: list[tuple[float, float, float]] = []
        self._weights: Callable[[], list[Any]] = list
        self._modules: set[str] = set()
        self._imported = self._before_training = self._earlier_peak = 0

    def _held(self, trim: bool) -> int:
        return sys.modules["torch"].cuda.memory_allocated() if self._on_gpu else processes.resident(trim)

    def _now(self) -> tuple[float, float, float]:
        wall = processes.clock(self._flags.device, time.perf_counter)
        return wall, time.process_time(), processes.cpu_seconds_with_children()

    def _peak(self) -> int:
        return sys.modules["torch"].cuda.max_memory_allocated() if self._on_gpu else processes.peak_resident()

    def _made(self) -> None:
        self._earlier_peak = max(self._earlier_peak, self._peak())
        self._before_training = self._held(trim=True)
        sys.modules["torch"].cuda.reset_peak_memory_stats() if self._on_gpu else processes.reset_peak()
        if self._flags.room:
            processes.allow_only(self._flags.room, self._flags.device)
        self._times = [self._now()]

    def _stepped(self, parameters: list[Any]) -> None:
        self._times.append(self._now())
        if self._flags.copy_weights:
            parameters = [parameter.detach().clone() for parameter in parameters]
        self._weights = lambda: [parameter.detach().cpu().numpy().ravel() for parameter in parameters]
        if len(self._times) - 1 == self._flags.updates:
            sys.setprofile(None)
            self.save()
            if self._flags.kill:
                os.kill(os.getpid(), signal.SIGKILL)
            os._exit(0)
        self._modules.clear()

    def _note_call(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and (name := str(frame.f_globals.get("__name__"))).startswith("accum."):
            self._modules.add(name)

    def _after(self, owner: type, method: str, then: Callable[[Any], None]) -> None:
        real = getattr(owner, method)

        @functools.wraps(real)
        def call(instance: Any, *args: Any, **kwargs: Any) -> Any:
            result = real(instance, *args, **kwargs)
            then(instance)
            return result

        setattr(owner, method, call)

    def start(self) -> None:
        for name in self._flags.imports:
            importlib.import_module(name)
        if "--pd" in self._flags.command:
            from paddle.optimizer import Adam

            self._after(Adam, "__init__", lambda _: self._made())
            self._after(Adam, "step", lambda optimizer: self._stepped(optimizer._parameter_list))
        else:
            from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

            self._after(Optimizer, "__init__", lambda _: self._made())
            register_optimizer_step_post_hook(
                lambda optimizer, *_: self._stepped([p for g in optimizer.param_groups for p in g["params"]])
            )
        self._imported = self._held(trim=False)
        if self._flags.modules:
            threading.setprofile(self._note_call)
            sys.setprofile(self._note_call)

    def save(self) -> None:
        if os.environ.get("RANK", "0") != "0":
            return
        record = Record(
            *np.transpose(self._times),
            self._imported,
            self._before_training,
            max(self._earlier_peak, self._peak()),
            self._peak(),
            np.concatenate(self._weights()),
            sorted(self._modules),
            getattr(sys.modules.get("accum"), "__file__", ""),
        )
        np.savez(self._path, **record._asdict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--updates", type=int, help="end the process after so many")
    parser.add_argument("--kill", action="store_true", help="end it with SIGKILL")
    parser.add_argument("--copy-weights", action="store_true", help="for a trainer that ends on other ones")
    parser.add_argument("--room", type=int, help="the bytes that training may add; more is refused")
    parser.add_argument("--modules", action="store_true", help="note which of accum's run; this is slow")
    parser.add_argument(
        "--imports", type=lambda names: names.split(","), default=[], help="import these first"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    flags = parser.parse_args()
    sys.argv = list(flags.command)
    (watcher := Watcher(flags)).start()
    try:
        runpy.run_module(flags.command[0], run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        if stop.code:
            raise
    watcher.save()


if __name__ == "__main__":
    main()
