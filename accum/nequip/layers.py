"""NequIP's and Allegro's layers, described so that they can run in pieces."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from nequip.data import AtomicDataDict as Keys
from nequip.nn.utils import with_edge_vectors_

from ..passes.cut_layers import Cutter, Layer, require
from ..passes.graph_layer import Fields, GraphLayer, Tensors
from ..passes.subgraphs import EdgeList, Subgraph
from ..patches import replaced
from .batches import Data

_PAIR_POTENTIALS = {"AddRadialCutoffToData", "ZBL", "LennardJones", "SimpleLennardJones"}
# Each of these reads only an atom, its edges, and its neighbours' types.
_LOCAL = {
    "EdgeLengthNormalizer", "BesselEdgeLengthEncoding", "ProductTypeEmbedding", "TwoBodySplineScalarEmbed",
    "ScalarMLP", "TwoBodySphericalHarmonicTensorEmbed", "Allegro_Module", "EdgewiseReduce",
    "PerTypeScaleShift", *_PAIR_POTENTIALS,
}  # fmt: skip
_CONVOLUTION_TAKES = Fields(
    nodes=(Keys.NODE_FEATURES_KEY, Keys.NODE_ATTRS_KEY, Keys.ATOM_TYPE_KEY),
    edges=(Keys.EDGE_ATTRS_KEY, Keys.EDGE_EMBEDDING_KEY),
)
# A convolution that computes the harmonics and the radial basis of its own edges, with these modules.
_EMBEDDING_TAKES = _CONVOLUTION_TAKES._replace(edges=(Keys.EDGE_VECTORS_KEY,))
_EMBEDDING = ["SphericalHarmonicEdgeAttrs", "EdgeLengthNormalizer", "BesselEdgeLengthEncoding", "ApplyFactor"]
_READOUT = {"ScalarMLP", "PerTypeScaleShift", "AtomwiseReduce"}
_NETWORK_TAKES = Fields(nodes=(Keys.ATOM_TYPE_KEY,), edges=(Keys.EDGE_VECTORS_KEY,))


def name_of(thing: Any) -> str:
    """The name of its class if that is NequIP's or Allegro's, and "" otherwise.

    A packaged model has its own copies of the classes, so `isinstance` would not know them.
    """
    kind = type(thing)
    return kind.__name__ if {"nequip", "allegro"} & {*kind.__module__.split(".")[:2]} else ""


class _Stage(NamedTuple):
    """Consecutive modules that run in pieces as one layer, and give one field with a row for each atom."""

    modules: Sequence[Any]
    takes: Fields
    gives: str

    def run(self, cutter: Cutter, data: Data) -> Data:
        data = with_edge_vectors_(data, with_lengths=False)
        arguments = {field: data[field] for field in self.takes.kinds()}
        if Keys.NODE_FEATURES_KEY in arguments:
            arguments[Keys.NODE_FEATURES_KEY] = cutter.with_halo(arguments[Keys.NODE_FEATURES_KEY])
        # NequIP lists the receivers first.
        graph = EdgeList(data[Keys.EDGE_INDEX_KEY].cpu().numpy()[::-1], len(data[Keys.ATOM_TYPE_KEY]))
        layer = GraphLayer(self._call, self.takes, Fields(nodes=(self.gives,)))
        data.update(cutter.run(layer, self.modules, graph, arguments))
        return data

    def _call(self, piece: Subgraph, own: Tensors, needed: Sequence[str]) -> Tensors:
        data = own | {Keys.EDGE_INDEX_KEY: piece.edge_index.flip(0)}
        for module in self.modules:
            with _for_centres_alone(module, len(piece.centres)):
                data = module(data)
        return data


def _is_convolution(module: Any) -> bool:
    return name_of(module) == "ConvNetLayer" and name_of(module.conv) == "InteractionBlock"


@contextmanager
def _for_centres_alone(module: Any, centres: int) -> Iterator[None]:
    """Have a convolution drop the atoms that only send, once their messages are summed.

    They are most of a piece's atoms. A residual connection adds all rows back, so it has to keep them.
    """
    with ExitStack() as undo:
        if _is_convolution(module) and not module.resnet:
            scatter, skip = module.conv.tp_scatter, module.conv.sc
            undo.enter_context(
                replaced(scatter, "forward", partial(_first_results, scatter.forward, centres))
            )
            if skip is not None:
                undo.enter_context(replaced(skip, "forward", partial(_on_first_rows, skip.forward, centres)))
        yield


def _first_results(method: Callable[..., Any], rows: int, *given: Any, **named: Any) -> Any:
    return method(*given, **named)[:rows]


def _on_first_rows(method: Callable[..., Any], rows: int, *given: Any) -> Any:
    return method(*(tensor[:rows] for tensor in given))


def _is_local(module: Any) -> bool:
    if name_of(module) == "SequentialGraphNetwork":
        return all(map(_is_local, module))
    return name_of(module) in _LOCAL


def _is_plain_nequip(network: Any) -> bool:
    """Whether it is as NequIP's own builder makes it: the embeddings, the convolutions, and a readout."""
    modules = [*network]
    after = [*itertools.dropwhile(_is_convolution, modules[5:])]
    return (
        [*map(name_of, modules[:5])] == ["NodeTypeEmbed", *_EMBEDDING]
        and len(after) < len(modules) - 5
        and all(name_of(module) in {*_READOUT, *_PAIR_POTENTIALS} for module in after)
    )


