"""Divides the atoms of a batch into one region for each rank, and finds what they need of each other."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .graphs import Indices

EDGES_AN_ATOM = 30
"""For a trainer that knows only its frames' edges, about as many as cost what an atom does."""
LEAST_GAIN = 64
"""The atoms' worth of time that sharing must save, since the ranks then meet after every layer."""
_DWARFS = 1.25  # times a rank's even share of the window


def is_worth_sharing(largest: float, window: float, ranks: int) -> bool:
    """Whether a frame of the `largest` size would keep the other ranks waiting. Sizes are in atoms."""
    return largest > max(_DWARFS * window / ranks, window / ranks + LEAST_GAIN)


class Region(NamedTuple):
    """One rank's part of a graph: its own atoms, the edges into them, and the other atoms that send those.

    A region without an edge borrows one atom with its edges, because many operations fail on no rows. Nothing
    that is computed from those may count.
    """

    nodes: Indices
    """The whole graph's atoms that it holds: its own, then any borrowed one, then the other senders."""
    own: int
    borrows: bool
    edges: Indices
    """The whole graph's edges that it holds."""
    edge_index: Indices
    """Their senders and receivers, as places in `nodes`."""
    sends: dict[int, Indices]
    """By rank, the places in `nodes` of the atoms whose features that rank needs."""
    receives: dict[int, Indices]
    """By rank, the places of that rank's atoms, in the order in which it sends them."""

    @property
    def centres(self) -> int:
        """How many of its first nodes its layers compute."""
        return self.own + self.borrows

    @property
    def is_own(self) -> NDArray[np.float64]:
        """1 for each node that is its own, and 0 for the others."""
        return (np.arange(len(self.nodes)) < self.own).astype(float)


def _bisected(atoms: Indices, keys: NDArray[np.float64], work: Indices, ranks: int) -> list[Indices]:
    """Compact parts of about equal work. `keys` has each atom's frame, and then its position."""
    if ranks == 1 or not len(atoms):
        return [atoms] * ranks
    axis = 1 + np.ptp(keys[atoms, 1:], axis=0).argmax()
    atoms, left = atoms[np.lexsort((keys[atoms, axis], keys[atoms, 0]))], ranks // 2
    ends = np.cumsum(work[atoms])
    cut = np.searchsorted(ends - work[atoms] / 2, ends[-1] * left / ranks)
    return [*_bisected(atoms[:cut], keys, work, left), *_bisected(atoms[cut:], keys, work, ranks - left)]


def region_of(
    positions: NDArray[np.floating], atoms: Indices, edge_index: Indices, rank: int, ranks: int
) -> Region:
    """Of frames with so many `atoms`, end to end. `edge_index` has senders, then receivers, and is not empty.

    Every rank finds the same regions. A region is a run of frames, of which the first and last may be parts.
    """
    (senders, receivers), count = edge_index, len(positions)
    degrees = np.bincount(receivers, minlength=count)
    keys = np.column_stack([np.repeat(np.arange(len(atoms)), atoms), positions])
    parts, owners = _bisected(np.arange(count), keys, degrees + 1, ranks), np.empty(count, int)
    for owner, part in enumerate(parts):
        owners[part] = owner
    own, to_own = np.sort(parts[rank]), owners[receivers] == rank
    borrows = not to_own.any()
    centres = np.append(own, degrees.argmax()) if borrows else own
    edges = np.flatnonzero(receivers == centres[-1] if borrows else to_own)
    others = np.setdiff1d(senders[edges], centres)
    nodes, place = np.concatenate([centres, others]), np.empty(count, np.int64)
    place[nodes] = np.arange(len(nodes))
    leaving = (owners[senders] == rank) & ~to_own
    peers, sent = np.divmod(np.unique(owners[receivers[leaving]] * count + senders[leaving]), count)
    sends = {peer: place[sent[peers == peer]] for peer in np.unique(peers).tolist()}
    others = others[:0] if borrows else others
    receives = {peer: place[others[owners[others] == peer]] for peer in np.unique(owners[others]).tolist()}
    ends = np.stack([place[senders[edges]], place[receivers[edges]]])  # contiguous, as models expect
    return Region(nodes, len(own), borrows, edges, ends, sends, receives)
