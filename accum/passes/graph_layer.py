"""Runs one message-passing layer on the subgraphs of a graph, for `in_pieces` and for every trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .layer_state import LayerState
from .recompute import Adapter, Rows, Summand, SumOfPieces, Tensor, placed, taken
from .subgraphs import RowCounts, Subgraph

Tensors = dict[str, Tensor]


class Fields(NamedTuple):
    """The names of a layer's arguments, or of its results, by what their rows stand for."""

    nodes: Sequence[str] = ()
    """A row for each node. A piece gets those of its centres and their senders, and gives its centres'."""
    centres: Sequence[str] = ()
    """A row for each node that is read for that node alone, such as a row of its neighbours' features."""
    edges: Sequence[str] = ()
    angles: Sequence[str] = ()
    shared: Sequence[str] = ()
    """Arguments that every piece gets whole."""

    def kinds(self) -> dict[str, str]:
        """For each name, the field that lists it."""
        return {name: kind for kind, names in zip(self._fields, self, strict=True) for name in names}


class GraphLayer(NamedTuple):
    """A layer in which a node's results depend only on that node, the edges into it, and their senders."""

    call: Callable[[Subgraph, Tensors, Sequence[str]], Mapping[str, Tensor]]
    """From a subgraph, its rows of the arguments and the names of the results that are needed, to those."""
    takes: Fields
    gives: Fields

    def reads(self, piece: Subgraph, names: Iterable[str]) -> list[Rows]:
        kinds = self.takes.kinds()
        return [None if kinds[name] == "shared" else getattr(piece, kinds[name]) for name in names]

    def rows(self, ops: Adapter, piece: Subgraph, arguments: Tensors) -> list[Tensor]:
        """A piece's rows of each argument, outside the graph."""
        reads = zip(
            (ops.leaf(t, False) for t in arguments.values()), self.reads(piece, arguments), strict=True
        )
        return [tensor if rows is None else ops.take(tensor, rows) for tensor, rows in reads]

    def result_kinds(self) -> dict[str, str]:
        """For each result, which of a subgraph's rows it fills."""
        return {name: "centres" if kind == "nodes" else kind for name, kind in self.gives.kinds().items()}

    def run(
        self, piece: Subgraph, names: Sequence[str], own: list[Tensor], wanted: Sequence[int] | None
    ) -> list[Tensor | None]:
        """A piece's share of each result, from its rows of the arguments with these `names`."""
        kinds = self.gives.kinds()
        needed = [name for i, name in enumerate(kinds) if wanted is None or i in wanted]
        found = self.call(piece, dict(zip(names, own, strict=True)), needed)
        return [
            None
            if name not in needed or (kind == "edges" and piece.borrows_edge)
            else found[name][: piece.centres.shape[0]]
            if kind == "nodes"
            else found[name]
            for name, kind in kinds.items()
        ]


def on_device(ops: Adapter, piece: Subgraph, like: Tensor) -> Subgraph:
    return Subgraph(*(ops.to_device(part, like) if isinstance(part, np.ndarray) else part for part in piece))


def recomputed(
    layer: GraphLayer,
    state: LayerState,
    arguments: Tensors,
    pieces: Sequence[Subgraph],
    counts: RowCounts,
    trained: Sequence[Tensor] = (),
) -> Tensors:
    """The layer's results, with zeros in rows outside `pieces`. Each derivative runs them again.

    If the model's `trained` weights are given, the loss's gradient is computed only for what leads to them.
    """
    ops, names, kinds = state.ops, list(arguments), layer.result_kinds()
    terms = [
        Summand(
            partial(state.call, number, partial(layer.run, piece, names)),
            [*layer.reads(piece, names), *[None] * len(state.parameters)],
            [getattr(piece, kind) for kind in kinds.values()],
        )
        for number, piece in enumerate(pieces)
    ]
    inputs = [*arguments.values(), *state.parameters]
    lengths = [getattr(counts, kind) for kind in kinds.values()]
    work = SumOfPieces(ops, terms, lengths, ops.random_state(inputs), state.scope)
    if trained:
        geometry = [i for i, tensor in enumerate(arguments.values()) if ops.is_free_of(tensor, trained)]
        work = work._replace(weights=range(len(arguments), len(inputs)), geometry=geometry)
    with state.first_pass():
        outputs = work.evaluate(inputs)
    found = zip(kinds, work.attach(inputs, outputs), strict=True)
    return {name: tensor for name, tensor in found if tensor is not None}


def kept(
    layer: GraphLayer, ops: Adapter, arguments: Tensors, piece: Subgraph, counts: RowCounts, rest: Tensors
) -> Tensors:
    """The results in `rest`, completed by one piece that runs once and keeps its inner tensors."""
    names, results = list(arguments), dict(rest)
    reads = zip(arguments.values(), layer.reads(piece, names), strict=True)
    parts = layer.run(piece, names, [taken(ops, tensor, rows) for tensor, rows in reads], None)
    for (name, kind), part in zip(layer.result_kinds().items(), parts, strict=True):
        if part is not None:
            results[name] = placed(ops, part, getattr(piece, kind), getattr(counts, kind), rest.get(name))
    return results
