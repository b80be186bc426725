"""`in_pieces`: a user's message-passing layer, run on a few nodes at a time."""

from __future__ import annotations

import weakref
from numbers import Integral
from typing import Any, Literal

import numpy as np

from ..backends import device_of
from ..errors import AccumError, ConfigError, says_out_of_memory
from ..plan import passes
from .executor import Executor
from .layer_call import LayerCall
from .layer_state import Snapshot
from .recompute import Adapter, adapter_for

# A trial takes one derivative. A loss on forces takes about three times its memory, so a piece counts as
# larger than it is, which leaves half of the memory to the rest of the model. A plain call counts as larger
# still, because its inner tensors are held together with those of the other layers.
_PIECE_FACTOR, _PLAIN_FACTOR = 6, 24
_FIRST_TRIAL = 256  # a graph of at most this size is not measured
_executors: weakref.WeakKeyDictionary[Any, Executor] = weakref.WeakKeyDictionary()


def in_pieces(
    layer: Any,
    nodes: Any,
    edges: Any,
    edge_index: Any,
    size: int | Literal["auto"] = "auto",
    updates_edges: bool = False,
) -> Any:
    """What `layer(nodes, edges, edge_index)` returns, holding the inner tensors of `size` nodes at a time.

    `nodes`, `edges` and the result are each a tensor or a tuple of them, with a row for each node, edge and
    node. With `updates_edges` the result is a pair: the new nodes, and the new edges. `edge_index` is 2 by E:
    senders, then receivers. A node's row of the result, and the rows of the edges into it, may depend only on
    that node, those edges, and their senders. The derivatives, of any order, are those of the plain call.
    A `size` of "auto" is what fits in memory.
    """
    ops = adapter_for(layer)
    return ops.uncompiled(_in_pieces)(ops, layer, nodes, edges, edge_index, size, updates_edges)


def _in_pieces(
    ops: Adapter, layer: Any, nodes: Any, edges: Any, edge_index: Any, size: Any, updates_edges: bool
) -> Any:
    is_auto = isinstance(size, str) and size == "auto"
    if not is_auto and (isinstance(size, bool) or not isinstance(size, Integral) or size < 1):
        raise ConfigError(f'size is {size!r}, but it must be an integer >= 1 or "auto".')
    if not isinstance(updates_edges, bool):
        raise ConfigError(f"updates_edges is {updates_edges!r}, but it must be True or False.")
    call = LayerCall(ops, layer, nodes, edges, edge_index, updates_edges)
    if is_auto:
        return _within_memory(call)
    return call.plain() if call.count <= size else call.cut([*range(0, call.count, size), call.count])


def _within_memory(call: LayerCall) -> Any:
    """The plain call if it fits, and pieces otherwise. When memory runs out, smaller ones."""
    ops, inputs = call.ops, [*call.arguments.values(), call.edge_index]
    if not call.count:
        return call.plain()
    if call.layer not in _executors:  # through a proxy, or the entry would keep its own key alive
        device = device_of(weakref.proxy(call.layer))
        _executors[call.layer] = Executor(device, "auto", "a limit for in_pieces of")
    executor, total = _executors[call.layer], call.count + call.edge_index.shape[1]
    limit, rewind = executor.limit, ops.random_state(inputs)

    def sizes() -> Any:
        return 1 + np.bincount(call.graph.edge_index[1], minlength=call.count)

    def cut(most: float) -> tuple[list[slice], slice, int]:
        """The pieces of at most that size, the largest of them, and its size, which the executor is told."""
        each = sizes()
        pieces = passes.cut(each, most)
        totals = np.add.reduceat(each, [piece.start for piece in pieces])
        largest, size, least = pieces[totals.argmax()], int(totals.max()), ""
        if largest.stop - largest.start == 1:
            least = (
                f"Node {largest.start}, with the {size - 1} edges into it, does not fit in memory by itself. "
                "Use a smaller layer or a device with more memory."
            )
        executor.starting(size * _PIECE_FACTOR, least, whole=False)
        return pieces, largest, size

    def trial(most: float) -> float:
        _, largest, size = cut(min(most, limit.estimate / _PIECE_FACTOR))
        call.trial(largest)
        return size

    def attempt() -> Any:
        if total * _PLAIN_FACTOR > limit.estimate:
            pieces = cut(min(limit.best, limit.estimate / _PIECE_FACTOR, total / 2))[0]
            return call.cut([0, *(piece.stop for piece in pieces)])
        snapshot, versions = Snapshot(ops, call.layer), list(map(ops.version, inputs))
        executor.starting(total * _PLAIN_FACTOR, whole=False)
        try:
            return call.plain()
        except Exception as error:
            if says_out_of_memory(error) and versions != list(map(ops.version, inputs)):
                raise AccumError(
                    "The layer ran out of memory after it had changed its arguments in place, so it cannot "
                    "be run again in pieces. Pass in_pieces a size."
                ) from None
            snapshot.restore()
            raise

    if total > _FIRST_TRIAL:
        executor.size_up(trial, _FIRST_TRIAL, total * _PLAIN_FACTOR, kind=ops.is_tracking())
    result = executor.run(attempt, rewind)
    executor.finished()
    return result
