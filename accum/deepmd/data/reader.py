"""Reads batches ahead of time, in processes, and keeps DeePMD-kit's readers from racing each other."""

from __future__ import annotations

import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

from ... import AccumError
from ..internals import replaced
from .order import Pick, Source

Sources = Mapping[tuple[str, bool], Source]
"""By task, and by whether it is for training."""
Arrays = list[dict[str, Any]]

_header = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_header.acquire, after_in_parent=_header.release, after_in_child=_header.release
    )


class _InPlace(Executor):
    def __init__(self, max_workers: int) -> None:
        """There are none."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(fn(*args, **kwargs))
        return future


@contextmanager
def without_races() -> Iterator[None]:
    """Has one thread at a time parse a `.npy` header.

    NumPy parses it with `ast`, which in some Pythons keeps one count of depth for all threads, and raises
    SystemError if two overlap. Stock opens systems in several threads, and starts one more for each array
    of each frame, which also costs more than the read.
    """
    from deepmd.utils import data

    def locked(name: str) -> Callable[..., Any]:
        method = getattr(data.DeepmdData, name)

        def call(*args: Any) -> Any:
            with _header:
                return method(*args)

        return call

    methods = {name: locked(name) for name in ("_get_nframes", "_get_memmap")}
    with replaced(data, ThreadPoolExecutor=_InPlace), replaced(data.DeepmdData, **methods):
        yield


def _read(sources: Sources, picks: Sequence[Pick]) -> Arrays:
    return [sources[pick.task, pick.training].read(pick.frames) for pick in picks]


_inherited: dict[tuple[str, bool], Source] = {}  # in a worker


def _read_inherited(picks: Sequence[Pick]) -> Arrays:
    return _read(_inherited, picks)


def _become_worker(sources: Sources) -> None:
    _inherited.update(sources)
    gc.freeze()  # what the parent left as garbage may hold a device's memory
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _workers(sources: Sources) -> int:
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if not (can_fork and all(source.forkable for source in sources.values())):
        return 0
    return max(0, int(os.environ.get("NUM_WORKERS", min(4, len(os.sched_getaffinity(0))))))


class Reader:
    """Its workers are processes, since a thread would take the interpreter's lock from training."""

    def __init__(self, sources: Sources) -> None:
        self._sources, self.workers = sources, _workers(sources)
        self._pool: Executor | None = None

    def start(self, picks: Sequence[Pick]) -> Callable[[], Arrays]:
        """Begin to read. The function that this returns waits for the batches."""
        if not self.workers:
            return functools.partial(self.read, picks)
        if self._pool is None:
            fork = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(self.workers, fork, _become_worker, (self._sources,))
        with _naming_a_death():
            return _naming_a_death()(self._pool.submit(_read_inherited, picks).result)

    def read(self, picks: Sequence[Pick]) -> Arrays:
        """Here and now."""
        return _read(self._sources, picks)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None


@contextmanager
def _naming_a_death() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor as error:
        raise AccumError(
            "A process that reads the data died, perhaps for lack of memory. Go on with --resume, and set "
            "NUM_WORKERS lower; with 0 the training process reads."
        ) from error
