"""A function that is a sum of pieces, and that keeps no piece's inner tensors, for any derivative.

The vector-Jacobian product of a sum of pieces is a sum of pieces too, each of which runs its forward pass
again. So one rule gives every order. Checkpointing does not: the graph of a force keeps what it recomputed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from ..errors import ConfigError

Tensor = Any
Rows = Tensor | None
"""Distinct indices along axis 0, on the device. None is the whole tensor."""
Backward = Callable[[list[Tensor], list[Tensor | None], list[bool]], list[Tensor | None]]
"""From the inputs, the outputs' seeds and which inputs are asked about, to a gradient for each input."""


class Adapter(Protocol):
    """What a framework does for this. `backends/*/layers.py` are the two."""

    def is_tensor(self, value: object) -> bool: ...
    def is_float(self, tensor: Tensor) -> bool: ...
    def to_host(self, tensor: Tensor) -> NDArray[Any]: ...
    def to_device(self, indices: NDArray[Any], like: Tensor) -> Tensor: ...
    def take(self, tensor: Tensor, rows: Tensor) -> Tensor: ...
    def copy(self, tensor: Tensor) -> Tensor:
        """Within the graph."""

    def leaf(self, tensor: Tensor, tracked: bool) -> Tensor:
        """The same memory, outside the graph. If `tracked`, it starts one."""

    def zeros(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        """To sum in: floats have 32 bits at least."""

    def add(self, total: Tensor, rows: Rows, part: Tensor) -> None: ...
    def cast(self, tensor: Tensor, dtype: Any) -> Tensor: ...
    def is_tracked(self, tensor: Tensor) -> bool: ...
    def is_tracking(self) -> bool: ...
    def tracking(self) -> AbstractContextManager[Any]: ...
    def derivatives(
        self, roots: list[Tensor], seeds: list[Tensor], leaves: list[Tensor], tracked: bool
    ) -> list[Tensor | None]:
        """It may be called inside any backward pass. If `tracked`, the results have a graph."""

    def attach(self, inputs: list[Tensor], outputs: list[Tensor], backward: Backward) -> list[Tensor]:
        """`outputs`, in the graph as a function of `inputs`."""

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, as a compiler that is tracing the caller will leave it alone."""

    def modules(self, layer: Any) -> list[Any]: ...
    def mixes_rows(self, module: Any) -> bool:
        """Whether it normalises by the statistics of the rows that it is given."""

    def versions(self, module: Any) -> list[int]:
        """How often each of its own buffers has been changed in place."""

    def random_state(self, tensors: Sequence[Tensor]) -> Callable[[], None]:
        """What takes the generators of the host and of these tensors' devices back to now."""

    def autocast_state(self, tensors: Sequence[Tensor]) -> Callable[[], AbstractContextManager[Any]]:
        """What makes a context in which operations are cast as they are now."""


def adapter_for(layer: Any) -> Adapter:
    torch, paddle = sys.modules.get("torch"), sys.modules.get("paddle")
    if torch is not None and isinstance(layer, torch.nn.Module):
        from ..backends.torch import layers as on_torch

        return on_torch
    if paddle is not None and isinstance(layer, paddle.nn.Layer):
        from ..backends.paddle import layers as on_paddle

        return on_paddle
    raise ConfigError(
        f"The layer is a {type(layer).__name__}; pass a torch.nn.Module or a paddle.nn.Layer, so that its "
        "parameters can be found."
    )


class Piece(NamedTuple):
    run: Callable[..., Sequence[Tensor | None]]
    """From the rows `reads` of each input to what is added to the rows `writes` of each output."""
    reads: Sequence[Rows]
    writes: Sequence[Rows]
    """The last entry holds for any further outputs too."""


def sum_of_pieces(
    layers: Sequence[Any], inputs: Sequence[Tensor], pieces: Sequence[Piece], lengths: Sequence[int]
) -> list[Tensor | None]:
    """The outputs, with `lengths` rows (as in `writes`). `layers` hold all the parameters in use."""
    ops = adapter_for(layers[0])
    state = _State(ops, layers, inputs)
    whole = [None] * len(state.params)
    terms = [_Term(partial(state.call, p.run), [*p.reads, *whole], p.writes) for p in pieces]
    work = _Sum(ops, terms, lengths, ops.random_state(inputs))
    tensors = [*inputs, *state.params]
    versions = state.versions()
    outputs = work.evaluate(tensors)
    if state.versions() != versions:
        raise ConfigError(
            "The layer changes one of its buffers when it is called, and in pieces it is called many times. "
            "Move that change out of the layer."
        )
    return work.attach(tensors, outputs)


class _State:
    """The layers as they were in the forward pass, whatever has become of them by the backward pass."""

    def __init__(self, ops: Adapter, layers: Sequence[Any], inputs: Sequence[Tensor]) -> None:
        self._ops = ops
        self._modules = list({id(m): m for layer in layers for m in ops.modules(layer)}.values())
        if mixing := [type(m).__name__ for m in self._modules if ops.mixes_rows(m)]:
            raise ConfigError(
                f"The layer holds a {mixing[0]}, which would take its statistics from a piece and not from "
                "all rows. Move it out of the layer, put it in eval mode, or use a layer norm."
            )
        self._modes = [m.training for m in self._modules]
        held = [(m, name, p) for m in self._modules for name, p in m._parameters.items() if p is not None]
        self.params = list({id(p): p for _, _, p in held}.values())
        place = {id(p): i - len(self.params) for i, p in enumerate(self.params)}
        self._slots = [(m._parameters, name, place[id(p)]) for m, name, p in held]
        self._count, self._autocast = len(inputs), ops.autocast_state(inputs)

    def versions(self) -> list[list[int]]:
        return [self._ops.versions(m) for m in self._modules]

    def call(self, run: Callable[..., Sequence[Any]], own: list[Tensor], *_: object) -> Sequence[Any]:
        """`run`, with the last of `own` standing in for the parameters.

        So the real ones get one gradient each, from the framework, and their hooks and DDP see just that.
        """
        before = [table[name] for table, name, _ in self._slots]
        pairs = zip(self._modules, self._modes, strict=True)
        switched = [(m, mode) for m, mode in pairs if m.training != mode]
        try:
            for table, name, index in self._slots:
                table[name] = own[index]
            for module, mode in switched:
                module.training = mode
            with self._autocast():
                return run(*own[: self._count])
        finally:
            for (table, name, _index), param in zip(self._slots, before, strict=True):
                table[name] = param
            for module, mode in switched:
                module.training = not mode


class _Term(NamedTuple):
    run: Callable[[list[Tensor], Sequence[int] | None], Sequence[Tensor | None]]
    """Its second argument is the outputs of which a derivative will be taken, if any will."""
    reads: Sequence[Rows]
    writes: Sequence[Rows]


class _Sum(NamedTuple):
    ops: Adapter
    terms: list[_Term]
    lengths: Sequence[int]
    rewind: Callable[[], None]
    """To the random state in which the first piece first ran."""

    def evaluate(self, inputs: list[Tensor]) -> list[Tensor | None]:
        ops, totals, dtypes = self.ops, dict[int, Tensor](), {}
        values = [ops.leaf(tensor, False) for tensor in inputs]

        def add(term: _Term) -> int:  # a function, so that a piece's tensors are gone before the next runs
            own = [v if r is None else ops.take(v, r) for v, r in zip(values, term.reads, strict=True)]
            parts = term.run(own, None)
            for i, part in enumerate(parts):
                if part is None:
                    continue
                if ops.is_tracked(part):
                    raise ConfigError(
                        "The layer uses a tensor that needs a gradient, and that is neither an argument nor "
                        "reached as one of its parameters. Pass it among the nodes or edges, or register it."
                    )
                rows = _entry(term.writes, i)
                if i not in totals:
                    shape = part.shape if rows is None else [_entry(self.lengths, i), *part.shape[1:]]
                    totals[i], dtypes[i] = ops.zeros(part, shape), part.dtype
                ops.add(totals[i], rows, part)
            return len(parts)

        count = max(map(add, self.terms))
        return [ops.cast(totals[i], dtypes[i]) if i in totals else None for i in range(count)]

    def attach(self, inputs: list[Tensor], outputs: list[Tensor | None]) -> list[Tensor | None]:
        ops = self.ops
        floats = [i for i, tensor in enumerate(outputs) if tensor is not None and ops.is_float(tensor)]
        if not (floats and ops.is_tracking() and any(map(ops.is_tracked, inputs))):
            return outputs
        attached = ops.attach(inputs, [outputs[i] for i in floats], partial(self._backward, floats))
        found = dict(zip(floats, attached, strict=True))
        return [found.get(i, tensor) for i, tensor in enumerate(outputs)]

    def _backward(
        self, floats: list[int], inputs: list[Tensor], given: list[Tensor | None], asked: list[bool]
    ) -> list[Tensor | None]:
        seeds = {i: seed for i, seed in zip(floats, given, strict=True) if seed is not None}
        if not (seeds and any(asked)):
            return [None] * len(inputs)
        seeded, places = list(seeds), [i for i, wanted in enumerate(asked) if wanted]
        terms = [
            _Term(
                partial(_slopes, self.ops, term.run, seeded, places),
                [*term.reads, *(_entry(term.writes, i) for i in seeded)],
                term.reads,
            )
            for term in self.terms
        ]
        slopes = self._replace(terms=terms, lengths=[t.shape[0] if len(t.shape) else 0 for t in inputs])
        tensors = [*inputs, *seeds.values()]
        with self._replaying(inputs):
            outputs = slopes.evaluate(tensors)
        return slopes.attach(tensors, outputs)

    @contextmanager
    def _replaying(self, inputs: list[Tensor]) -> Iterator[None]:
        go_on = self.ops.random_state(inputs)
        self.rewind()
        try:
            yield
        finally:
            go_on()


def _slopes(
    ops: Adapter,
    run: Callable[[list[Tensor], Sequence[int] | None], Sequence[Tensor | None]],
    seeded: list[int],
    places: list[int],
    own: list[Tensor],
    wanted: Sequence[int] | None,
) -> list[Tensor | None]:
    """One piece's vector-Jacobian product. `own` is its inputs, then a seed for each output in `seeded`."""
    inputs, seeds = own[: -len(seeded)], own[-len(seeded) :]
    places = [i for i in places if wanted is None or i in wanted]
    for i in places:
        if not ops.is_tracked(inputs[i]):
            inputs[i] = ops.leaf(inputs[i], True)
    slopes: list[Tensor | None] = [None] * len(inputs)
    with ops.tracking():
        parts = run(inputs, seeded)
        live = [k for k, i in enumerate(seeded) if parts[i] is not None and ops.is_tracked(parts[i])]
        if live:
            roots, leaves = [parts[seeded[k]] for k in live], [inputs[i] for i in places]
            found = ops.derivatives(roots, [seeds[k] for k in live], leaves, wanted is not None)
            for i, slope in zip(places, found, strict=True):
                slopes[i] = slope
    return slopes


def _entry(entries: Sequence[Any], index: int) -> Any:
    return entries[min(index, len(entries) - 1)]
