"""`backward_split` and `forward_split`: one batch, in pieces that accum chooses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backends.base import Backend
from ..errors import UsageError
from ..plan import passes
from .executor import Executor
from .outputs import Form


class Items(NamedTuple):
    """Consecutive items of the batch, and their size. Both tell how many rows to expect of each output."""

    items: slice
    size: int


def checked(sizes: Any) -> NDArray[np.float64]:
    """One number >= 0 for each item, from a sequence, an array or a tensor."""
    try:
        values = np.array(sizes.tolist() if hasattr(sizes, "tolist") else list(sizes), np.float64)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values.ndim != 1 or not len(values) or not (np.isfinite(values) & (values >= 0)).all():
        raise UsageError(
            f"sizes is {repr(sizes)[:80]}; pass a finite number >= 0 for each of the batch's items, such as "
            "its atoms, or [1] * len(x)."
        )
    return values


class Split:
    def __init__(
        self,
        backend: Backend,
        executor: Executor,
        forward: Callable[[slice], Any],
        sizes: NDArray[np.float64],
    ) -> None:
        self._backend, self._executor, self._forward, self._sizes = backend, executor, forward, sizes

    def _piece(self, items: slice) -> Items:
        return Items(items, round(self._sizes[items].sum()))

    def run(self, work: Callable[[list[Items]], Any]) -> Any:
        """`work(pieces)`, which must leave the window as it was if it runs out of memory."""
        replay, executor = self._backend.replay, self._executor

        def attempt() -> Any:
            random, buffers = replay.random_state(), replay.buffer_state()
            try:
                return work(list(map(self._piece, executor.limit.cut(self._sizes))))
            except Exception:
                random()
                buffers()
                raise

        return executor.run(attempt)

    def forward(self, piece: Items) -> Any:
        items, size = piece.items, self._sizes[piece.items].sum()
        least = ""
        if items.stop - items.start == 1:
            least = (
                f"Item {items.start} of the batch, of size {size:g}, does not fit in memory by itself. Use a "
                "smaller model or a device with more memory, or run its layers through accum.in_pieces."
            )
        self._executor.starting(size, least)
        return self._forward(items)

    def predict(self, before_cutting: Callable[[], object]) -> Any:
        """The outputs of all the items, without a graph. The window must have been set aside."""
        replay = self._backend.replay

        def joined(pieces: list[Items]) -> Any:
            if len(pieces) > 1:
                before_cutting()
            form = Form(self._backend.scalars.is_tensor)
            each = [
                {key: replay.value(output) for key, output in form.take_apart(self.forward(piece)).items()}
                for piece in pieces
            ]
            return form.put_together({key: replay.join([own[key] for own in each]) for key in each[0]})

        self.size_up(nullcontext, training=False)
        outputs = self.run(joined)
        self._executor.finished()
        return outputs

    def size_up(self, paused: Callable[[], AbstractContextManager[None]], training: bool = True) -> None:
        """Under "auto", measure a small pass. With `training`, it includes the gradient of the weights."""
        if len(self._sizes) > 1:
            largest, trial = self._sizes.max(), partial(self._trial, paused, training)
            self._executor.size_up(trial, largest, self._sizes.sum(), largest)

    def _trial(
        self, paused: Callable[[], AbstractContextManager[None]], training: bool, most: float
    ) -> float:
        backend, sizes = self._backend, self._sizes
        largest = int(sizes.argmax())
        items = next(items for items in passes.cut(sizes, most) if largest < items.stop)
        with paused(), self._without_trace():
            outputs = Form(backend.scalars.is_tensor).take_apart(self.forward(self._piece(items)))
            roots = [output for output in outputs.values() if backend.gradients.trainable(output)]
            if training and roots:
                backend.gradients.backward(roots, list(map(backend.replay.value, roots)))
        return float(sizes[items].sum())

    @contextmanager
    def _without_trace(self) -> Iterator[None]:
        """In training mode BatchNorm refuses a single row, and SyncBatchNorm waits for other ranks."""
        backend = self._backend
        random, buffers = backend.replay.random_state(), backend.replay.buffer_state()
        training = [layer for layer in backend.model.batch_norms() if layer.training]
        try:
            for layer in training:
                layer.eval()
            yield
        finally:
            for layer in training:
                layer.train()
            random()
            buffers()
