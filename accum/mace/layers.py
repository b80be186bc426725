"""MACE's layers, each an interaction and its product, described so that they can run in pieces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from mace.modules import MACE, ScaleShiftMACE

from ..errors import AccumError
from ..passes.cut_layers import Cutter, Layer, require
from ..passes.graph_layer import Fields, GraphLayer, Tensors
from ..passes.subgraphs import EdgeList, Subgraph
from ..patches import takes

_ATOM_INPUTS = ("node_attrs", "magmom_node_inv_feats", "magmom_node_attrs")
# The product takes some of the same arguments as the interaction, but for the centres alone.
_OF_PRODUCT = {name: f"product's {name}" for name in _ATOM_INPUTS}
_TAKES = Fields(
    nodes=("node_feats", *_ATOM_INPUTS),
    centres=tuple(_OF_PRODUCT.values()),
    edges=("edge_attrs", "edge_feats", "cutoff", "vectors", "lengths"),
)
_GIVES = Fields(centres=("node_feats",))


class _Edges(NamedTuple):
    """Stands for the harmonics or the radial basis of all edges, which each piece computes for its own."""

    module: Any
    compute: Callable[..., Any]
    source: Any
    """The edges' vectors, or their lengths."""
    atomic_numbers: Any = None


def is_plain(model: Any) -> bool:
    """Whether it is MACE's usual model, in which only the layers use edges, and its energy is its atoms'."""
    return type(model) in (MACE, ScaleShiftMACE) and not hasattr(model, "joint_embedding")


def _harmonics(module: Any, cutter: Cutter, method: Callable[..., Any], vectors: Any) -> _Edges:
    return _Edges(module, method, vectors)


def _radial(module: Any, cutter: Cutter, method: Callable[..., Any], *given: Any) -> tuple[_Edges, None]:
    lengths, _, _, atomic_numbers = given
    return _Edges(module, method, lengths, atomic_numbers), None


def layers_of(model: Any) -> list[Layer]:
    """MACE's own blocks read only an atom's edges and their senders. A model with any other has no layers."""
    owners = [m for m in model.modules() if hasattr(m, "interactions") and hasattr(m, "products")]
    pairs = [pair for m in owners for pair in zip(m.interactions, m.products, strict=True)]
    if any(type(block).__module__ != "mace.modules.blocks" for pair in pairs for block in pair):
        return []
    layers = []
    for interaction, product in pairs:
        require("MACE", interaction, "forward", "node_attrs node_feats edge_attrs edge_feats edge_index ...")
        require("MACE", product, "forward", "node_feats sc node_attrs ...")
        layers.append(Layer(interaction, "forward", _postponed))
        layers.append(Layer(product, "forward", partial(_layer, (interaction, product), interaction.forward)))
    if is_plain(model):
        harmonics, radial = model.spherical_harmonics, model.radial_embedding
        require("MACE", radial, "forward", "edge_lengths node_attrs edge_index atomic_numbers")
        layers.append(Layer(harmonics, "forward", partial(_harmonics, harmonics)))
        layers.append(Layer(radial, "forward", partial(_radial, radial)))
    return layers


def _postponed(cutter: Cutter, interact: Callable[..., Any], **given: Any) -> tuple[dict[str, Any], None]:
    """The model hands an interaction's result straight to the product. So the product can run both."""
    return given, None


def _layer(
    blocks: tuple[Any, Any],
    interact: Callable[..., Any],
    cutter: Cutter,
    combine: Callable[..., Any],
    node_feats: dict[str, Any],
    sc: None,
    **for_product: Any,
) -> Any:
    given = dict(node_feats)  # the interaction's arguments, from `_postponed`
    graph = EdgeList(given.pop("edge_index").cpu().numpy(), len(given["node_feats"]))
    given["node_feats"], modules, harmonics, radial = (
        cutter.with_halo(given["node_feats"]),
        [*blocks],
        None,
        None,
    )
    if isinstance(given["edge_attrs"], _Edges):
        harmonics, radial, _ = (given.pop(name, None) for name in ("edge_attrs", "edge_feats", "cutoff"))
        given |= {"vectors": harmonics.source, "lengths": radial.source}
        modules.append(radial.module)
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    if unknown := (tensors.keys() - _TAKES.kinds().keys()) | (for_product.keys() - _OF_PRODUCT.keys()):
        raise AccumError(f"accum cannot cut a layer that takes {min(unknown)}. Pass --max_atoms none.")
    settings = {name: value for name, value in given.items() if name not in tensors}
    names, product_names = list(tensors), list(for_product)
    drops_ghosts = takes(interact, "lammps_class lammps_natoms first_layer ...")

    def call(piece: Subgraph, own: Tensors, needed: Sequence[str]) -> Tensors:
        centres, keywords = len(piece.centres), settings | {name: own[name] for name in names}
        if harmonics and radial:
            keywords["edge_attrs"] = harmonics.compute(keywords.pop("vectors"))
            keywords["edge_feats"], keywords["cutoff"] = radial.compute(
                keywords.pop("lengths"), own["node_attrs"], piece.edge_index, radial.atomic_numbers
            )
        if drops_ghosts:
            # As under LAMMPS, a block then spends little on atoms that only send. A first layer fetches none.
            keywords |= {"lammps_class": True, "lammps_natoms": (centres, 0), "first_layer": True}
        message, skip = interact(edge_index=piece.edge_index, **keywords)
        rest = {name: own[_OF_PRODUCT[name]] for name in product_names}
        skip = None if skip is None else skip[:centres]
        return {"node_feats": combine(node_feats=message[:centres], sc=skip, **rest)}

    arguments = tensors | {_OF_PRODUCT[name]: value for name, value in for_product.items()}
    return cutter.run(GraphLayer(call, _TAKES, _GIVES), modules, graph, arguments)["node_feats"]
