"""Lightning's Slurm requeue, moved out of the signal handler."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..runs.ranks import Ranks
from ..runs.stopping import Stopper
from . import patches


class Requeue:
    """Lightning saves wherever the signal finds it: inside a backward pass, or on each rank at another batch.

    So the signal is only noted, and Lightning's handler is called between two batches, on all ranks at once.
    """

    def __init__(self, trainer: Any, ranks: Ranks, number: int, undo: ExitStack) -> None:
        self._loop, self._stopper = trainer.fit_loop.epoch_loop, Stopper(ranks)
        self._handler: Any = signal.signal(number, lambda *_: self._stopper.receive(number))
        undo.callback(signal.signal, number, self._handler)
        undo.enter_context(patches.END_BATCH.wrap(self._end_batch, on=self._loop))
        undo.enter_context(patches.END_EPOCH.wrap(self._end_epoch, on=trainer.fit_loop))

    def _end_batch(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        stock(fetcher)
        if not self._loop._num_ready_batches_reached():
            self._serve()  # after the last, a resumed run would miss the hooks of the epoch's end

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        stock()
        self._serve()

    def _serve(self) -> None:
        self._stopper.gather()
        if self._stopper.signal:
            self._handler(self._stopper.signal, None)
            self._stopper.receive(0)  # only now: a rank's own signal may have come later than another's


def defer_requeue(trainer: Any, ranks: Ranks, undo: ExitStack) -> None:
    cluster = trainer._accelerator_connector.cluster_environment
    if (
        getattr(cluster, "auto_requeue", False)  # Slurm's, of either package
        and threading.current_thread() is threading.main_thread()
        and callable(signal.getsignal(cluster.requeue_signal))
    ):
        Requeue(trainer, ranks, cluster.requeue_signal, undo)
