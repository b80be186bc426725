"""One call of a user's layer: the checks of its arguments and results, and running it whole or in pieces."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..errors import ConfigError
from .graph_layer import Fields, GraphLayer, Tensors, on_device, recomputed
from .layer_state import GuardedState
from .locality import check_locality
from .recompute import Adapter, Tensor
from .subgraphs import EdgeList, Subgraph


class LayerCall:
    """One call of a user's layer, with its arguments checked."""

    def __init__(
        self, ops: Adapter, layer: Any, nodes: Any, edges: Any, edge_index: Any, updates_edges: bool
    ) -> None:
        if not ops.is_tensor(edge_index) or len(edge_index.shape) != 2 or edge_index.shape[0] != 2:
            raise ConfigError(
                f"edge_index is {_described(ops, edge_index)}, but it must be a tensor of 2 by E: senders, "
                "then receivers."
            )
        of_nodes = _named("nodes", _with_rows(ops, nodes, None, "nodes", "node"))
        of_edges = _named("edges", _with_rows(ops, edges, edge_index.shape[1], "edges", "edge"))
        if not of_nodes:
            raise ConfigError("nodes is empty, but it must hold a tensor with a row for each node.")
        self.ops, self.layer, self.edge_index, self._given = ops, layer, edge_index, (nodes, edges)
        self.arguments, self.count = of_nodes | of_edges, of_nodes["nodes[0]"].shape[0]
        self._takes = Fields(nodes=list(of_nodes), edges=list(of_edges))
        self._on_piece = _OnPiece(ops, layer, self._takes, [*map(_form_of, self._given)], updates_edges)

    @cached_property
    def graph(self) -> EdgeList:
        index = self.ops.to_host(self.edge_index)
        if index.dtype.kind not in "iu":
            raise ConfigError(f"edge_index holds {index.dtype}, but it must hold integers.")
        if index.size and not 0 <= index.min() <= index.max() < self.count:
            raise ConfigError(
                f"edge_index goes from {index.min()} to {index.max()}, but the nodes are 0 to "
                f"{self.count - 1}."
            )
        return EdgeList(index, self.count)

    def plain(self) -> Any:
        result = self.layer(*self._given, self.edge_index)
        self._on_piece.take_apart(result, self.count, self.edge_index.shape[1])
        return result

    def cut(self, bounds: Sequence[int]) -> Any:
        """The result, from a piece for the nodes between each two `bounds`."""
        ops, graph = self.ops, self.graph
        state = GuardedState(ops, self.layer, list(self.arguments.values()))
        state.check_norms()
        layer = self._graph_layer(state)
        check_locality(layer, state, self.arguments, graph)
        pieces = [on_device(ops, piece, self.edge_index) for piece in graph.cut(bounds)]
        found = recomputed(layer, state, self.arguments, pieces, graph.counts())
        return self._on_piece.put_together(found, layer.gives)

    def _graph_layer(self, state: GuardedState) -> GraphLayer:
        """It learns how many results the layer has from a run on the first edge alone."""
        ops, index = self.ops, self.graph.edge_index
        ends, local = np.unique(index[:, :1] if index.size else [0], return_inverse=True)
        piece = Subgraph(ends.astype(np.int64), ends.astype(np.int64), edge_index=index)
        if index.size:
            piece = piece._replace(edges=np.arange(1), edge_index=local.reshape(2, 1).astype(index.dtype))
        piece, layer = (
            on_device(ops, piece, self.edge_index),
            GraphLayer(self._on_piece, self._takes, Fields()),
        )
        rewind = ops.random_state(list(self.arguments.values()))
        state.try_out(partial(layer.run, piece, list(self.arguments)), layer.rows(ops, piece, self.arguments))
        rewind()
        return layer._replace(gives=self._on_piece.gives)

    def trial(self, centres: slice) -> None:
        """Run one piece forward and backward, and leave no trace of it."""
        ops, inputs = self.ops, list(self.arguments.values())
        state, rewind = GuardedState(ops, self.layer, inputs), ops.random_state(inputs)
        *_, piece = self.graph.cut(sorted({0, centres.start, centres.stop}))
        piece = on_device(ops, piece, self.edge_index)
        try:
            layer = self._graph_layer(state)
            values = [*layer.rows(ops, piece, self.arguments), *state.parameters]
            tracked = [ops.is_tracking() and ops.is_tracked(t) for t in (*inputs, *state.parameters)]
            own = list(map(ops.leaf, values, tracked))
            with state.scope():
                parts = state.call(None, partial(layer.run, piece, list(self.arguments)), own, None)
                roots = [part for part in parts if part is not None and ops.is_tracked(part)]
                if roots and (leaves := list(filter(ops.is_tracked, own))):
                    ops.derivatives(roots, [ops.leaf(root, False) for root in roots], leaves, [], False)
        finally:
            state.restore_parameters()
            rewind()


