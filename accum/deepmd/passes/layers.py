"""The message-passing layers of DPA-2, DPA-3 and DPA-4, described so that they can run in pieces."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...passes.cut_layers import Cutter, Layer, require
from ...passes.graph_layer import Fields, GraphLayer, Tensors
from ...passes.recompute import Tensor, adapter_for
from ...passes.subgraphs import EdgeList, NeighbourList, Subgraph
from ...patches import replaced

Method = Callable[..., Any]

# DPA-3. With `use_dynamic_sel` it lists its edges and angles, and otherwise pads each atom's to one length.
_REPFLOW = (
    "node_ebd_ext edge_ebd h2 angle_ebd nlist nlist_mask sw a_nlist a_nlist_mask a_sw edge_index angle_index"
)
_PADDED_TAKES = Fields(
    nodes=("node_ebd_ext", "earlier_nodes"),
    centres=("edge_ebd", "h2", "angle_ebd", "nlist_mask", "sw", "a_nlist", "a_nlist_mask", "a_sw"),
    shared=("edge_index", "angle_index"),
)
_PADDED_GIVES = Fields(centres=("nodes", "edges", "angles"))
_LISTED_TAKES = Fields(
    nodes=("node_ebd_ext", "earlier_nodes"),
    centres=("nlist_mask",),
    edges=("edge_ebd", "h2", "sw"),
    angles=("angle_ebd", "a_sw"),
)
_LISTED_GIVES = Fields(centres=("nodes",), edges=("edges",), angles=("angles",))

# DPA-2's layers, and the blocks before them, whose arguments have other names under --pt-expt.
_REPFORMER = "g1_ext g2 h2 nlist nlist_mask sw"
_REPFORMER_TAKES = Fields(nodes=("g1_ext",), centres=("g2", "h2", "nlist_mask", "sw"))
_REPFORMER_GIVES = Fields(centres=("g1", "g2", "h2"))
_REPINIT = (
    "nlist extended_coord extended_atype extended_atype_embd mapping type_embedding",
    "nlist extended_coord extended_atype extended_atype_embd mapping type_embedding fparam",
    "nlist coord_ext atype_ext atype_embd_ext mapping type_embedding",
)
_REPINIT_TAKES = Fields(nodes=("coord", "types", "embedded_types"), shared=("type_embedding",))

# DPA-4 passes its graph as an "edge cache". Any tensor in it that is not named here has a row for each edge.
_CONVOLUTION = "x edge_cache radial_feat"
_CACHE_NODES, _CACHE_ENDS = ("deg", "inv_sqrt_deg"), ("src", "dst")
_CACHE_MEMOS = ("D_to_m_cache", "Dt_from_m_cache")


def layers_of(model: Any) -> list[Layer]:
    """Those that can run in pieces. A compiled model has none, since it no longer calls its layers."""
    modules = adapter_for(model).modules(model)
    if any(_is(module, "_CompiledModel") for module in modules):
        return []
    return list({id(layer.module): layer for module in modules for layer in _layers_in(module)}.values())


def has_regions(model: Any) -> bool:
    """Whether ranks can share a frame: the model is a DPA-3 whose layers take no rows for periodic images."""
    descriptor: Any = getattr(model.atomic_model, "descriptor", None)
    return _is(descriptor, "DescrptDPA3") and descriptor.repflows.use_loc_mapping and bool(layers_of(model))


def _is(module: Any, name: str) -> bool:
    return type(module).__name__ == name and type(module).__module__.startswith("deepmd.")


def _layers_in(module: Any) -> Iterator[Layer]:
    if _is(module, "DescrptDPA3") and len(module.repflows.layers):
        layers = list(module.repflows.layers)
        yield _layer(module.repflows.angle_embd, _angle_embedding, "xx", "x")
        yield _layer(module.repflows.edge_embd, _edge_embedding, "xx", "x")
        act = module.repflows.act  # a module, but under --pt-expt a function
        yield (
            Layer(act, "forward", _activation)
            if hasattr(act, "forward")
            else Layer(module.repflows, "act", _activation)
        )
        for layer in layers:
            require("DeePMD-kit", layer, "list_update", "update_list update_name")
            yield _layer(layer, partial(_repflow, layer is layers[-1]), _REPFLOW)
    elif _is(module, "DescrptDPA2") and not (hasattr(module, "call") and module.uses_graph_lower()):
        blocks = [block for block in (module.repinit, module.repinit_three_body) if block is not None]
        yield from (_layer(block, _repinit, *_REPINIT) for block in blocks)
        yield from (_layer(layer, _repformer, _REPFORMER) for layer in module.repformers.layers)
    elif _is(module, "SO2Convolution"):
        yield _layer(module, _convolution, _CONVOLUTION)


def _layer(module: Any, in_pieces: Method, *parameters: str) -> Layer:
    """`in_pieces` gets the module, a `Cutter`, the module's own method, and its arguments by name."""
    name = "call" if hasattr(module, "call") else "forward"
    require("DeePMD-kit", module, name, *parameters)

    def stand_in(cutter: Cutter, method: Method, *given: Any, **named: Any) -> Any:
        bound = inspect.signature(method).bind(*given, **named)
        bound.apply_defaults()
        return in_pieces(module, cutter, method, dict(bound.arguments))

    return Layer(module, name, stand_in)


