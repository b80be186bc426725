"""Computes DeePMD-kit's statistics a few atoms at a time, without its quadratic search for neighbours."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from ...passes.cut_layers import cutting
from ...plan import graphs, passes
from ...plan.graphs import Graph
from .. import patches
from ..data import neighbours
from ..data.batch import LoadedBatch, Tensors, is_tensor
from ..data.neighbours import Reach
from ..input.settings import Settings
from ..trainers import Package
from . import joining, layers
from .lower import Lower, concatenated, lower_of

_AUTO = 64  # atoms at a time under "auto", which has no model to measure yet
_MOST_PAIRS = 1 << 19  # that stock's own statistics of the neighbours are left to go through


def _pieces(found: list[Graph], width: int, size: int, whole_frames: bool) -> Iterator[tuple[slice, Graph]]:
    """Yield each piece of at most `size` atoms: the frames that it is from, and its graph."""
    for frames in passes.cut([len(graph.table) for graph in found], size):
        graph = graphs.join(found[frames], [width] * len(found[frames]))
        count = len(graph.table)
        for start in range(0, count, count if whole_frames else size):
            centres = np.arange(start, count if whole_frames else min(start + size, count))
            yield frames, graphs.piece(graph, centres)


def _environments(
    package: Package, size: int, stock: Callable[..., Any], self: Any, samples: list[Tensors]
) -> Iterator[Any]:
    """Stand in for `EnvMatStatSe.iter`, whose results are sums over atoms, by calling it on pieces."""
    descriptor, framework = self.descriptor, package.framework
    rcut, sel = descriptor.get_rcut(), descriptor.get_sel()
    reach = Reach(rcut, sel, descriptor.mixed_types(), [(rcut, sel)])

    for sample in samples:
        width = sample["atype"].shape[1]
        is_array = isinstance(sample["coord"], np.ndarray)
        inputs = {k: framework.tensor(v) if isinstance(v, np.ndarray) else v for k, v in sample.items()}
        batch = LoadedBatch("", inputs, {})
        if not (found := joining.graphs_of(framework, batch, reach)):
            yield from stock(self, [sample])
            continue
        like = inputs["coord"]
        for _, graph in _pieces(found, width, size, whole_frames=False):
            mapping = np.zeros(len(graph.types), np.int64)  # only the centres' types are read through it
            indices = (
                framework.beside(a[None].astype(np.int64), like) for a in (graph.types, mapping, graph.table)
            )
            listed = [framework.like(graph.coord[None], like), *indices]
            coord, types, *_ = listed = [framework.numpy(each) if is_array else each for each in listed]
            centres = {"coord": coord[:, : len(graph.table)], "atype": types[:, : len(graph.table)]}
            with patches.ENVIRONMENT_SEARCH[package.name].replace(functools.partial(_listed, listed)):
                results = list(stock(self, [{**sample, **centres}]))
            yield from results


def _listed(found: list[Any], *_: Any, pair_excl: Any = None, **__: Any) -> list[Any]:
    """Stand in for DeePMD-kit's search with a list that has been found already."""
    if pair_excl is None:
        return found
    from deepmd.dpmodel.utils.nlist import apply_pair_exclusion_nlist

    return [*found[:3], apply_pair_exclusion_nlist(found[3], found[1], pair_excl)]


def _atomic_outputs(
    lower: Lower, size: int, stock: Callable[..., Tensors], coord: Any, atype: Any, box: Any, **given: Any
) -> Tensors:
    """Stand in for the pass from which a model's bias is fitted anew."""
    framework, (frames, width) = lower.framework, atype.shape
    like = next(iter(lower.model.parameters()))
    raw = {"coord": coord, "atype": atype, "box": box, **given}
    inputs = {k: framework.beside(v, like) if isinstance(v, np.ndarray) else v for k, v in raw.items()}
    batch = LoadedBatch("", inputs, {})
    if not (found := joining.graphs_of(framework, batch, lower.reach)):
        return stock(coord, atype, box, **given)
    each = []
    with (
        framework.lib.no_grad(),
        nullcontext() if lower.is_local else cutting(layers.layers_of(lower.model), size),
    ):
        for at, graph in _pieces(found, width, size, whole_frames=not lower.is_local):
            rows = lower.run(graph, joining.extras_of(framework, [(batch, at)]), derivatives=False)
            each.append(rows._replace(centres=rows.centres + at.start * width))
    rows, outputs = concatenated(framework, each), {}
    for name, value in rows.values.items():
        placed = framework.sum_rows(value, framework.beside(rows.centres, value), frames * width)
        outputs[name] = placed.reshape([frames, width, *value.shape[1:]])
    return {k: framework.numpy(v) for k, v in outputs.items()} if lower.seam == "call_common" else outputs


