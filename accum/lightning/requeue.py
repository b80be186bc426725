"""Lightning's Slurm requeue, moved out of the signal handler."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch


class Requeue:
    """Lightning saves wherever the signal finds it: inside a backward pass, or on each rank at another batch.

    So the signal is only noted, and Lightning's handler is called between two batches, on all ranks at once.
    """

    def __init__(self, trainer: Any, number: int, undo: ExitStack) -> None:
        self._trainer, self._number = trainer, number
        self._received = False
        self._stock: Any = signal.signal(number, self._note)
        undo.callback(signal.signal, number, self._stock)
        for loop, end in (
            (trainer.fit_loop.epoch_loop, self._end_batch),
            (trainer.fit_loop, self._end_epoch),
        ):
            undo.enter_context(patch.object(loop, "on_advance_end", partial(end, loop.on_advance_end)))

    def _note(self, *_: object) -> None:
        self._received = True

    def _end_batch(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        stock(fetcher)
        if not self._trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            self._serve()  # after the last, a resumed run would miss the hooks of the epoch's end

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        stock()
        self._serve()

    def _serve(self) -> None:
        strategy = self._trainer.strategy
        if strategy.reduce(torch.tensor(int(self._received), device=strategy.root_device), reduce_op="sum"):
            self._stock(self._number, None)
            self._received = False  # only now: a rank's own signal may have come later than another's


def defer_requeue(trainer: Any, undo: ExitStack) -> None:
    cluster = trainer._accelerator_connector.cluster_environment
    if (
        getattr(cluster, "auto_requeue", False)  # Slurm's, of either package
        and threading.current_thread() is threading.main_thread()
        and callable(signal.getsignal(cluster.requeue_signal))
    ):
        Requeue(trainer, cluster.requeue_signal, undo)