class _Angles(NamedTuple):
    """What DPA-3's layers hand on in place of the angles: those last stored, and what has yet to run on them.

    The features of edges and angles are what grows with a frame. So they are stored only after every second
    layer, and a piece runs the layer in between again, as it does the angles' embedding.
    """

    stored: Tensor | None
    modules: tuple[Any, ...] = ()
    """Those of the next two."""
    embed: Method | None = None
    earlier_layer: Method | None = None
    earlier_nodes: Tensor | None = None
    """The nodes that `earlier_layer` was given."""


def _angle_embedding(module: Any, cutter: Cutter, method: Method, given: dict[str, Any]) -> _Angles:
    (cosines,) = given.values()
    return _Angles(cosines, (module,), method)


class _Edges(NamedTuple):
    """What the first layer gets in place of the edges' embedding, which each piece computes for its own."""

    lengths: Tensor
    """Or their smoothed inverses."""
    module: Any
    embed: Method


def _edge_embedding(module: Any, cutter: Cutter, method: Method, given: dict[str, Any]) -> _Edges:
    (lengths,) = given.values()
    return _Edges(lengths, module, method)


def _activation(cutter: Cutter, method: Method, value: Any) -> Any:
    if not isinstance(value, _Edges):
        return method(value)
    return value._replace(embed=lambda lengths: method(value.embed(lengths)))


