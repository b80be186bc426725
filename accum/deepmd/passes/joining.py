"""Frames as one graph, and the outputs of a graph's passes as those of its frames."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...backends.framework import Framework
from ...plan import graphs
from ...plan.graphs import Graph
from ..data import neighbours
from ..data.batch import Batch, Tensors
from ..data.neighbours import Reach
from .lower import Extras, Lower, Rows

StockList = Callable[[Any, Any, Any, Reach], Sequence[Any]]
_PLACES = ("coord", "atype", "box", "n_node")


def _from_stock(
    framework: Framework, like: Any, frames: list[Any], frame: int, reach: Reach, search: StockList
) -> Graph:
    """How stock breaks a tie depends on how many images it makes, and so on the batch's thinnest cells."""
    chosen, periodic = [frame], frames[frame][2] is not None
    if periodic and len({len(types) for _, types, _ in frames}) == 1:
        needed = neighbours.images_needed(np.stack([box for _, _, box in frames]), reach.rcut)
        chosen += sorted(set(needed.argmax(0)[needed.max(0) > needed[frame]]))
    coord, types = (
        framework.beside(np.stack([frames[at][field] for at in chosen]), like) for field in (0, 1)
    )
    box = framework.beside(np.stack([frames[at][2].ravel() for at in chosen]), like) if periodic else None
    coord, types, owners, table = (framework.numpy(found)[0] for found in search(coord, types, box, reach))
    whole = Graph(
        np.float64(1) * coord.reshape(-1, 3), types, owners, table[:, : 1 + (table >= 0).sum(1).max()]
    )
    return neighbours.formatted(graphs.piece(whole, np.flatnonzero(frames[frame][1] >= 0)), reach)


def graphs_of(framework: Framework, batch: Batch, reach: Reach, search: StockList) -> list[Graph] | None:
    """Of each frame, from the reader or found now. None if some frame has no sound place or no atom."""
    found = list(batch.graphs)
    if batch.members:
        each = [graphs_of(framework, member, reach, search) for member in batch.members]
        return None if None in each else [graph for own in each for graph in own or ()]
    if found and all(found):
        return [graph for graph in found if graph]
    arrays = {name: framework.numpy(v) for name in _PLACES if (v := batch.inputs.get(name)) is not None}
    frames = neighbours.frames_of(arrays)
    if not all((types >= 0).any() and neighbours.is_sound(coord, box) for coord, types, box in frames):
        return None
    found = found or [neighbours.find(*frame, reach) for frame in frames]
    like = batch.inputs["coord"]
    return [
        graph or _from_stock(framework, like, frames, at, reach, search) for at, graph in enumerate(found)
    ]


def extras_of(framework: Framework, parts: Sequence[tuple[Batch, slice]]) -> Extras:
    """Of those frames of each batch."""
    atoms, given = [batch.atoms[at] for batch, at in parts], {}
    for name in ("fparam", "charge_spin", "aparam"):
        if parts[0][0].inputs.get(name) is not None:
            values = [batch.cut({name: batch.inputs[name]}, at)[name] for batch, at in parts]
            rows = map(sum if name == "aparam" else len, atoms)
            given[name] = framework.concat([v.reshape([n, -1]) for v, n in zip(values, rows, strict=True)])
    return Extras(parts[0][0].inputs["coord"], np.cumsum([0, *itertools.chain(*atoms)]), **given)


def is_per_frame(name: str) -> bool:
    return name.endswith("_redu")


def summed(lower: Lower, rows: Rows, extras: Extras) -> Tensors:
    """With a row for each atom or each frame. They add up over the passes that share a frame."""
    framework, outputs = lower.framework, {}
    atoms, frames = int(extras.starts[-1]), len(extras.starts) - 1
    places = {
        "centres": rows.centres,
        "reached": rows.reached,
        "frames of centres": extras.frames_of(rows.centres),
        "frames of reached": extras.frames_of(rows.reached),
    }

    def total(value: Any, where: str, count: int) -> Any:
        if len(places[where]) == count and (places[where] == np.arange(count)).all():
            return value
        return framework.sum_rows(value, framework.beside(places[where], value), count)

    for name, value in rows.values.items():
        if name.endswith("_derv_c"):
            outputs[f"{name}_redu"] = total(framework.double(value), "frames of reached", frames)
        else:
            outputs[name] = total(value, "reached" if name.endswith("_derv_r") else "centres", atoms)
        if name in lower.outputs and lower.outputs[name].reducible:
            outputs[f"{name}_redu"] = total(framework.double(value), "frames of centres", frames)
    return outputs
