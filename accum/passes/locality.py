"""Finds a layer in which a node's result depends on more than the node, the edges into it and their senders.

It runs the layer on a few nodes' neighbourhoods, in surroundings that it varies. No sample can prove that a
layer follows the rule, so this only turns the common mistakes into errors.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import ConfigError
from .graph_layer import GraphLayer, Tensors, on_device
from .layer_state import GuardedState, differ
from .subgraphs import EdgeList, Indices, Subgraph

_CENTRES, _OTHERS = 3, 16
_RESHAPED_TOLERANCE = 0.02  # other shapes take other kernels, and a layer may use half precision inside


class Surroundings(NamedTuple):
    """What is added to the neighbourhoods. The number of rows is the same whatever these three say."""

    out_of_centres: bool = False
    at_senders: bool = False
    varied_rows: bool = False


_CAUSES = {
    Surroundings(at_senders=True): (
        "its senders' other edges. The layer may divide by the senders' degrees, or pass messages twice; "
        "compute degrees outside it and pass them among the nodes, and make each step a layer"
    ),
    Surroundings(out_of_centres=True): (
        "the edges out of it. The layer may sum into edge_index[0], which holds the senders; if so, pass "
        "edge_index with its rows swapped, and sum into edge_index[1]"
    ),
}
_DISTANT = (
    "distant nodes or edges. The layer may take a mean, a norm or a softmax over all of them, or have a "
    "state that changes with each call; move that out of the layer"
)
_COUNTED = "the number or the order of the nodes or edges. Pass what the layer needs of those as an argument"


class _Sample:
    """A few centres with the edges into them, and the small graphs that hold those."""

    def __init__(self, graph: EdgeList) -> None:
        self._graph = graph
        senders, receivers = graph.edge_index
        candidates = np.flatnonzero(np.bincount(receivers[senders != receivers], minlength=1))
        count = min(_CENTRES, max(len(candidates) // 8, 1))
        self._centres = candidates[_spread(len(candidates), count)] if len(candidates) else np.arange(1)
        self._edges = np.flatnonzero(np.isin(receivers, self._centres))
        self._nodes = np.concatenate([self._centres, np.setdiff1d(senders[self._edges], self._centres)])
        place = np.zeros(graph.nodes, np.int64)
        place[self._nodes] = np.arange(len(self._nodes))
        self._index = place[graph.edge_index[:, self._edges]]

    def among(self, surroundings: Surroundings) -> Subgraph:
        """The sample, followed by other nodes, and by edges that end in none of its centres."""
        centres, first_other = len(self._centres), len(self._nodes)
        own, senders = np.arange(centres), np.arange(centres, min(first_other, centres + _OTHERS))
        into, out_of = (senders, senders) if surroundings.at_senders else (senders * 0 + first_other,) * 2
        sources = np.concatenate([own if surroundings.out_of_centres else own * 0 + first_other, out_of])
        index = np.concatenate(
            [[np.full_like(into, first_other), into], [sources, np.full_like(sources, first_other + 1)]],
            axis=1,
        )
        nodes, edges = (
            _spread(self._graph.nodes, _OTHERS),
            _spread(self._graph.counts().edges, index.shape[1]),
        )
        if not surroundings.varied_rows:
            nodes, edges = np.full_like(nodes, self._centres[0]), np.full_like(edges, [*self._edges, 0][0])
        return self._subgraph(
            centres, [self._nodes, nodes], [self._edges, edges], np.concatenate([self._index, index], axis=1)
        )

    def shifted(self) -> Subgraph:
        """The sample after one other node, which has one edge."""
        index = np.concatenate([[[0], [0]], self._index + 1], axis=1)
        return self._subgraph(1 + len(self._centres), [[0], self._nodes], [[0], self._edges], index)

    def _subgraph(self, centres: int, nodes: Sequence[Any], edges: Sequence[Any], index: Indices) -> Subgraph:
        rows, whole = np.concatenate(nodes).astype(np.int64), self._graph.edge_index
        if not whole.size:
            return Subgraph(rows[:centres], rows, edge_index=whole)
        return Subgraph(rows[:centres], rows, np.concatenate(edges), edge_index=index.astype(whole.dtype))

    def rows(self, kind: str, shift: int) -> slice:
        """Those of a result that belong to the centres."""
        return slice(shift, shift + len(self._edges if kind == "edges" else self._centres))


def _spread(length: int, count: int) -> Indices:
    return (2 * np.arange(count) + 1) * length // (2 * count)


def check_locality(layer: GraphLayer, state: GuardedState, arguments: Tensors, graph: EdgeList) -> None:
    """Raise `ConfigError`, with the likely cause, if the layer is seen to break the rule."""
    ops, sample, names, tensors = state.ops, _Sample(graph), list(arguments), list(arguments.values())
    rewind, plain = ops.random_state(tensors), sample.among(Surroundings())

    def run(piece: Subgraph, shift: int = 0) -> list[NDArray[Any]]:
        piece = on_device(ops, piece, tensors[0])
        rewind()  # so graphs of one shape get the same dropout
        parts = state.try_out(partial(layer.run, piece, names), layer.rows(ops, piece, arguments))
        kinds = layer.result_kinds().values()
        return [ops.to_host(part)[sample.rows(kind, shift)] for kind, part in zip(kinds, parts, strict=True)]

    def refuse(cause: str) -> None:
        state.check_parameters()
        raise ConfigError(
            "In pieces, a node's result may depend only on that node, the edges into it, and their senders. "
            f"In this layer it also depends on {cause}."
        )

    with ExitStack() as undo:
        undo.callback(rewind)
        untouched, expected = ops.draw(tensors), run(plain)
        if is_random := ops.draw(tensors) != untouched:
            undo.enter_context(state.evaluating())
            expected = run(plain)
            is_random = ops.draw(tensors) != untouched

        def matters(surroundings: Surroundings) -> bool:
            return differ(expected, run(sample.among(surroundings)), state.tolerance)

        if matters(Surroundings(True, True, True)):
            if matters(Surroundings(varied_rows=True)):
                refuse(_DISTANT)
            refuse(next((cause for change, cause in _CAUSES.items() if matters(change)), _DISTANT))
        tolerance = max(state.tolerance, _RESHAPED_TOLERANCE)
        if not is_random and differ(expected, run(sample.shifted(), 1), tolerance):
            refuse(_COUNTED)