def has_regions(model: Any) -> bool:
    """Whether its atoms affect each other only in stages that run in pieces, so ranks can share a frame."""
    networks = [
        m.model.func for m in model.modules() if name_of(getattr(m, "model", None)) == "ForceStressOutput"
    ]
    if len(networks) != 1 or name_of(networks[0]) != "SequentialGraphNetwork":
        return False
    *body, last = networks[0]
    return name_of(last) == "AtomwiseReduce" and (all(map(_is_local, body)) or _is_plain_nequip(networks[0]))


def _steps(network: Any, keeps_fields: bool) -> list[Any]:
    """Its modules, some joined into stages. Allegro is one stage up to the sum over atoms."""
    *body, last = network
    if body and not keeps_fields and name_of(last) == "AtomwiseReduce" and all(map(_is_local, body)):
        return [_Stage(body, _NETWORK_TAKES, last.field), last]
    if not keeps_fields and _is_plain_nequip(network):
        (types, *embedding), rest = [*network][:5], [*network][5:]
        stages = [
            _Stage([*embedding, m], _EMBEDDING_TAKES, Keys.NODE_FEATURES_KEY)
            for m in rest
            if _is_convolution(m)
        ]
        after = rest[len(stages) :]
        # A pair potential reads the edges' lengths and their cutoff.
        return [types, *stages, *([] if {*map(name_of, after)} <= _READOUT else embedding[1:3]), *after]
    return [
        _Stage([module], _CONVOLUTION_TAKES, Keys.NODE_FEATURES_KEY) if _is_convolution(module) else module
        for module in network
    ]


def layers_of(model: Any, keeps_fields: bool) -> list[Layer]:
    """If `keeps_fields`, the model's output must keep its inner fields, such as those of the edges."""
    layers = []
    for network in (module for module in model.modules() if name_of(module) == "SequentialGraphNetwork"):
        steps = _steps(network, keeps_fields)
        if staged := [module for step in steps if isinstance(step, _Stage) for module in step.modules]:
            for module in (network, *staged):
                require("NequIP", module, "forward", "data", "input")
            for module in filter(_is_convolution, staged):
                require(
                    "NequIP", module.conv.tp_scatter, "forward", "x edge_attr edge_weight edge_dst edge_src"
                )
            layers.append(Layer(network, "forward", partial(_forward, steps)))
    return layers


def _forward(steps: list[Any], cutter: Cutter, method: Any, data: Data) -> Data:
    for step in steps:
        data = step.run(cutter, data) if isinstance(step, _Stage) else step(data)
    return data
