"""Runs a descriptor's own message-passing layers on a few atoms at a time."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...passes.cut_layers import Layer
from ...passes.layers import Subgraph, subgraphs_on_device
from ...passes.recompute import Piece, Tensor, adapter_for, sum_of_pieces
from ...patches import replaced

# What each argument of a layer is, in order. A tensor's rows are the atoms with their ghosts (g), the atoms
# (a), the edges (e) or the angles (t). n is the neighbour list, E and T index the edges and the angles, w is
# needed whole, and - is not read.
_REPFLOW, _REPFLOW_DYNAMIC, _REPFORMER, _REPINIT = "gaaanaaaaaww", "geetnae--tET", "gaanaa", "nggg-w"
# DPA-4's edge cache. Its other tensors have a row for each edge.
_OF_NODES, _ENDS, _MEMOS = ("deg", "inv_sqrt_deg"), ("src", "dst"), ("D_to_m_cache", "Dt_from_m_cache")

Cut = Callable[..., Any]
"""From the atoms of a piece, a layer's own method and its arguments, to what that method returns."""


def layers_of(model: Any) -> list[Layer]:
    """Those that can run in pieces. A compiled model has none, since it no longer calls its layers."""
    if any(_is(module, "_CompiledModel") for module in adapter_for(model).modules(model)):
        return []
    cuts = {id(layer): (layer, cut) for layer, cut in _cuts(model)}.values()
    return [Layer(layer, "call" if hasattr(layer, "call") else "forward", cut) for layer, cut in cuts]


def _is(module: Any, name: str) -> bool:
    return type(module).__name__ == name and type(module).__module__.startswith("deepmd.")


def _cuts(model: Any) -> Iterator[tuple[Any, Cut]]:
    for module in adapter_for(model).modules(model):
        if _is(module, "DescrptDPA3") and len(module.repflows.layers):
            layers, embedding = list(module.repflows.layers), module.repflows.angle_embd
            yield embedding, partial(_angle_embedding, embedding)
            yield from ((layer, partial(_repflow, layer, layer is layers[-1])) for layer in layers)
        elif _is(module, "DescrptDPA2") and not (hasattr(module, "call") and module.uses_graph_lower()):
            first = [block for block in (module.repinit, module.repinit_three_body) if block is not None]
            yield from ((block, partial(_repinit, block)) for block in first)
            yield from ((layer, partial(_repformer, layer)) for layer in module.repformers.layers)
        elif _is(module, "SO2Convolution"):
            yield module, partial(_convolution, module)


def _arguments(method: Callable[..., Any], args: Sequence[Any], named: dict[str, Any]) -> list[Any]:
    bound = inspect.signature(method).bind(*args, **named)
    bound.apply_defaults()
    return list(bound.args)


class _Behind(NamedTuple):
    """What DPA-3's layers hand on in place of the angles: those last stored, and what has yet to run on them.

    The features of edges and angles are what grows with a frame. So they are stored after every second layer
    only, and a piece runs the layer between again, and the angles' embedding.
    """

    angles: Tensor
    modules: tuple[Any, ...] = ()
    embed: Callable[..., Any] | None = None
    step: Callable[..., Any] | None = None
    nodes: Tensor | None = None
    """Those that `step` was given."""


def _angle_embedding(module: Any, _: int, method: Callable[..., Any], cosines: Tensor) -> _Behind:
    return _Behind(cosines, (module,), method)


