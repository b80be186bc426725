"""The two ways in which a model lists its edges, and how each kind of graph is cut into subgraphs.

A subgraph has some nodes as its centres. It holds the edges into them, and the nodes that send those edges.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[Any]


class Subgraph(NamedTuple):
    """Its arrays are made on the host, and are then moved to the model's device."""

    centres: Any
    """The rows of the whole graph that it holds, like `nodes`, `edges` and `angles`. None is all rows."""
    nodes: Any
    """The centres, and then the other senders."""
    edges: Any = None
    angles: Any = None
    edge_index: Any = None
    """The graph's own array, for this subgraph's rows and counting in them. So are the next two."""
    angle_index: Any = None
    neighbours: Any = None
    borrows_edge: bool = False
    """Whether it has no edge of its own, and ignores another's, because many operations fail on no rows."""


class RowCounts(NamedTuple):
    """The rows of a whole graph."""

    centres: int
    edges: int = 0
    angles: int = 0


class EdgeList(NamedTuple):
    """A graph as 2 by E indices: senders, then receivers."""

    edge_index: Indices
    nodes: int

    def counts(self) -> RowCounts:
        return RowCounts(self.nodes, self.edge_index.shape[1])

    def owners(self) -> list[Indices]:
        """For each kind of row that nodes have unequal numbers of, the node that each belongs to."""
        return [self.edge_index[1]]

    def cut(self, bounds: Sequence[int]) -> Iterator[Subgraph]:
        """A subgraph for the nodes between each two `bounds`. The edges keep their order."""
        piece_of_edge = np.searchsorted(bounds, self.edge_index[1], side="right") - 1
        order = np.argsort(piece_of_edge, kind="stable")
        ends = np.searchsorted(piece_of_edge[order], np.arange(len(bounds)))
        place = np.empty(self.nodes, self.edge_index.dtype)
        for (start, stop), (first, last) in zip(pairwise(bounds), pairwise(ends), strict=True):
            centres, edges = np.arange(start, stop), order[first:last] if last > first else order[:1]
            index = self.edge_index[:, edges]
            others = np.unique(index).astype(np.int64)
            nodes = np.concatenate([centres, others[(others < start) | (others >= stop)]])
            place[nodes] = np.arange(len(nodes))
            if len(edges):
                yield Subgraph(centres, nodes, edges, edge_index=place[index], borrows_edge=last == first)
            else:
                yield Subgraph(centres, nodes, edge_index=index)


class NeighbourList(NamedTuple):
    """Frames of equally many atoms, each atom with a row of neighbours that is padded with -1.

    The rows of all frames are counted as one run, and each subgraph is a single frame.
    """

    neighbours: Indices
    """Frames by atoms by neighbours. It counts in a frame's atoms followed by their periodic images."""
    extended: int
    """The atoms of one frame, with those images."""
    edge_index: Indices | None = None
    """If the model also lists its edges: 2 by E, receivers and then senders, sorted by receiver."""
    angle_index: Indices | None = None
    """With `edge_index`, its angles: 3 by A, the atom at the vertex and then two edges, sorted by atom."""

    def counts(self) -> RowCounts:
        listed = [index.shape[1] for index in (self.edge_index, self.angle_index) if index is not None]
        return RowCounts(self.neighbours.shape[0] * self.neighbours.shape[1], *listed)

    def owners(self) -> list[Indices]:
        return [index[0] for index in (self.edge_index, self.angle_index) if index is not None]

    def cut(self, bounds: Sequence[int]) -> Iterator[Subgraph]:
        """A subgraph for the atoms between each two `bounds`."""
        frames, atoms, width = self.neighbours.shape
        table = self.neighbours.reshape(frames * atoms, width)
        place = np.zeros(frames * self.extended, table.dtype)
        for start, stop in pairwise(bounds):
            centres = np.arange(start, stop)
            frame_start = centres // atoms * self.extended
            senders = np.maximum(table[centres], 0) + frame_start[:, None]
            own = frame_start + centres % atoms
            nodes = np.concatenate([own, np.setdiff1d(senders, own)])
            place[nodes] = np.arange(len(nodes))
            found = Subgraph(
                centres, nodes, neighbours=np.where(table[centres] >= 0, place[senders], -1)[None]
            )
            if self.edge_index is not None and self.angle_index is not None:
                first, last = np.searchsorted(self.edge_index[0], [start, stop])
                angles = np.arange(*np.searchsorted(self.angle_index[0], [start, stop]))
                receivers, senders = self.edge_index[:, first:last]
                found = found._replace(
                    edges=np.arange(first, last),
                    angles=angles,
                    edge_index=np.stack([receivers - start, place[senders]]),
                    angle_index=self.angle_index[:, angles] - np.array([[start], [first], [first]]),
                )
            yield found


Graph = EdgeList | NeighbourList