def _repflow(is_last: bool, layer: Any, cutter: Cutter, method: Method, given: dict[str, Any]) -> Any:
    """A layer of DPA-3. The edges and angles that only the next layer reads keep their frames joined."""
    angles, (frames, atoms) = given["angle_ebd"], given["nlist"].shape[:2]
    given = given | {"node_ebd_ext": _in_frames(cutter.with_halo(_joined(given["node_ebd_ext"])), frames)}
    needs_angles = _is_sequential(layer)
    if not layer.update_angle:
        angles = angles._replace(stored=None, embed=None)
    is_listed, modules = layer.use_dynamic_sel, (*angles.modules, layer)
    arguments = given | {"angle_ebd": angles.stored, "earlier_nodes": angles.earlier_nodes}
    embed, earlier_layer, embed_edges, of_edges = angles.embed, angles.earlier_layer, None, []
    if isinstance(first := given["edge_ebd"], _Edges):
        arguments["edge_ebd"], embed_edges, of_edges = first.lengths, first.embed, [first.module]

    def call(own: dict[str, Any], needed: Sequence[str]) -> dict[str, Any]:
        own = {name: own.get(name) for name in (*_REPFLOW.split(), "earlier_nodes")}
        earlier_nodes, nodes_alone = own.pop("earlier_nodes"), [*needed] == ["nodes"] and not needs_angles
        if embed_edges:
            own["edge_ebd"] = embed_edges(own["edge_ebd"])
        if embed and (earlier_layer or not nodes_alone):
            own["angle_ebd"] = embed(own["angle_ebd"])
        if earlier_layer:
            _, own["edge_ebd"], own["angle_ebd"] = earlier_layer(**own | {"node_ebd_ext": earlier_nodes})
        found = _nodes_alone(layer, method, own) if nodes_alone else method(**own)
        return dict(zip(_PADDED_GIVES.centres, found, strict=True))

    if cutter.kept_atoms(frames * atoms) == frames * atoms:
        nodes, edges, new_angles = call(arguments, ()).values()
        return nodes, edges, _Angles(new_angles)
    takes, gives = (_LISTED_TAKES, _LISTED_GIVES) if is_listed else (_PADDED_TAKES, _PADDED_GIVES)
    axes = {"edge_ebd": 3, "angle_ebd": 4}  # when their frames are joined
    joined = [
        name for name in axes if arguments[name] is not None and len(arguments[name].shape) == axes[name]
    ]

    def run(*results: str) -> Tensors:
        own = Fields(*([name for name in names if name in results] for names in gives))
        if results == ("nodes",) and not (needs_angles or earlier_layer):
            return _run_on_frames(
                cutter, [layer, *of_edges], call, takes, own, arguments | {"angle_ebd": None}, joined
            )
        return _run_on_frames(cutter, [*modules, *of_edges], call, takes, own, arguments, joined)

    keeps = cutter.kept_atoms(frames * atoms) > 0
    if is_last:
        # Nothing reads its angles, and an energy does not read its edges. On Paddle, a kept graph would get
        # zeros for the angles that those edges read, where it should get no gradient, so they run apart.
        found = run("nodes") | run("edges") if keeps else run("nodes", "edges")
        edges = found["edges"] if is_listed else _in_frames(found["edges"], frames)
        return _in_frames(found["nodes"], frames), edges, None
    if earlier_layer or keeps:  # atoms that keep their inner tensors should not run a layer twice
        found = run("nodes", "edges") if angles.stored is None else run("nodes", "edges", "angles")
        return _in_frames(found["nodes"], frames), found["edges"], _Angles(found.get("angles"))
    pending = angles._replace(modules=modules, earlier_layer=method, earlier_nodes=given["node_ebd_ext"])
    return _in_frames(run("nodes")["nodes"], frames), given["edge_ebd"], pending


def _is_sequential(layer: Any) -> bool:
    """Whether its nodes depend on its angles. Paddle's layer takes that setting, but never reads it."""
    if type(layer).__module__.startswith("deepmd.pd."):
        reads = inspect.unwrap(type(layer).forward).__code__.co_names
        return "sequential_update" in reads and layer.sequential_update
    return getattr(layer, "sequential_update", False)


def _nodes_alone(layer: Any, method: Method, given: dict[str, Any]) -> Any:
    """Otherwise, a layer's new nodes do not depend on its angles, which take half of its time."""
    combine = layer.list_update

    def of_nodes(updates: list[Tensor], name: str) -> Tensor | None:
        return combine(updates, name) if name == "node" else None

    with replaced(layer, "update_angle", False), replaced(layer, "list_update", of_nodes):
        return method(**given | {"angle_ebd": None})


def _repformer(layer: Any, cutter: Cutter, method: Method, given: dict[str, Any]) -> Any:
    """A layer of DPA-2."""

    def call(own: dict[str, Any], needed: Sequence[str]) -> dict[str, Any]:
        return dict(zip(_REPFORMER_GIVES.centres, method(**own), strict=True))

    found = _run_on_frames(cutter, [layer], call, _REPFORMER_TAKES, _REPFORMER_GIVES, given)
    return tuple(_in_frames(found[name], given["nlist"].shape[0]) for name in _REPFORMER_GIVES.centres)


