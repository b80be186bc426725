"""Paddle's loader threads end with the command."""

import math
import threading

import numpy as np
import pytest

import accum
from accum.deepmd.trainers import prefetch

from . import systems
from .jobs import build, by_updates, call, inside, only, training


@only("pd")
@pytest.mark.parametrize("order", ["global", "stock"])
@pytest.mark.parametrize(("command", "status"), [("train", 0), ("train", 1), ("verify", 0)])
def test_no_loader_thread_outlives_the_command(bench, workers, children, order, command, status):
    """One that is still reading when Python exits prints a traceback, or aborts the process."""
    workers(None)
    values = systems.frames(100)  # more than the loaders read ahead
    values["force"] *= math.nan if status else 1
    data = {"systems": systems.write(bench.folder / "long", values), "batch_size": 1}
    job = bench.job(by_updates(data_order=order), training(training_data=data, validation_data=data))
    before = set(threading.enumerate())
    assert call("accum", "pd", [command, *job.arguments()[1:]], job.folder) == status
    assert set(threading.enumerate()) <= before and not children()


@only("pd")
def test_wrap_ends_the_threads_that_stock_has_started(bench, workers, children):
    workers(None)
    data = {"systems": systems.write(bench.folder / "long", systems.frames(100)), "batch_size": 1}
    job, before = bench.job(training(training_data=data, validation_data=data)), set(threading.enumerate())
    with inside(job.folder):
        trainer = build(job)
        assert set(threading.enumerate()) - before
        accum.deepmd.wrap(trainer, 2)
        trainer.run()
    assert set(threading.enumerate()) <= before and not children()


def test_a_read_that_hangs_spares_no_other_loader_and_older_ones_go_on(paddle_kit, monkeypatch):
    io, reading, release = paddle_kit.lib.io, threading.Event(), threading.Event()

    class Numbers(io.IterableDataset):
        def __iter__(self):
            return iter(np.arange(100.0))

    class Stuck(io.IterableDataset):
        def __iter__(self):
            reading.set()
            release.wait(60)
            yield 0.0

    monkeypatch.setattr(prefetch, "_PATIENCE", 1.0)
    older = iter(io.DataLoader(Numbers()))
    with prefetch.stopped_afterwards():
        stuck, newer = iter(io.DataLoader(Stuck())), iter(io.DataLoader(Numbers()))
        assert reading.wait(60)
    alive = stuck._thread.is_alive(), newer._thread.is_alive()
    release.set()
    assert alive == (True, False) and len(list(older)) == 100