def _repflow(layer: Any, last: bool, size: int, method: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """DPA-3's layers. What only the next one reads stays as rows. Nothing reads the last angles."""
    given, dynamic = _arguments(method, args, named), layer.use_dynamic_sel
    behind, (frames, atoms) = given[3], given[4].shape[:2]
    given[3], modules = behind.angles, (*behind.modules, layer)

    def catch_up(nodes: Tensor, edges: Tensor, h2: Tensor, angles: Tensor, *rest: Any) -> Any:
        angles = behind.embed(angles) if behind.embed else angles
        if behind.step:
            _, edges, angles = behind.step(rest[-1], edges, h2, angles, *rest[:-1])
        return method(nodes, edges, h2, angles, *rest[:-1])

    if frames * atoms <= size:
        nodes, edges, angles = catch_up(*given, behind.nodes)
        return nodes, edges, _Behind(angles)
    roles, results = (_REPFLOW_DYNAMIC, "aet") if dynamic else (_REPFLOW, "aaa")
    results = results[: 2 if last else 3 if behind.step else 1]
    flat = [i for i, axes in ((1, 3), (3, 4)) if len(given[i].shape) == axes]
    if results == "a" and not getattr(layer, "sequential_update", False):
        without_angles, run = [*given[:3], None, *given[4:]], partial(_of_nodes_alone, layer, method)
        nodes, *stored = _by_atoms([layer], size, run, without_angles, roles, results, flat)
    else:
        nodes, *stored = _by_atoms(
            modules, size, catch_up, [*given, behind.nodes], f"{roles}g", results, flat
        )
    nodes = _in_frames(nodes, frames)
    if last:
        return nodes, stored[0] if dynamic else _in_frames(stored[0], frames), None
    if stored:
        return nodes, stored[0], _Behind(stored[1])
    return nodes, given[1], behind._replace(modules=modules, step=method, nodes=given[0])


def _of_nodes_alone(layer: Any, method: Callable[..., Any], *given: Any) -> Any:
    """A layer's nodes do not hear its angles, which take half its time."""
    combine = layer.list_update

    def of_nodes(updates: list[Tensor], name: str) -> Tensor | None:
        return combine(updates, name) if name == "node" else None

    with replaced(layer, "update_angle", False), replaced(layer, "list_update", of_nodes):
        return method(*given)


def _repformer(layer: Any, size: int, method: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """DPA-2's layers."""
    given = _arguments(method, args, named)
    frames, atoms = given[3].shape[:2]
    if frames * atoms <= size:
        return method(*given)
    return tuple(
        _in_frames(rows, frames) for rows in _by_atoms([layer], size, method, given, _REPFORMER, "aaa")
    )


def _repinit(block: Any, size: int, method: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """DPA-2's first blocks, of whose five results it reads one."""
    given = _arguments(method, args, named)[: len(_REPINIT)]
    frames, atoms = given[0].shape[:2]
    if frames * atoms <= size:
        return method(*given)
    given[1] = given[1].reshape([frames, -1, 3])

    def first(nlist: Tensor, coord: Tensor, *rest: Any) -> Any:
        return method(nlist, coord.reshape([1, -1]), *rest)

    (features,) = _by_atoms([block], size, first, given, _REPINIT, "a")
    return _in_frames(features, frames), None, None, None, None


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape([-1, *tensor.shape[2:]])  # Paddle's `flatten` has no second derivative


def _in_frames(rows: Tensor, frames: int) -> Tensor:
    return rows.reshape([frames, rows.shape[0] // frames, *rows.shape[1:]])


def _by_atoms(
    modules: Sequence[Any],
    size: int,
    method: Callable[..., Any],
    given: list[Any],
    roles: str,
    results: str,
    flat: Sequence[int] = (),
) -> list[Tensor]:
    """The first results of `method(*given)`, with the frames' rows joined, as those at `flat` already are.

    To the layer, a piece is one frame whose ghosts are the other atoms that it hears.
    """
    ops, nlist = adapter_for(modules[0]), given[roles.index("n")]
    places = [i for i, role in enumerate(roles) if role in "gaetw" and given[i] is not None]
    indices = {role: ops.to_host(given[roles.index(role)]) for role in "nET" if role in roles}
    extended = given[roles.index("g")].shape[1]

    def run(own_indices: dict[str, Tensor], *own: Tensor) -> list[Tensor]:
        arguments = [own_indices.get(role) for role in roles]
        for i, tensor in zip(places, own, strict=True):
            arguments[i] = _in_frames(tensor, 1) if roles[i] in "ga" else tensor
        found = zip(results, method(*arguments), strict=False)
        return [_as_rows(tensor) if role == "a" else tensor for role, tensor in found]

    pieces = []
    for part in _parts(indices, extended, size):
        moved = {role: ops.to_device(values, nlist) for role, values in part.items()}
        reads, writes = [moved.get(roles[i]) for i in places], [moved[role] for role in results]
        pieces.append(Piece(partial(run, {role: moved[role] for role in indices}), reads, writes))
    inputs = [_as_rows(given[i]) if roles[i] in "ga" and i not in flat else given[i] for i in places]
    counts = {"a": nlist.shape[0] * nlist.shape[1], **{r.lower(): v.shape[1] for r, v in indices.items()}}
    return sum_of_pieces(modules, inputs, pieces, [counts[role] for role in results])


def _parts(indices: dict[str, NDArray[Any]], extended: int, size: int) -> Iterator[dict[str, NDArray[Any]]]:
    """For each piece, by role: the rows that it reads, and the indices as places among those."""
    frames, atoms, width = indices["n"].shape
    nlist = indices["n"].reshape(-1, width)
    place = np.zeros(frames * extended, nlist.dtype)
    for start in range(0, frames * atoms, size):
        centres = np.arange(start, min(start + size, frames * atoms))
        shift, real = centres // atoms * extended, nlist[centres] >= 0
        heard = np.maximum(nlist[centres], 0) + shift[:, None]
        own = shift + centres % atoms
        nodes = np.concatenate([own, np.setdiff1d(heard, own)])
        place[nodes] = np.arange(len(nodes))
        part = {"a": centres, "g": nodes, "n": np.where(real, place[heard], -1)[None]}
        if "E" in indices:  # both are in the order of the atoms that own them
            (first, last), angles = (np.searchsorted(indices[r][0], [start, centres[-1] + 1]) for r in "ET")
            owners, senders = indices["E"][:, first:last]
            part["e"], part["t"] = np.arange(first, last), np.arange(*angles)
            part["E"] = np.stack([owners - start, place[senders]])
            part["T"] = indices["T"][:, part["t"]] - np.array([[start], [first], [first]])
        yield part


def _convolution(layer: Any, size: int, method: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """DPA-4's messages."""
    features, cache, radial = _arguments(method, args, named)
    if len(features) <= size:
        return method(features, cache, radial)
    ops, fields = adapter_for(layer), cache._asdict() if hasattr(cache, "_asdict") else vars(cache)
    names = [name for name, value in fields.items() if ops.is_tensor(value) and name not in _ENDS]
    kind, edge_index = type(cache), cache.src.new_empty((2, len(cache.src)))
    edge_index[0], edge_index[1] = cache.src, cache.dst

    def run(graph: Subgraph, features: Tensor, radial: Tensor, *own: Tensor) -> list[Tensor]:
        tensors = dict(zip((*names, *_ENDS), (*own, *graph.edge_index), strict=True))
        return [method(features, kind(**tensors, **{m: {} for m in _MEMOS}), radial)[: len(graph.centres)]]

    pieces = [
        Piece(
            partial(run, graph),
            [
                graph.nodes,
                graph.edges,
                *(graph.nodes if name in _OF_NODES else graph.edges for name in names),
            ],
            [graph.centres],
        )
        for graph in subgraphs_on_device(ops, edge_index, len(features), size)
    ]
    inputs = [features, radial, *(fields[name] for name in names)]
    return sum_of_pieces([layer], inputs, pieces, [len(features)])[0]
