"""One frame, with the model's own layers run on a few atoms at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from nequip.data import AtomicDataDict as Keys
from nequip.nn.utils import with_edge_vectors_

from .. import in_pieces
from ..passes.cut_layers import Layer
from .batches import Data

# Each of these reads only an atom, its edges, and its neighbours' types.
_LOCAL = {
    "EdgeLengthNormalizer", "BesselEdgeLengthEncoding", "ProductTypeEmbedding", "TwoBodySplineScalarEmbed",
    "ScalarMLP", "TwoBodySphericalHarmonicTensorEmbed", "Allegro_Module", "EdgewiseReduce",
    "PerTypeScaleShift", "AddRadialCutoffToData", "ZBL", "LennardJones", "SimpleLennardJones",
}  # fmt: skip


def name_of(thing: Any) -> str:
    """Its class's, if that is NequIP's or Allegro's. A packaged model has its own copies of the classes."""
    kind = type(thing)
    return kind.__name__ if {"nequip", "allegro"} & {*kind.__module__.split(".")[:2]} else ""


class Stage(torch.nn.Module):  # type: ignore[misc]
    """Consecutive modules as a layer for `in_pieces`, from some fields of atoms and edges to one of atoms."""

    def __init__(self, modules: Sequence[Any], nodes: Sequence[str], edges: Sequence[str], out: str) -> None:
        super().__init__()
        self.steps = torch.nn.ModuleList(modules)
        self._nodes, self._edges, self._out = nodes, edges, out

    def forward(self, nodes: Sequence[Any], edges: Sequence[Any], edge_index: Any) -> Any:
        data = dict(zip((*self._nodes, *self._edges), (*nodes, *edges), strict=True))
        data[Keys.EDGE_INDEX_KEY] = edge_index.flip(0)
        for module in self.steps:
            data = module(data)
        return data[self._out]

    def run(self, size: int, data: Data) -> Data:
        data = with_edge_vectors_(data, with_lengths=False)
        nodes, edges = (tuple(data[field] for field in fields) for fields in (self._nodes, self._edges))
        data[self._out] = in_pieces(self, nodes, edges, data[Keys.EDGE_INDEX_KEY].flip(0), size)
        return data


def _is_local(module: Any) -> bool:
    return (
        all(map(_is_local, module))
        if name_of(module) == "SequentialGraphNetwork"
        else name_of(module) in _LOCAL
    )


def _staged(network: Any, whole: bool) -> list[Any]:
    """Allegro is one stage up to the sum over atoms. In NequIP each convolution is one."""
    modules = list(network)
    if not whole and name_of(modules[-1]) == "AtomwiseReduce" and all(map(_is_local, modules[:-1])):
        return [
            Stage(modules[:-1], [Keys.ATOM_TYPE_KEY], [Keys.EDGE_VECTORS_KEY], modules[-1].field),
            modules[-1],
        ]
    nodes = Keys.NODE_FEATURES_KEY, Keys.NODE_ATTRS_KEY, Keys.ATOM_TYPE_KEY
    edges = Keys.EDGE_ATTRS_KEY, Keys.EDGE_EMBEDDING_KEY
    return [
        Stage([module], nodes, edges, Keys.NODE_FEATURES_KEY)
        if name_of(module) == "ConvNetLayer" and name_of(module.conv) == "InteractionBlock"
        else module
        for module in modules
    ]


def layers_of(model: Any, keeps_fields: bool) -> list[Layer]:
    """If `keeps_fields`, the model's output must keep its inner fields, such as those of the edges."""
    networks = [module for module in model.modules() if name_of(module) == "SequentialGraphNetwork"]
    staged = [(network, _staged(network, keeps_fields)) for network in networks]
    return [
        Layer(network, "forward", partial(_forward, steps))
        for network, steps in staged
        if any(isinstance(step, Stage) for step in steps)
    ]


def _forward(steps: list[Any], size: int, _: Any, data: Data) -> Data:
    for step in steps:
        data = step.run(size, data) if isinstance(step, Stage) else step(data)
    return data
