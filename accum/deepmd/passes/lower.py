"""Runs a model on a given graph of neighbours, such as joined frames or a piece of one frame.

DeePMD-kit calls the part of a model that follows its search for neighbours the lower interface.
"""

from __future__ import annotations

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from ...backends.framework import Framework
from ...passes.potential import Counts
from ...passes.recompute import adapter_for
from ...plan import graphs
from ...plan.graphs import NOBODY, Graph, Indices
from .. import patches
from ..data import neighbours
from ..data.batch import Tensors, is_tensor
from ..data.neighbours import Reach
from ..trainers import Package

_SEAMS = ("call_common", "forward_common")
_GENERIC = "make_model.<locals>."


class Extras(NamedTuple):
    """The inputs of a pass other than the atoms' positions and types."""

    like: Any
    """A tensor of the coordinates' dtype and device."""
    starts: Indices
    """The number of each frame's first atom, and last of all the count of atoms."""
    fparam: Any = None
    charge_spin: Any = None
    aparam: Any = None
    """The atomic parameters, with a row for each atom."""
    atomic_virial: bool = False
    """Whether each atom's virial is wanted, and not only each frame's."""

    def frames_of(self, atoms: Indices) -> Indices:
        return np.searchsorted(self.starts, atoms, "right") - 1


class Rows(NamedTuple):
    """A pass's outputs, by DeePMD-kit's inner names."""

    values: Tensors
    """Derivatives have a row for each of `reached`, and the others for each of `centres`."""
    centres: Indices
    reached: Indices


def is_derivative(name: str) -> bool:
    return name.endswith(("_derv_r", "_derv_c"))


def concatenated(framework: Framework, each: Sequence[Rows]) -> Rows:
    values = {name: framework.concat([rows.values[name] for rows in each]) for name in each[0].values}
    return Rows(values, *(np.concatenate([rows[field] for rows in each]) for field in (1, 2)))


def _caps(model: Any) -> Iterator[tuple[float, tuple[int, ...]]]:
    for module in adapter_for(model).modules(model):
        if hasattr(module, "get_rcut") and hasattr(module, "get_sel"):
            yield float(module.get_rcut()), tuple(module.get_sel())
        if hasattr(module, "a_rcut") and hasattr(module, "a_sel"):  # of DPA-3's angles
            yield float(module.a_rcut), (module.a_sel,)


class Lower(ABC):
    """A model's lower interface, with the rules by which its neighbours are chosen."""

    def __init__(self, model: Any, package: Package, seam: str, sel: Sequence[int] | None) -> None:
        patches.check(package.name, model=model)
        self.model, self.framework, self._package = model, package.framework, package
        self.seam = seam
        """The method that the model's `forward` calls for all but the naming of its outputs."""
        self.is_local = not model.has_message_passing()
        """Whether an atom's outputs depend on its own neighbours alone."""
        defined = model.atomic_output_def()
        self.outputs = {name: defined[name] for name in defined.keys() if name != "mask"}  # noqa: SIM118
        self._names = [*self.outputs]
        for name, output in self.outputs.items():
            self._names += [f"{name}_derv_r"] * (output.reducible and output.r_differentiable)
            self._names += [f"{name}_derv_c"] * (output.reducible and output.c_differentiable)
        caps = [(rcut, own if sel else ()) for rcut, own in set(_caps(model))]
        excluded = model.atomic_model.pair_exclude_types if seam == "call_common" else ()
        blocks = [m for m in adapter_for(model).modules(model) if getattr(m, "use_dynamic_sel", False)]
        self._angles = next(((m.a_rcut, m.a_sel) for m in blocks if hasattr(m, "a_rcut")), None)
        neighbours.library()  # before any reader is forked
        self.reach = Reach(model.get_rcut(), sel, model.mixed_types(), caps, [*map(tuple, excluded or ())])

    def counts(self, found: Sequence[Graph]) -> Counts:
        """Count each graph's centres and edges, and its angles if the model's memory follows those."""
        each = [np.count_nonzero(graph.table != NOBODY, axis=1) for graph in found]
        atoms, edges, most = np.array([(len(own), own.sum(), own.max()) for own in each]).T
        return Counts(
            atoms, edges, most, np.array([*map(self._count_angles, found)]) if self._angles else None
        )

    def _count_angles(self, graph: Graph) -> int:
        assert self._angles
        (cutoff, most), (centres, places) = self._angles, np.nonzero(graph.table != NOBODY)
        vectors = graph.coord[graph.table[centres, places]] - graph.coord[centres]
        near = np.bincount(centres[np.einsum("ij,ij->i", vectors, vectors) < cutoff**2])
        return int((np.minimum(near, most) ** 2).sum())

    @abstractmethod
    def run(self, graph: Graph, extras: Extras, derivatives: bool = True) -> Rows:
        """Run the model on a graph. Unless the model is local, the centres must be whole frames."""

    def _of_rows(self, values: Any, rows: Indices) -> Any:
        return None if values is None else self.framework.take(values, self.framework.beside(rows, values))


