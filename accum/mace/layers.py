"""Runs each of a model's layers, an interaction and its product, on a few atoms at a time."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..errors import AccumError
from ..passes.cut_layers import Layer
from ..passes.layers import Subgraph, subgraphs_on_device
from ..passes.recompute import Piece, adapter_for, sum_of_pieces

# The blocks' arguments that have a row for each atom, and for each edge.
_OF_ATOMS = ("node_attrs", "node_feats", "magmom_node_inv_feats", "magmom_node_attrs")
_OF_EDGES = ("edge_attrs", "edge_feats", "cutoff")


def _layers(model: Any) -> list[tuple[Any, Any]]:
    owners = [m for m in model.modules() if hasattr(m, "interactions") and hasattr(m, "products")]
    return [pair for m in owners for pair in zip(m.interactions, m.products, strict=True)]


def layers_of(model: Any) -> list[Layer]:
    """MACE's own blocks read only an atom's edges and their senders. Of any other, that is not known."""
    pairs, layers = _layers(model), []
    if any(type(block).__module__ != "mace.modules.blocks" for pair in pairs for block in pair):
        return []
    for interaction, product in pairs:
        # The model passes what the interaction returns straight to the product, which then runs both.
        layers.append(Layer(interaction, "forward", lambda size, method, **given: (given, None)))
        layers.append(Layer(product, "forward", partial(_layer, (interaction, product), interaction.forward)))
    return layers


def _layer(
    blocks: tuple[Any, Any],
    interact: Callable[..., Any],
    size: int,
    combine: Callable[..., Any],
    node_feats: dict[str, Any],
    sc: None,
    **for_product: Any,
) -> Any:
    given = dict(node_feats)
    edge_index, count = given.pop("edge_index"), len(given["node_feats"])
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    if unknown := {*tensors, *for_product} - {*_OF_ATOMS, *_OF_EDGES}:
        raise AccumError(f"accum cannot cut a layer that takes {min(unknown)}. Pass --max_atoms none.")
    rest, names = {name: given[name] for name in given.keys() - tensors.keys()}, [*tensors, *for_product]
    split, drops_ghosts = len(tensors), "lammps_natoms" in inspect.signature(interact).parameters

    def run(graph: Subgraph, *own: Any) -> list[Any]:
        centres, named = len(graph.centres), list(zip(names, own, strict=True))
        # As under LAMMPS, a block then spends little on atoms that only send. A first layer fetches none.
        ghosts = {"lammps_class": True, "lammps_natoms": (centres, 0), "first_layer": True}
        keywords = {**rest, **dict(named[:split]), **(ghosts if drops_ghosts else {})}
        message, skip = interact(edge_index=graph.edge_index, **keywords)
        skip = None if skip is None else skip[:centres]
        return [combine(node_feats=message[:centres], sc=skip, **dict(named[split:]))]

    pieces = [
        Piece(
            partial(run, graph),
            [graph.edges if name in _OF_EDGES else graph.nodes for name in tensors]
            + [graph.centres] * len(for_product),
            [graph.centres],
        )
        for graph in subgraphs_on_device(adapter_for(blocks[0]), edge_index, count, size)
    ]
    return sum_of_pieces(blocks, [*tensors.values(), *for_product.values()], pieces, [count])[0]
