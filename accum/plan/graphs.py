"""Atoms with their neighbours: frames joined into one graph, and a graph cut into pieces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.integer[Any]]
NOBODY = -1


class Graph(NamedTuple):
    """The first nodes are the centres, whose outputs a pass computes. The rest are only their neighbours."""

    coord: NDArray[np.float64]
    types: Indices
    owners: Indices
    """The atom that each node is, or is a periodic image of."""
    table: Indices
    """A row for each centre, with the nodes that it sees, and `NOBODY` in the free places."""

    @property
    def centres(self) -> Indices:
        return self.owners[: len(self.table)]

    def atoms(self) -> tuple[Indices, Indices]:
        """The atoms behind its nodes, the centres first, and each node's place among those."""
        atoms, first, places = np.unique(self.owners, return_index=True, return_inverse=True)
        order = np.argsort(first)
        return atoms[order], np.argsort(order)[places]


def join(graphs: Sequence[Graph], atoms: Sequence[int]) -> Graph:
    """As one, with no padding. The atoms of each are numbered after the `atoms` of those before it."""
    if len(graphs) == 1:
        return graphs[0]
    counts = np.array([(len(graph.table), len(graph.types)) for graph in graphs])
    centres, nodes = counts.T
    starts = np.cumsum(nodes) - nodes
    coord, types = np.concatenate([g.coord for g in graphs]), np.concatenate([g.types for g in graphs])
    owners = np.concatenate([g.owners for g in graphs]) + np.repeat(np.cumsum(atoms) - atoms, nodes)
    table = np.full((centres.sum(), max(graph.table.shape[1] for graph in graphs)), NOBODY)
    for graph, row in zip(graphs, (np.cumsum(centres) - centres).tolist(), strict=True):
        table[row : row + len(graph.table), : graph.table.shape[1]] = graph.table
    table = np.where(table == NOBODY, NOBODY, table + np.repeat(starts, centres)[:, None])
    if (centres == nodes).all():
        return Graph(coord, types, owners, table)
    is_other = np.arange(len(types)) >= np.repeat(starts + centres, nodes)
    order = np.argsort(is_other, kind="stable")
    place = np.full(len(order) + 1, NOBODY)  # whose last entry is that of NOBODY
    place[order] = np.arange(len(order))
    return Graph(coord[order], types[order], owners[order], place[table])


def piece(graph: Graph, centres: Indices) -> Graph:
    """Those of its centres, with all that they see. The time does not grow with the rest of the graph."""
    table = graph.table[centres]
    nodes = np.concatenate([centres, np.setdiff1d(table[table != NOBODY], centres)])
    order = np.argsort(nodes)
    places = order[np.searchsorted(nodes[order], table).clip(max=len(nodes) - 1)]
    own = np.where(table == NOBODY, NOBODY, places)
    return Graph(graph.coord[nodes], graph.types[nodes], graph.owners[nodes], own)


def by_type(table: Indices, types: Indices, places: Sequence[int]) -> Indices:
    """With so many `places` for each type in turn. A row keeps its first of a type, in their order."""
    rows, columns = np.nonzero(table != NOBODY)
    nodes, counts = table[rows, columns], np.asarray(places)
    order = np.argsort(keys := rows * len(places) + types[nodes], kind="stable")
    rows, nodes, keys = rows[order], nodes[order], keys[order]
    kinds, ranks = types[nodes], np.arange(len(keys)) - np.searchsorted(keys, keys)
    kept = ranks < counts[kinds]
    sorted_table = np.full((len(table), counts.sum()), NOBODY, table.dtype)
    sorted_table[rows[kept], ((counts.cumsum() - counts)[kinds] + ranks)[kept]] = nodes[kept]
    return sorted_table


def nearby_first(coord: NDArray[np.float64], side: float) -> Indices:
    """An order in which any run of atoms lies close together: a Morton curve through cubes of that side."""
    cubes = ((coord - coord.min(0)) / side).astype(np.int64).clip(max=2**20 - 1)
    key = np.zeros(len(coord), np.int64)
    for bit in range(int(cubes.max()).bit_length()):
        key |= ((cubes >> bit) & 1) @ np.array([1, 2, 4]) << 3 * bit
    return np.argsort(key, kind="stable")