class Listed(Lower):
    """A lower interface that takes a table of neighbours, to which any graph is one frame."""

    def run(self, graph: Graph, extras: Extras, derivatives: bool = True) -> Rows:
        if extras.charge_spin is None:
            return self._run(graph, extras, None, derivatives)
        # The descriptor has one charge for all the atoms of a call.
        frames = extras.frames_of(graph.centres)
        kinds = np.unique(self.framework.numpy(extras.charge_spin), axis=0, return_inverse=True)[1].ravel()
        groups = [np.flatnonzero(kinds[frames] == kind) for kind in np.unique(kinds[frames])]
        each = [
            self._run(
                graphs.piece(graph, group) if len(groups) > 1 else graph,
                extras,
                self._of_rows(extras.charge_spin, frames[group[:1]]),
                derivatives,
            )
            for group in groups
        ]
        return concatenated(self.framework, each)

    def _run(self, graph: Graph, extras: Extras, charge_spin: Any, derivatives: bool) -> Rows:
        framework, model, like = self.framework, self.model, extras.like
        given = {} if charge_spin is None else {"charge_spin": charge_spin}
        if not self.is_local:  # only a piece that is run to see its cost reaches atoms that are no centres
            given["mapping"] = framework.beside(graph.atoms()[1][None] % len(graph.table), like)
        if extras.atomic_virial:
            given["do_atomic_virial"] = True
        if extras.aparam is not None:
            given["aparam"] = self._of_rows(extras.aparam, graph.centres).unsqueeze(0)
        with ExitStack() as stack:
            if extras.fparam is not None:
                given["fparam"] = self._of_rows(extras.fparam, extras.frames_of(graph.centres))
                for fitting in self._fittings:
                    each_alone = functools.partial(_with_a_frame_for_each_atom, fitting.forward)
                    stack.enter_context(patches.FITTING_FORWARD.replace(each_alone, on=fitting))
            if self._sorts_again:
                stack.enter_context(self._sorting_on_the_host())
            stack.enter_context(
                patches.FORMAT_NLIST.replace(lambda coord, types, table, **_: table, on=model)
            )
            lower = getattr(model, f"{self.seam}_lower") if derivatives else self._atomic
            coord, types = framework.like(graph.coord[None], like), framework.beside(graph.types[None], like)
            if derivatives and self.seam == "call_common":  # which leaves that to the trainer
                coord.requires_grad_()
            found = lower(coord, types, framework.beside(graph.table[None].astype(np.int64), like), **given)
        names = self._names if derivatives else [*self.outputs, "mask"]
        return Rows({name: found[name].squeeze(0) for name in names}, graph.centres, graph.owners)

    def _atomic(self, *arguments: Any, **given: Any) -> Tensors:
        return self.model.atomic_model.forward_common_atomic(*arguments, **given)

    @functools.cached_property
    def _fittings(self) -> list[Any]:
        modules = adapter_for(self.model).modules(self.model)
        return [
            module.fitting_net
            for module in modules
            if hasattr(module, "forward_atomic") and hasattr(module, "fitting_net")
        ]

    @functools.cached_property
    def _sorts_again(self) -> bool:
        """Whether some part tells the types apart, in a table in which they are mixed or of other sizes."""
        modules = adapter_for(self.model).modules(self.model)
        return any(hasattr(module, "descrpt_list") or hasattr(module, "models") for module in modules)

    @contextmanager
    def _sorting_on_the_host(self) -> Iterator[None]:
        """Sort neighbours by type on the host. DeePMD-kit takes memory for every centre times every node."""

        def by_type(table: Any, types: Any, sel: Sequence[int]) -> Any:
            own, kinds = self.framework.numpy(table)[0], self.framework.numpy(types)[0]
            return self.framework.beside(graphs.by_type(own, kinds, sel)[None], table)

        patch = patches.SORT_BY_TYPE[self._package.name]
        with ExitStack() as stack:
            for module in adapter_for(self.model).modules(self.model):
                for home in {sys.modules.get(kind.__module__) for kind in type(module).__mro__}:
                    if hasattr(home, patch.name):
                        stack.enter_context(patch.replace(by_type, on=home))
            yield


