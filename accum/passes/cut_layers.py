"""Makes a trainer's model run its message-passing layers in pieces, by standing in for their methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..errors import ConfigError
from ..patches import replaced, takes
from .graph_layer import GraphLayer, Tensors, kept, on_device, recomputed
from .halo import Halo
from .layer_state import LayerState
from .recompute import Adapter, Tensor, adapter_for
from .subgraphs import Graph, Subgraph


class Layer(NamedTuple):
    """A method of one of the model's modules, and how to get its result from a few atoms at a time."""

    module: Any
    method: str
    in_pieces: Callable[..., Any]
    """Called with a `Cutter`, the module's own method, and that method's arguments."""


def require(trainer: str, module: Any, method: str, *parameters: str) -> None:
    """Raise `ConfigError` unless the method takes one of these lists of parameters, as `takes` reads them."""
    if not any(takes(getattr(module, method, None), expected) for expected in parameters):
        raise ConfigError(
            f"This version of {trainer} has changed `{type(module).__name__}.{method}`, which accum runs in "
            f"pieces and expects to take ({', '.join(parameters[0].split())}). Install a version "
            "that accum is tested with."
        )


class Cutter:
    """Runs the layers of a forward pass in pieces. `cutting` describes the arguments.

    A trainer's own layers are known to follow the rule of `GraphLayer` and to have no state that moves, so
    they are not checked as a user's are.
    """

    def __init__(self, atoms: int, keep: float, halo: Halo | None, trained: Sequence[Tensor]) -> None:
        self._atoms, self._keep, self._halo, self._trained = atoms, keep, halo, trained
        self._graph: tuple[Any, ...] = ()
        self._pieces: list[Subgraph] = []
        self.least_kept = keep
        """The least share of a layer's atoms, edges or angles that has been kept."""

    def kept_atoms(self, count: int) -> int:
        """How many of so many atoms run once, as an ordinary graph. Fewer do if the first are the densest."""
        count = self._halo.centres if self._halo else count
        return count if count <= self._atoms else int(self._keep * count)

    def with_halo(self, features: Tensor) -> Tensor:
        """Each layer passes the features of the layer before through this once, with a row for each node."""
        return self._halo.complete(features) if self._halo else features

    def run(self, layer: GraphLayer, modules: Sequence[Any], graph: Graph, arguments: Tensors) -> Tensors:
        """The layer's results on the whole graph. `modules` hold all the parameters that it uses."""
        ops, counts, inputs = adapter_for(modules[0]), graph.counts(), list(arguments.values())
        pieces, keeps = self._cut(ops, graph, inputs[0]), self.kept_atoms(counts.centres) > 0
        results: Tensors = {}
        if others := pieces[1:] if keeps else pieces:
            state = LayerState(ops, modules, inputs)
            state.check_norms()
            results = recomputed(layer, state, arguments, others, counts, self._trained)
        return kept(layer, ops, arguments, pieces[0], counts, results) if keeps else results

    def _cut(self, ops: Adapter, graph: Graph, like: Tensor) -> list[Subgraph]:
        """A model's layers mostly run on one graph, and then they share its subgraphs."""
        fields: list[Any] = list(graph)
        last, count = self._graph, self._halo.centres if self._halo else graph.counts().centres
        if len(last) != len(fields) or not all(map(np.array_equal, last, fields)):
            bounds = sorted({0, *range(self._first_atoms(graph, count), count, self._atoms), count})
            self._graph, self._pieces = graph, [on_device(ops, piece, like) for piece in graph.cut(bounds)]
        return self._pieces

    def _first_atoms(self, graph: Graph, count: int) -> int:
        """How many atoms are kept, so that they have no more than their share of the edges or angles."""
        kept = self.kept_atoms(count)
        if 0 < kept < count:
            rows = [np.bincount(each, minlength=count).cumsum() for each in graph.owners() if len(each)]
            shares = np.array([np.arange(1, kept + 1) / count, *(each[:kept] / each[-1] for each in rows)])
            kept = max(int((shares.max(0) <= self._keep).sum()), 1)
            self.least_kept = min(self.least_kept, float(shares[:, kept - 1].min()))
        return kept


@contextmanager
def cutting(
    layers: Sequence[Layer],
    atoms: int,
    keep: float = 0,
    halo: Halo | None = None,
    trained: Sequence[Tensor] = (),
) -> Iterator[Cutter]:
    """A forward pass inside it holds the inner tensors of so many `atoms`. Backward passes may follow it.

    `keep` is a share of the atoms, from 0 to 1, whose inner tensors are held too, and so never recomputed.
    That adds about the same share of the memory that the model takes uncut.

    With `halo`, the pass is on a region of a graph, and its layers give zeros for other regions' atoms.

    With `trained`, which are all the model's weights, the backward pass of a loss leaves out the positions.
    """
    if not 0 <= keep <= 1:
        raise ConfigError(f"keep is {keep!r}, but it must be a share from 0 to 1.")
    cutter = Cutter(atoms, keep, halo, trained)
    with ExitStack() as undo:
        for module, method, in_pieces in layers if keep < 1 or halo else ():
            undo.enter_context(replaced(module, method, partial(in_pieces, cutter, getattr(module, method))))
        yield cutter
