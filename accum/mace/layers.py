"""Runs each of a model's layers, an interaction and its product, on a few atoms at a time."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from ..errors import AccumError
from ..passes.layers import Subgraph, subgraphs_on_device
from ..passes.recompute import Piece, adapter_for, sum_of_pieces

# The blocks' arguments that have a row for each atom, and for each edge.
_OF_ATOMS = ("node_attrs", "node_feats", "magmom_node_inv_feats", "magmom_node_attrs")
_OF_EDGES = ("edge_attrs", "edge_feats", "cutoff")


def _layers(model: Any) -> list[tuple[Any, Any]]:
    owners = [m for m in model.modules() if hasattr(m, "interactions") and hasattr(m, "products")]
    return [pair for m in owners for pair in zip(m.interactions, m.products, strict=True)]


def cuttable(model: Any) -> bool:
    """MACE's own blocks hear only an atom's edges and their senders. Of any other, that is not known."""
    blocks = [block for layer in _layers(model) for block in layer]
    return bool(blocks) and all(type(block).__module__ == "mace.modules.blocks" for block in blocks)


@contextmanager
def in_layers(model: Any, size: int) -> Iterator[None]:
    """Inside it, `model` holds the inner tensors of `size` atoms at a time. Backward passes may follow it."""
    with ExitStack() as undo:
        for interaction, product in _layers(model):
            run = partial(_layer, (interaction, product), interaction.forward, product.forward, size)
            # The model hands what the interaction returns straight to the product, which then runs both.
            undo.enter_context(patch.object(interaction, "forward", lambda **given: (given, None)))
            undo.enter_context(patch.object(product, "forward", run))
        yield


def _layer(
    blocks: tuple[Any, Any],
    interact: Callable[..., Any],
    combine: Callable[..., Any],
    size: int,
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