def _with_a_frame_for_each_atom(fitting: Callable[..., Tensors], *given: Any, **named: Any) -> Tensors:
    """Call a fitting net with each atom as a frame, since it takes one `fparam` for each frame."""

    def turned(value: Any) -> Any:
        if not is_tensor(value) or len(value.shape) < 2:
            return value
        return value.reshape([value.shape[1], value.shape[0], *value.shape[2:]])

    named = {name: value if name == "fparam" else turned(value) for name, value in named.items()}
    return {name: turned(value) for name, value in fitting(*map(turned, given), **named).items()}


class Edged(Lower):
    """A lower interface that takes a list of edges with every neighbour, and each frame's number of atoms."""

    def run(self, graph: Graph, extras: Extras, derivatives: bool = True) -> Rows:
        from deepmd.dpmodel.utils.neighbor_graph import NeighborGraph

        framework, like, count = self.framework, extras.like, len(graph.table)
        atoms, places = graph.atoms()
        types = np.empty(len(atoms), np.int64)
        types[places] = graph.types
        receivers, columns = np.nonzero(graph.table != NOBODY)
        senders = graph.table[receivers, columns]
        # As stock does, it ends on two edges that are masked, so that there always are some.
        ends = np.pad(np.stack([places[senders], receivers]), [(0, 0), (0, 2)])
        vectors = np.pad(graph.coord[senders] - graph.coord[receivers], [(0, 2), (0, 0)])
        frames, own = np.unique(extras.frames_of(graph.centres), return_counts=True)
        every = own + (np.arange(len(own)) == len(own) - 1) * (len(atoms) - count)
        arrays = {"n_node": every, "n_local": own, "edge_index": ends}
        arrays["edge_mask"] = np.arange(len(vectors)) < len(senders)
        edges = {name: framework.beside(array, like) for name, array in arrays.items()}
        edges["edge_vec"] = framework.like(vectors, like)
        given = {
            "atype": framework.beside(types, like),
            "fparam": self._of_rows(extras.fparam, frames),
            "charge_spin": self._of_rows(extras.charge_spin, frames),
            "aparam": self._of_rows(extras.aparam, atoms),
        }
        if derivatives:
            found = self.model.forward_common_lower_graph(**edges, **given, do_atomic_virial=True)
        else:
            found = self.model.atomic_model.forward_common_atomic_graph(NeighborGraph(**edges), **given)
        names = self._names if derivatives else [*self.outputs, "mask"]
        values = {name: found[name] if is_derivative(name) else found[name][:count] for name in names}
        return Rows(values, graph.centres, atoms)


def _declares(model: Any, name: str) -> bool:
    value = getattr(model, name, False)
    return bool(value() if callable(value) else value)


def lower_of(model: Any, package: Package) -> Lower | None:
    """Return the model's lower interface, or None unless it is DeePMD-kit's plain search, atomic model and
    sums.
    """
    seam = next((name for name in _SEAMS if hasattr(type(model), name)), "")
    methods = [getattr(type(model), name, None) for name in (seam, f"{seam}_lower")]
    if not all(_GENERIC in getattr(method, "__qualname__", "") for method in methods):
        return None
    outputs = model.atomic_output_def().get_data().values()
    if _declares(model, "has_spin") or any(
        o.r_hessian or (o.intensive and o.r_differentiable) for o in outputs
    ):
        return None
    if seam == "call_common" and model._resolve_graph_method(None) is not None:
        return Edged(model, package, seam, None)
    return Listed(model, package, seam, model.get_sel())
