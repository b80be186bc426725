"""Reads batches ahead of time, in processes, and keeps DeePMD-kit's readers from racing each other."""

from __future__ import annotations

import functools
import gc
import multiprocessing
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from ... import AccumError
from ...patches import Patch
from ...plan.graphs import Graph
from ...plan.memory import cores
from ...runs import signals
from .. import patches
from ..internals import log
from . import neighbours
from .neighbours import Reach
from .sampler import BatchSpec, Source

Sources = Mapping[tuple[str, bool], Source]
"""The data, by task and by whether it is for training."""


class RawBatch(NamedTuple):
    """A batch as a reader returns it: NumPy arrays, and the neighbours of its frames."""

    arrays: dict[str, Any]
    graphs: tuple[Graph | None, ...]


_MOST_ON_HOST, _MOST_ON_DEVICE = 4, 32  # reading processes, by where the model runs
_PATIENCE = 10.0  # seconds for which a worker is waited for as it starts, and after a signal to stop
_FORKS = 3  # attempts to start one worker
_header = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_header.acquire, after_in_parent=_header.release, after_in_child=_header.release
    )


class _InPlace(Executor):
    """An executor that runs each call at once, in the calling thread."""

    def __init__(self, max_workers: int) -> None:
        """Take the argument of `ThreadPoolExecutor`, and start no threads."""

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

    def locked(patch: Patch) -> AbstractContextManager[None]:
        method = patch.original()

        @functools.wraps(method)
        def call(*args: Any) -> Any:
            with _header:
                return method(*args)

        return patch.replace(call)

    with patches.READER_THREADS.replace(_InPlace), locked(patches.COUNT_FRAMES), locked(patches.OPEN_ARRAY):
        yield


def _read(sources: Sources, reaches: Mapping[str, Reach], specs: Sequence[BatchSpec]) -> list[RawBatch]:
    read = [sources[spec.task, spec.training].read(spec.frames) for spec in specs]
    return [
        RawBatch(arrays, neighbours.of_batch(arrays, reaches[spec.task]) if spec.task in reaches else ())
        for spec, arrays in zip(specs, read, strict=True)
    ]


def _serve(read: Callable[[Sequence[BatchSpec]], list[RawBatch]], pipe: Connection) -> None:
    """Answer requests for batches in a worker process, until the parent ends."""
    gc.freeze()  # what the parent left as garbage may hold a device's memory
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    os.write(pipe.fileno(), b".")  # it has started
    while True:
        specs = pipe.recv()
        try:
            pipe.send(read(specs))
        except Exception as error:
            error.__dict__["__notes__"] = [f"In a process that reads the data:\n{traceback.format_exc()}"]
            pipe.send(error)


class _Workers:
    """The processes that read batches.

    Each has a pipe of its own, which closes when it dies, even in the middle of an answer.
    `ProcessPoolExecutor` has one for all, and would wait for the rest of that answer for ever.
    """

    def __init__(self, read: Callable[[Sequence[BatchSpec]], list[RawBatch]], workers: int) -> None:
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._read, self._warned = read, False
        self._processes = [self._fork() for _ in range(workers)]
        self._threads = ThreadPoolExecutor(workers)

    def _fork(self) -> BaseProcess:
        """Start a worker, and start it again if it hangs. One that hangs each time counts as dead.

        A forked process first frees what its parent's other threads held, which can wait for them for ever.
        """
        fork = multiprocessing.get_context("fork")
        for _ in range(_FORKS):
            ours, theirs = fork.Pipe()
            (process := fork.Process(target=_serve, args=(self._read, theirs), daemon=True)).start()
            theirs.close()
            if ours.poll(_PATIENCE) and os.read(ours.fileno(), 1):
                break
            process.kill()
            process.join(_PATIENCE)
        self._idle.put(ours)
        return process

    def _ask(self, specs: Sequence[BatchSpec]) -> list[RawBatch] | None:
        """Have the next idle worker read the batches. Return None if that worker is dead."""
        pipe = self._idle.get()
        try:
            pipe.send(specs)
            answer = pipe.recv()
        except (EOFError, OSError):
            return None
        finally:
            self._idle.put(pipe)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def start(self, specs: Sequence[BatchSpec]) -> Callable[[], list[RawBatch]]:
        future = self._threads.submit(self._ask, specs)

        def result() -> list[RawBatch]:
            while not wait([future], timeout=0.5).done:
                if signals.waited() > _PATIENCE:
                    raise AccumError(
                        "The run was asked to stop, and a process that reads the data does not answer. Check "
                        "the data's disk, and go on with --resume."
                    )
            if (batches := future.result()) is not None:
                return batches
            if not self._warned:
                self._warned = True
                log.warning(
                    "accum: a process that reads the data died, perhaps for lack of memory. The training "
                    "process now reads its batches, which may be slower. Consider a lower NUM_WORKERS."
                )
            return self._read(specs)

        return result

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.join(_PATIENCE)


def most_workers(on_host: bool) -> int:
    """Return the number of reading processes that a rank may start. On the host its passes need cores too."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 0
    default = min(cores(), _MOST_ON_HOST if on_host else _MOST_ON_DEVICE)
    return max(0, int(os.environ.get("NUM_WORKERS", default)))


class Reader:
    """Reads batches ahead of training, in processes, since a thread would take the interpreter's lock."""

    def __init__(self, sources: Sources, reaches: Mapping[str, Reach], on_host: bool = True) -> None:
        """The reader also finds the neighbours for the tasks in `reaches`."""
        self._sources, self._reaches = sources, reaches
        self.workers = most_workers(on_host) * all(source.forkable for source in sources.values())
        self._running: _Workers | None = None

    def start(self, specs: Sequence[BatchSpec]) -> Callable[[], list[RawBatch]]:
        """Begin to read. The function that this returns waits for the batches."""
        if not self.workers:
            return functools.partial(self.read, specs)
        if self._running is None:
            self._running = _Workers(self.read, self.workers)
        return self._running.start(specs)

    def read(self, specs: Sequence[BatchSpec]) -> list[RawBatch]:
        """Read the batches at once, in the calling process."""
        return _read(self._sources, self._reaches, specs)

    def close(self) -> None:
        if self._running is not None:
            self._running.close()
            self._running = None