class _OnPiece:
    """A user's layer as a `GraphLayer` calls it, with a name for each tensor of its arguments and results."""

    def __init__(
        self, ops: Adapter, layer: Any, takes: Fields, forms: list[Any], updates_edges: bool
    ) -> None:
        self._ops, self._layer, self._takes, self._updates_edges = ops, layer, takes, updates_edges
        self._argument_forms, self._result_forms = forms, list[Any]()
        self.gives = Fields()
        """The results of the last call."""

    def __call__(self, piece: Subgraph, own: Tensors, needed: Sequence[str]) -> Tensors:
        copy = self._ops.copy  # the layer may change its arguments in place
        groups = zip(self._argument_forms, (self._takes.nodes, self._takes.edges), strict=True)
        nodes, edges = (form([copy(own[name]) for name in names]) for form, names in groups)
        result = self._layer(nodes, edges, copy(piece.edge_index))
        return self.take_apart(result, piece.nodes.shape[0], piece.edge_index.shape[1])

    def take_apart(self, result: Any, nodes: int, edges: int) -> Tensors:
        """The tensors of a result, checked against the numbers of nodes and edges."""
        ops = self._ops
        if not self._updates_edges:
            hint = " If it returns new edges too, pass updates_edges=True."
            found = _named("nodes", _with_rows(ops, result, nodes, "The layer's result", "node", hint))
            self.gives, self._result_forms = Fields(nodes=list(found)), [_form_of(result)]
            return found
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ConfigError(
                f"The layer's result is {_described(ops, result)}, but with updates_edges=True it must be a "
                "pair: the new nodes, and the new edges."
            )
        of_nodes = _named("nodes", _with_rows(ops, result[0], nodes, "The layer's first result", "node"))
        of_edges = _named("edges", _with_rows(ops, result[1], edges, "The layer's second result", "edge"))
        self.gives = Fields(nodes=list(of_nodes), edges=list(of_edges))
        self._result_forms = [*map(_form_of, (*result, result))]
        return of_nodes | of_edges

    def put_together(self, found: Tensors, gives: Fields) -> Any:
        """The inverse of `take_apart`."""
        nodes = self._result_forms[0]([found[name] for name in gives.nodes])
        if not self._updates_edges:
            return nodes
        _, edges_form, pair_form = self._result_forms
        return pair_form([nodes, edges_form([found[name] for name in gives.edges])])


def _named(kind: str, tensors: list[Tensor]) -> Tensors:
    return {f"{kind}[{i}]": tensor for i, tensor in enumerate(tensors)}


def _form_of(value: Any) -> Any:
    """A function that makes a value like this one from its tensors."""
    if not isinstance(value, tuple | list):
        return lambda tensors: tensors[0]
    return getattr(type(value), "_make", type(value))


def _with_rows(
    ops: Adapter, value: Any, rows: int | None, name: str, item: str, hint: str = ""
) -> list[Tensor]:
    """The tensors of `value`, which must each have `rows` rows, or as many as the first."""
    tensors = list(value) if isinstance(value, tuple | list) else [value]
    for tensor in tensors:
        if not ops.is_tensor(tensor) or not len(tensor.shape) or rows not in (None, tensor.shape[0]):
            raise ConfigError(
                f"{name} holds {_described(ops, tensor)}, but it must be a tensor or a tuple of them, with a "
                f"row for each {item}{'' if rows is None else f' ({rows})'}.{hint}"
            )
        rows = tensor.shape[0]
    return tensors


def _described(ops: Adapter, value: Any) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if ops.is_tensor(value) else f"a {type(value).__name__}"
