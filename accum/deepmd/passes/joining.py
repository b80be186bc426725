"""Gathers the inputs for frames that run as one graph, and sums a graph's outputs by atom and by frame."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...backends.framework import Framework
from ...plan.graphs import Graph
from ..data import neighbours
from ..data.batch import LoadedBatch, Tensors
from ..data.neighbours import Reach
from .lower import Extras, Lower, Rows

_PLACES = ("coord", "atype", "box", "n_node")


def graphs_of(framework: Framework, batch: LoadedBatch, reach: Reach) -> list[Graph] | None:
    """Return each frame's graph, from the reader or found now. None if some frame cannot be searched."""
    if batch.members:
        each = [graphs_of(framework, member, reach) for member in batch.members]
        return None if None in each else [graph for own in each for graph in own or ()]
    found = batch.graphs or neighbours.of_batch(
        {name: framework.numpy(v) for name in _PLACES if (v := batch.inputs.get(name)) is not None}, reach
    )
    return [graph for graph in found if graph] if all(found) else None


def extras_of(framework: Framework, parts: Sequence[tuple[LoadedBatch, slice]]) -> Extras:
    """Return the further inputs of the given frames of each batch, joined."""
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
    """Return outputs with a row for each atom or frame. They add up over the passes that share a frame."""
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
            if extras.atomic_virial:
                outputs[name] = total(value, "reached", atoms)
        else:
            outputs[name] = total(value, "reached" if name.endswith("_derv_r") else "centres", atoms)
        if name in lower.outputs and lower.outputs[name].reducible:
            outputs[f"{name}_redu"] = total(framework.double(value), "frames of centres", frames)
    return outputs
