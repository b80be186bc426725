"""Finds the neighbours that a model of DeePMD-kit's sees, on the host and in a time linear in the atoms."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...plan import graphs
from ...plan.graphs import NOBODY, Graph, Indices

Floats = NDArray[np.float64]
_EQUAL = 1e-9  # distances that differ by less count as equal
_ROUNDING = {"float32": 1e-5, "float64": _EQUAL}  # within which stock's search may put two in either order
_SMALL = 64  # atoms, up to which a frame's order and its search's memory do not matter
_UNWANTED = ("torch", "cupy")


class Reach(NamedTuple):
    """The rules by which a model chooses an atom's neighbours: its cutoff, and how many it keeps."""

    rcut: float
    sel: Sequence[int] | None
    """The most neighbours of each type, or None if it takes all."""
    mixed: bool
    """Whether the types share those places."""
    caps: Sequence[tuple[float, Sequence[int]]]
    """The `rcut` and `sel` of every part of the model that keeps only the nearest."""
    excluded: Sequence[Sequence[int]] = ()
    """Pairs of types that are taken off the list, if the model leaves that to the search."""


class TiedGraph(Graph):
    """The graph of a frame in which DeePMD-kit's own search may choose other neighbours among equals."""


@functools.cache
def library() -> Any:
    """Import vesin without the frameworks that it would import, which would cost a run of Paddle 400 MB."""
    hidden = {name: None for name in _UNWANTED if name not in sys.modules}
    sys.modules.update(hidden)  # type: ignore[arg-type]
    try:
        import vesin
    finally:
        for name in hidden:
            del sys.modules[name]
    return vesin


@functools.cache
def _search(rcut: float) -> Any:
    """Return vesin's search, which keeps the memory of its largest result.

    It uses one thread, since other threads do not outlive a fork.
    """
    return library().NeighborList(cutoff=rcut, full_list=True, sorted=True, n_threads=1)


def pairs(coord: Floats, box: Floats | None, rcut: float) -> tuple[Indices, Indices, Indices, Floats]:
    """Return the centre, neighbour, cell shift and distance of each pair within `rcut`.

    Each pair comes in both directions, and the pairs are sorted by their centres.
    """
    search = _search(rcut) if len(coord) <= _SMALL else _search.__wrapped__(rcut)
    i, j, shift, distance = search.compute(
        coord, np.zeros((3, 3)) if box is None else box, box is not None, "ijSd"
    )
    return i.astype(np.int64), j.astype(np.int64), shift, distance


def is_sound(coord: Floats, box: Floats | None) -> bool:
    """Whether a search can be made. DeePMD-kit's own gives NaN otherwise."""
    return bool(np.isfinite(coord).all()) and (box is None or 0 < abs(np.linalg.det(box)) < np.inf)


def images_needed(box: Floats, rcut: float) -> Indices:
    """Return how many periodic images `rcut` reaches along each axis of a cell, or of several cells."""
    return np.ceil(rcut * np.linalg.norm(np.linalg.inv(box), axis=-2)).astype(int)


def _is_tied(distances: Floats, seen: Indices, reach: Reach, tie: float) -> bool:
    """Whether two neighbours within `tie` of each other compete for the last place of some `sel`.

    `distances` rise along each row, and `seen` has the neighbours' types.
    """
    for rcut, sel in reach.caps:
        kinds = [(seen == kind, count) for kind, count in enumerate(sel) if len(sel) > 1]
        for found, count in [(seen != NOBODY, sum(sel)), *kinds]:
            if 0 < count < distances.shape[1]:
                rank = found.cumsum(1) * found
                full = rank.max(1) > count
                last, first_out = (distances[full][rank[full] == at] for at in (count, count + 1))
                if ((first_out - last < tie) & (last < rcut + tie)).any():
                    return True
    return False


def _break_ties(graph: Graph, distances: Floats) -> None:
    """Sort each row's neighbours at equal distances by their atoms' numbers, and then by x, y and z."""
    farther = distances[:, 1:] >= distances[:, :-1] + _EQUAL  # also true of the free places
    rows = np.flatnonzero(~farther.all(1))
    if not len(rows):
        return
    rank = np.argsort(np.lexsort((*graph.coord.round(6).T[::-1], graph.owners)))
    shells, table = np.pad(farther[rows], [(0, 0), (1, 0)]).cumsum(1), graph.table[rows]
    graph.table[rows] = np.take_along_axis(table, (shells * len(rank) + rank[table]).argsort(1), 1)