def _repinit(block: Any, cutter: Cutter, method: Method, given: dict[str, Any]) -> Any:
    """A block before DPA-2's layers. Of its five results, DPA-2 reads the first."""
    nlist, coord, types, embedded_types, _, type_embedding, *_ = given.values()
    frames = nlist.shape[0]
    arguments = {"nlist": nlist, "coord": coord.reshape([frames, -1, 3]), "types": types}
    arguments |= {"embedded_types": embedded_types, "type_embedding": type_embedding}

    def call(own: dict[str, Any], needed: Sequence[str]) -> Any:
        atoms = own["coord"].reshape([1, -1]), own["types"], own.get("embedded_types")
        return {"g1": method(own["nlist"], *atoms, None, own.get("type_embedding"))[0]}

    found = _run_on_frames(cutter, [block], call, _REPINIT_TAKES, Fields(centres=("g1",)), arguments)
    return _in_frames(found["g1"], frames), None, None, None, None


def _run_on_frames(
    cutter: Cutter,
    modules: Sequence[Any],
    call: Callable[[dict[str, Any], Sequence[str]], dict[str, Any]],
    takes: Fields,
    gives: Fields,
    given: dict[str, Any],
    joined: Sequence[str] = (),
) -> Tensors:
    """`cutter.run` for a layer with a neighbour list, whose atoms' tensors begin with an axis of frames.

    The results have their frames joined, as the arguments in `joined` already have. To the layer, a piece is
    one frame whose ghost atoms are the senders.
    """
    ops, of_atoms, is_listed = adapter_for(modules[0]), {*takes.nodes, *takes.centres}, bool(takes.edges)
    lists = [ops.to_host(given[name]) for name in ("edge_index", "angle_index") if is_listed]
    graph = NeighbourList(ops.to_host(given["nlist"]), given[takes.nodes[0]].shape[1], *lists)

    def on_piece(piece: Subgraph, own: Tensors, needed: Sequence[str]) -> Tensors:
        own = {name: _in_frames(rows, 1) if name in of_atoms else rows for name, rows in own.items()}
        own["nlist"] = piece.neighbours
        if is_listed:
            own |= {"edge_index": piece.edge_index, "angle_index": piece.angle_index}
        found = call(own, needed)
        return {name: _joined(found[name]) if name in gives.centres else found[name] for name in needed}

    arguments = {
        name: _joined(given[name]) if name in of_atoms and name not in joined else given[name]
        for name in takes.kinds()
        if given[name] is not None
    }
    return cutter.run(GraphLayer(on_piece, takes, gives), modules, graph, arguments)


def _joined(tensor: Tensor) -> Tensor:
    return tensor.reshape([-1, *tensor.shape[2:]])  # Paddle's `flatten` has no second derivative


def _in_frames(rows: Tensor, frames: int) -> Tensor:
    return rows.reshape([frames, rows.shape[0] // frames, *rows.shape[1:]])


def _convolution(layer: Any, cutter: Cutter, method: Method, given: dict[str, Any]) -> Any:
    """A convolution of DPA-4."""
    ops, cache = adapter_for(layer), given["edge_cache"]
    fields, cache_type = cache._asdict() if hasattr(cache, "_asdict") else vars(cache), type(cache)
    cached = [name for name, value in fields.items() if ops.is_tensor(value) and name not in _CACHE_ENDS]
    of_edges = [name for name in cached if name not in _CACHE_NODES]
    takes = Fields(nodes=("x", *_CACHE_NODES), edges=("radial_feat", *of_edges))

    def call(piece: Subgraph, own: Tensors, needed: Sequence[str]) -> Tensors:
        tensors = {name: own[name] for name in cached} | dict(zip(_CACHE_ENDS, piece.edge_index, strict=True))
        own_cache = cache_type(**tensors, **{name: {} for name in _CACHE_MEMOS})
        return {"x": method(own["x"], own_cache, own["radial_feat"])}

    graph = EdgeList(np.stack([ops.to_host(fields[name]) for name in _CACHE_ENDS]), len(given["x"]))
    arguments = {
        "x": given["x"],
        "radial_feat": given["radial_feat"],
        **{name: fields[name] for name in cached},
    }
    return cutter.run(GraphLayer(call, takes, Fields(nodes=("x",))), [layer], graph, arguments)["x"]