def _changing_bias(
    package: Package, size: int, stock: Callable[..., Any], model: Any, *a: Any, **k: Any
) -> Any:
    if not (lower := lower_of(getattr(model, "original_model", model), package)):
        return stock(model, *a, **k)
    atomic = lower.model.atomic_model
    forward = functools.partial(_atomic_outputs, lower, size, atomic._get_forward_wrapper_func())
    with patches.BIAS_FORWARD.replace(lambda: forward, on=atomic):
        return stock(model, *a, **k)


@contextmanager
def in_pieces(package: Package, settings: Settings) -> Iterator[None]:
    """The context in which a model's statistics, of its environments and of its bias, run in pieces."""
    size = _AUTO if isinstance(settings.max_atoms, str) else settings.max_atoms or sys.maxsize
    changing = functools.partial(_changing_bias, package, size)
    with (
        patches.ENVIRONMENT_STATISTICS[package.name].wrap(functools.partial(_environments, package, size)),
        patches.CHANGE_BIAS[package.name].wrap(changing),
        nullcontext() if patches.IS_OLDER else patches.SHARED_CHANGE_BIAS.wrap(changing),
    ):
        yield


def _of_frame(self: Any, coord: Any, types: Any, box: Any) -> tuple[float, list[int]] | None:
    """Return a frame's least squared distance and most neighbours, or None if it has no pair to count."""
    coord, box = np.float64(1) * coord, None if box is None else np.float64(1) * box
    if not neighbours.is_sound(coord, box):
        return None
    i, j, shift, distance = neighbours.pairs(coord, box, self.rcut)
    if box is not None:  # stock does not move atoms into the cell, and misses images of those far outside
        near = (abs(shift) <= neighbours.images_needed(box, self.rcut)).all(1)
        i, j, distance = i[near], j[near], distance[near]
    mixed = self.mixed_types if hasattr(self, "mixed_types") else self.mixed_type
    kinds = [types[j] >= 0] if mixed else [types[j] == kind for kind in range(self.ntypes)]
    most = [int(np.bincount(i[kind], minlength=1).max()) for kind in kinds]
    return (distance.min() ** 2, most) if len(distance) else None


def _counts(stock: Callable[..., Any], self: Any, coord: Any, atype: Any, cell: Any) -> Any:
    """Return each frame's least squared distance and most neighbours. `self` has the cutoff and the types."""
    if (
        not isinstance(atype, np.ndarray)
        or atype.size * atype.shape[1] * 27 ** (cell is not None) <= _MOST_PAIRS
    ):
        return stock(self, coord, atype, cell)
    found = []
    for at, frame in enumerate(neighbours.frames_of({"coord": coord, "atype": atype, "box": cell})):
        if not (own := _of_frame(self, *frame)):
            least, most = stock(self, coord[[at]], atype[[at]], None if cell is None else cell[[at]])
            own = least.min(), most[0]
        found.append(own)
    return np.array([[least] for least, _ in found]), np.array([most for _, most in found])


@contextmanager
def of_neighbours_in_pieces(package: Package) -> Iterator[None]:
    """The context in which DeePMD-kit's `train` counts neighbours in linear time."""

    def execute(own: Callable[..., Any], self: Any, *given: Any) -> Any:
        return _counts(own, self, *(package.framework.numpy(v) if is_tensor(v) else v for v in given))

    with patches.COUNT_NEIGHBOURS[package.name].wrap(execute), patches.SHARED_COUNT_NEIGHBOURS.wrap(_counts):
        yield