def _formatted(graph: Graph, reach: Reach) -> Graph:
    """Turn a table with the nearest neighbours first into the one that the model takes."""
    table = graph.table
    if reach.sel is not None:
        table = np.full((len(table), sum(reach.sel)), NOBODY, table.dtype)
        table[:, : graph.table.shape[1]] = graph.table[:, : sum(reach.sel)]
    for pair in reach.excluded:
        own, seen = graph.types[: len(table), None], graph.types[table]
        table = np.where(
            (own == pair[0]) & (seen == pair[1]) | (own == pair[1]) & (seen == pair[0]), -1, table
        )
    if reach.sel is not None and not reach.mixed:
        table = graphs.by_type(table, graph.types, reach.sel)
    return graph._replace(table=table)


def find(coord: Floats, types: Indices, box: Floats | None, reach: Reach) -> Graph | None:
    """Return the graph of a frame's real atoms and their images, or None if no search can be made in it.

    Nearer neighbours come first, and `_break_ties` orders equal ones. So the graph depends on the frame
    alone, and not on its batch, its rank or how it is cut. A neighbour on the cutoff is left out, since
    DPA-1's gradient there is amplified rounding, which differs between pieces.
    """
    rounding, atoms = _ROUNDING[coord.dtype.name], np.flatnonzero(types >= 0)
    coord, box = np.float64(1) * coord[atoms], None if box is None else np.float64(1) * box
    if not (len(atoms) and is_sound(coord, box)):
        return None
    if box is not None:
        coord = coord - np.floor(coord @ np.linalg.inv(box)) @ box
    if len(atoms) > _SMALL:
        order = graphs.nearby_first(coord, reach.rcut / 2)
        atoms, coord = atoms[order], coord[order]
    i, j, shift, distance = pairs(coord, box, reach.rcut + _EQUAL)
    if tied := not (inside := distance < reach.rcut - _EQUAL).all():
        i, j, shift, distance = i[inside], j[inside], shift[inside], distance[inside]
    count, owners = len(atoms), np.arange(len(atoms))
    if box is not None and (is_image := shift.any(1)).any():
        most = int(abs(shift).max())
        sides = (2 * most + 1,) * 3
        codes = np.ravel_multi_index((*(shift[is_image] + most).T, j[is_image]), (*sides, count))
        images, places = np.unique(codes, return_inverse=True)
        *cells, of = np.unravel_index(images, (*sides, count))
        coord = np.concatenate([coord, coord[of] + (np.stack(cells, 1) - most) @ box])
        owners, j[is_image] = np.concatenate([owners, of]), count + places
    column = np.arange(len(i)) - np.searchsorted(i, owners[:count])[i]
    shape = count, int(column.max(initial=0)) + 1
    table, distances = np.full(shape, NOBODY, np.int32), np.full(shape, np.inf)
    table[i, column], distances[i, column] = j, distance
    nearest = owners[:count, None], distances.argsort(1)
    graph = Graph(coord, types[atoms[owners]].astype(np.int64), atoms[owners], table[nearest])
    distances = distances[nearest]
    if (distances[:, 1:] < distances[:, :-1] + rounding).any():
        _break_ties(graph, distances)
        seen = np.where(graph.table == NOBODY, NOBODY, graph.types[graph.table])
        tied = tied or _is_tied(distances, seen, reach, rounding)
    graph = _formatted(graph, reach)
    return TiedGraph(*graph) if tied else graph


def frames_of(arrays: Mapping[str, Any]) -> list[tuple[Floats, Indices, Floats | None]]:
    """The coordinates, types and cell of each frame of a batch, in any of DeePMD-kit's layouts."""
    types, box = arrays["atype" if "atype" in arrays else "type"], arrays.get("box")
    coord = arrays["coord"].reshape(*types.shape, 3)
    if arrays.get("n_node") is not None:
        coord, types = (np.split(flat, np.cumsum(arrays["n_node"])[:-1]) for flat in (coord, types))
    boxes = [None] * len(types) if box is None else box.reshape(-1, 3, 3)
    return list(zip(coord, types, boxes, strict=True))


def of_batch(arrays: Mapping[str, Any], reach: Reach) -> tuple[Graph | None, ...]:
    """Return what `find` gives for each frame of a batch."""
    return tuple(find(*frame, reach) for frame in frames_of(arrays))
