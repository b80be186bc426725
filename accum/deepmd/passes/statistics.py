"""Computes DeePMD-kit's statistics a few atoms at a time, without its quadratic search for neighbours."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from ...backends import device_of
from ...passes import measuring
from ...passes.cut_layers import cutting
from ...passes.executor import Executor
from ...plan import graphs, memory, passes
from ...plan.graphs import Graph
from .. import patches
from ..data.batch import LoadedBatch, Tensors
from ..data.neighbours import Reach
from ..input.settings import Settings
from ..trainers import Package
from . import joining, layers
from .lower import Lower, Rows, concatenated, lower_of

_BYTES_A_NEIGHBOUR = 400  # what the statistics of the environments hold for each place of `sel`
_AMPLE_ON_HOST, _AMPLE_ON_DEVICE = 1 << 26, 1 << 30  # bytes, beyond which a larger piece is no quicker
_ATOMS_ON_HOST = 64  # at a time when the bias is fitted under "auto". More would not be quicker there.


def _pieces(found: list[Graph], width: int, size: int, whole_frames: bool) -> Iterator[tuple[slice, Graph]]:
    """Yield each piece of at most `size` atoms: the frames that it is from, and its graph."""
    for frames in passes.cut([len(graph.table) for graph in found], size):
        graph = graphs.join(found[frames], [width] * len(found[frames]))
        count = len(graph.table)
        for start in range(0, count, count if whole_frames else size):
            centres = np.arange(start, count if whole_frames else min(start + size, count))
            yield frames, graphs.piece(graph, centres)


def _atoms_for_environments(descriptor: Any, given: int | str) -> int:
    """Return how many atoms' environments are computed at once. "auto" takes a quarter of the room."""
    if not isinstance(given, str):
        return given
    device = device_of(descriptor) if hasattr(descriptor, "parameters") else None
    on_host = device is None or device.on_host
    room = memory.host_room() if device is None else measuring.room_of(device, readers=0)
    most = min(room.bytes / 4, _AMPLE_ON_HOST if on_host else _AMPLE_ON_DEVICE)
    each = _BYTES_A_NEIGHBOUR * sum(descriptor.get_sel()) + 8 * descriptor.get_ntypes()
    return 1 << int(max(most / each, 1)).bit_length() - 1  # a power of two, which the room rarely changes


def _environments(
    package: Package, given: int | str, stock: Callable[..., Any], self: Any, samples: list[Tensors]
) -> Iterator[Any]:
    """Stand in for `EnvMatStatSe.iter`, whose results are sums over atoms, by calling it on pieces."""
    descriptor, framework = self.descriptor, package.framework
    rcut, sel = descriptor.get_rcut(), descriptor.get_sel()
    reach = Reach(rcut, sel, descriptor.mixed_types(), [(rcut, sel)])
    size = _atoms_for_environments(descriptor, given)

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
    lower: Lower,
    executor: Executor,
    stock: Callable[..., Tensors],
    coord: Any,
    atype: Any,
    box: Any,
    **given: Any,
) -> Tensors:
    """Stand in for the pass from which a model's bias is fitted anew."""
    framework, (frames, width) = lower.framework, atype.shape
    like = next(iter(lower.model.parameters()))
    raw = {"coord": coord, "atype": atype, "box": box, **given}
    inputs = {k: framework.beside(v, like) if isinstance(v, np.ndarray) else v for k, v in raw.items()}
    batch = LoadedBatch("", inputs, {})
    if not (found := joining.graphs_of(framework, batch, lower.reach)):
        return stock(coord, atype, box, **given)

    def run() -> list[Rows]:
        size, each = max(int(min(executor.limit.fits, frames * width)), 1), []
        executor.starting(
            size, "The model's bias cannot be fitted: one atom does not fit the memory." * (size == 1)
        )
        with (
            framework.lib.no_grad(),
            nullcontext() if lower.is_local else cutting(layers.layers_of(lower.model), size),
        ):
            for at, graph in _pieces(found, width, size, whole_frames=not lower.is_local):
                rows = lower.run(graph, joining.extras_of(framework, [(batch, at)]), derivatives=False)
                each.append(rows._replace(centres=rows.centres + at.start * width))
        return each

    rows, outputs = concatenated(framework, executor.run(run)), {}
    for name, value in rows.values.items():
        placed = framework.sum_rows(value, framework.beside(rows.centres, value), frames * width)
        outputs[name] = placed.reshape([frames, width, *value.shape[1:]])
    return {k: framework.numpy(v) for k, v in outputs.items()} if lower.seam == "call_common" else outputs


def _changing_bias(
    package: Package, given: int | str, stock: Callable[..., Any], model: Any, *a: Any, **k: Any
) -> Any:
    if not (lower := lower_of(getattr(model, "original_model", model), package)):
        return stock(model, *a, **k)
    atomic, device = lower.model.atomic_model, device_of(lower.model)
    if isinstance(given, str):  # on a device a pass that is too large only fails, and is halved
        given = _ATOMS_ON_HOST if device.on_host or memory.budget() else sys.maxsize
    executor = Executor(device, given, "max_atoms")
    forward = functools.partial(_atomic_outputs, lower, executor, atomic._get_forward_wrapper_func())
    with patches.BIAS_FORWARD.replace(lambda: forward, on=atomic):
        return stock(model, *a, **k)


@contextmanager
def in_pieces(package: Package, settings: Settings) -> Iterator[None]:
    """The context in which a model's statistics, of its environments and of its bias, run in pieces."""
    size = settings.max_atoms or sys.maxsize
    changing = functools.partial(_changing_bias, package, size)
    with (
        patches.ENVIRONMENT_STATISTICS[package.name].wrap(functools.partial(_environments, package, size)),
        patches.CHANGE_BIAS[package.name].wrap(changing),
        nullcontext() if patches.IS_OLDER else patches.SHARED_CHANGE_BIAS.wrap(changing),
    ):
        yield
