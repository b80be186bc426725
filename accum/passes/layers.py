"""A message-passing layer, run on a few nodes at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import ConfigError
from .recompute import Adapter, Piece, Tensor, adapter_for, sum_of_pieces


class Subgraph(NamedTuple):
    """Consecutive nodes, with the edges into them and those edges' senders."""

    centres: Any
    nodes: Any
    """The centres, then the others."""
    edges: Any
    edge_index: Any
    """As places in `nodes`."""


def subgraphs(edge_index: NDArray[np.int64], count: int, size: int) -> Iterator[Subgraph]:
    """A graph of `count` nodes, cut after every `size`. The edges into a node keep their order."""
    piece_of_edge = edge_index[1] // size
    order = np.argsort(piece_of_edge, kind="stable")
    ends = np.searchsorted(piece_of_edge[order], np.arange(-(-count // size) + 1))
    place = np.empty(count, np.int64)
    for number, start in enumerate(range(0, count, size)):
        centres, edges = np.arange(start, min(start + size, count)), order[ends[number] : ends[number + 1]]
        if not len(edges):  # many operations fail on no rows, so it borrows an edge that it does not hear
            edges = order[:1]
        ends_of_edges = edge_index[:, edges]
        others = np.unique(ends_of_edges)
        nodes = np.concatenate([centres, others[others // size != number]])
        place[nodes] = np.arange(len(nodes))
        yield Subgraph(centres, nodes, edges, place[ends_of_edges])


def subgraphs_on_device(ops: Adapter, edge_index: Tensor, count: int, size: int) -> list[Subgraph]:
    on_host = ops.to_host(edge_index)
    if on_host.dtype.kind not in "iu":
        raise ConfigError(f"edge_index holds {on_host.dtype}, but it must hold integers.")
    if on_host.size and not 0 <= on_host.min() <= on_host.max() < count:
        raise ConfigError(
            f"edge_index goes from {on_host.min()} to {on_host.max()}, but the nodes are 0 to {count - 1}."
        )
    found = []
    for graph in subgraphs(on_host.astype(np.int64), count, size):
        centres, nodes = (ops.to_device(rows, edge_index) for rows in graph[:2])
        if on_host.size:
            index = ops.to_device(graph.edge_index.astype(on_host.dtype), edge_index)
            found.append(Subgraph(centres, nodes, ops.to_device(graph.edges, edge_index), index))
        else:
            found.append(Subgraph(centres, nodes, None, edge_index))
    return found


def in_pieces(layer: Any, nodes: Any, edges: Any, edge_index: Any, size: int) -> Any:
    """What `layer(nodes, edges, edge_index)` returns, holding the inner tensors of `size` nodes at a time.

    `nodes`, `edges` and the result are each a tensor or a tuple of them, with a row for each node, edge and
    node. `edge_index` is 2 by E: senders, then receivers. A row of the result may depend only on its node,
    the edges into it, and their senders. The derivatives, of any order, are those of the plain call.
    """
    ops = adapter_for(layer)
    return ops.uncompiled(_in_pieces)(ops, layer, nodes, edges, edge_index, size)


def _in_pieces(ops: Adapter, layer: Any, nodes: Any, edges: Any, edge_index: Any, size: int) -> Any:
    if isinstance(size, bool) or not isinstance(size, Integral) or size < 1:
        raise ConfigError(f"size is {size!r}, but it must be an integer >= 1.")
    if not ops.is_tensor(edge_index) or len(edge_index.shape) != 2 or edge_index.shape[0] != 2:
        raise ConfigError(
            f"edge_index is {_described(ops, edge_index)}, but it must be a tensor of 2 by E: senders, then "
            "receivers."
        )
    of_nodes = _with_rows(ops, nodes, None, "nodes", "node")
    of_edges = _with_rows(ops, edges, edge_index.shape[1], "edges", "edge")
    if not of_nodes:
        raise ConfigError("nodes is empty, but it must hold a tensor with a row for each node.")
    count = of_nodes[0].shape[0]
    if count <= size:
        result = layer(nodes, edges, edge_index)
        _with_rows(ops, result, count, "The layer's result", "node")
        return result
    form: list[Any] = []

    def run(graph: Subgraph, *own: Tensor) -> list[Tensor]:
        own = tuple(map(ops.copy, own))  # the layer may change its arguments in place
        result = layer(nodes_as(own[:split]), edges_as(own[split:]), ops.copy(graph.edge_index))
        form[:] = [_form_of(result)]
        parts = _with_rows(ops, result, graph.nodes.shape[0], "The layer's result", "node")
        return [part[: graph.centres.shape[0]] for part in parts]

    split, nodes_as, edges_as = len(of_nodes), _form_of(nodes), _form_of(edges)
    pieces = [
        Piece(partial(run, g), [g.nodes] * split + [g.edges] * len(of_edges), [g.centres])
        for g in subgraphs_on_device(ops, edge_index, count, int(size))
    ]
    outputs = sum_of_pieces([layer], [*of_nodes, *of_edges], pieces, [count])
    return form[0](outputs)


def _form_of(value: Any) -> Any:
    """What makes a value like this one from its tensors."""
    if not isinstance(value, tuple | list):
        return lambda tensors: tensors[0]
    return getattr(type(value), "_make", type(value))


def _with_rows(ops: Adapter, value: Any, rows: int | None, name: str, item: str) -> list[Tensor]:
    """The tensors of `value`, which must each have `rows` rows, or as many as the first."""
    tensors = list(value) if isinstance(value, tuple | list) else [value]
    for tensor in tensors:
        if not ops.is_tensor(tensor) or not len(tensor.shape) or rows not in (None, tensor.shape[0]):
            raise ConfigError(
                f"{name} holds {_described(ops, tensor)}, but it must be a tensor or a tuple of them, with a "
                f"row for each {item}{'' if rows is None else f' ({rows})'}."
            )
        rows = tensor.shape[0]
    return tensors


def _described(ops: Adapter, value: Any) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if ops.is_tensor(value) else f"a {type(value).__name__}"
