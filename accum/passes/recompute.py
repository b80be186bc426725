"""A function that is a sum of pieces, and that keeps no piece's inner tensors for any derivative.

The vector-Jacobian product of a sum of pieces is a sum of pieces too, each of which runs its forward pass
again. So one rule gives derivatives of every order. Checkpointing cannot do that, because the graph of a
force keeps what it recomputed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
    """What a framework does to run a layer in pieces. Each `backends/*/layers.py` is one."""

    def is_tensor(self, value: object) -> bool: ...
    def is_float(self, tensor: Tensor) -> bool: ...
    def to_host(self, tensor: Tensor) -> NDArray[Any]:
        """Its values. Half precision becomes float32."""

    def to_device(self, indices: NDArray[Any], like: Tensor) -> Tensor: ...
    def take(self, tensor: Tensor, rows: Tensor) -> Tensor: ...
    def copy(self, tensor: Tensor) -> Tensor:
        """A copy through which gradients flow."""

    def equal(self, first: Tensor, second: Tensor) -> bool:
        """Whether they have the same shape and values. NaN equals NaN."""

    def overwrite(self, tensor: Tensor, values: Tensor) -> None: ...
    def version(self, tensor: Tensor) -> object:
        """A value that changes when the tensor is changed in place."""

    def leaf(self, tensor: Tensor, tracked: bool) -> Tensor:
        """The same memory, outside the graph. If `tracked`, it starts a new graph."""

    def zeros(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        """A tensor to sum in. Floats have 32 bits at least."""

    def add(self, total: Tensor, rows: Rows, part: Tensor) -> None: ...
    def cast(self, tensor: Tensor, dtype: Any) -> Tensor: ...
    def epsilon(self, tensors: Sequence[Tensor]) -> float:
        """The relative rounding error of the coarsest precision in which these would now be computed."""

    def is_tracked(self, tensor: Tensor) -> bool: ...
    def is_free_of(self, tensor: Tensor, weights: Sequence[Tensor]) -> bool:
        """Whether it is known that none of the `weights`, and no other parameter, has gone into it."""

    def is_tracking(self) -> bool: ...
    def tracking(self) -> AbstractContextManager[Any]: ...
    def derivatives(
        self,
        roots: list[Tensor],
        seeds: list[Tensor],
        leaves: list[Tensor],
        others: list[Tensor],
        tracked: bool,
    ) -> list[Tensor | None]:
        """The gradients of `leaves`, with a graph if `tracked`. It may be called inside any backward pass.

        `others` are the remaining leaves of the graph, whose gradients are not wanted.
        """

    def attach(self, inputs: list[Tensor], outputs: list[Tensor], backward: Backward) -> list[Tensor]:
        """`outputs`, in the graph as a function of `inputs`."""

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, marked so that a compiler that is tracing the caller leaves it alone."""

    def without_checkpoints(self) -> AbstractContextManager[Any]:
        """A context in which the kinds of checkpointing that `derivatives` cannot pass are plain calls."""

    def modules(self, layer: Any) -> list[Any]: ...
    def tables(self, module: Any) -> list[Any]:
        """The mappings that hold its attributes, its buffers and its submodules."""

    def mixes_rows(self, module: Any) -> bool:
        """Whether it normalises by the statistics of the rows that it is given."""

    def random_state(self, tensors: Sequence[Tensor]) -> Callable[[], None]:
        """A function that takes the generators of the host and of these tensors' devices back to now."""

    def draw(self, tensors: Sequence[Tensor]) -> list[float]:
        """The next random numbers of those generators."""

    def autocast_state(self, tensors: Sequence[Tensor]) -> Callable[[], AbstractContextManager[Any]]:
        """A function that makes a context in which operations are cast as they are now."""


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


Run = Callable[[list[Tensor], Sequence[int] | None], Sequence[Tensor | None]]
"""From a piece's rows of each input to what it adds to each output.

The second argument lists the outputs of which a derivative will be taken, and then the rest may be None.
It is None where all outputs are needed and no derivative is.
"""


class Summand(NamedTuple):
    """One piece of a sum, with the rows that it reads of each input and adds to in each output."""

    run: Run
    reads: Sequence[Rows]
    writes: Sequence[Rows]


class SumOfPieces(NamedTuple):
    """`attach(inputs, evaluate(inputs))` gives its outputs as part of the framework's graph."""

    ops: Adapter
    terms: list[Summand]
    lengths: Sequence[int]
    """The number of rows of each output."""
    rewind: Callable[[], None] | None = None
    """Restores the random state in which the first term first ran, if the terms may draw numbers."""
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Makes a context that lasts for one run of one term, its derivatives included."""
    weights: Sequence[int] = ()
    """The inputs that are parameters."""
    geometry: Sequence[int] = ()
    """Inputs that get no gradient in the last backward pass, which is the one that asks for `weights`."""

    def evaluate(self, inputs: list[Tensor]) -> list[Tensor | None]:
        ops, totals, dtypes = self.ops, dict[int, Tensor](), {}
        values = [ops.leaf(tensor, False) for tensor in inputs]

        def add(term: Summand) -> None:  # a function, so that a piece's tensors are gone before the next runs
            own = [v if r is None else ops.take(v, r) for v, r in zip(values, term.reads, strict=True)]
            with self.scope():
                parts = term.run(own, None)
            for i, part in enumerate(parts):
                if part is None:
                    continue
                if ops.is_tracked(part):
                    raise ConfigError(
                        "The layer uses a tensor that needs a gradient, and that is neither an argument nor "
                        "reached as one of its parameters. Pass it among the nodes or edges, or register it."
                    )
                rows = term.writes[i]
                if i not in totals:
                    shape = part.shape if rows is None else [self.lengths[i], *part.shape[1:]]
                    totals[i], dtypes[i] = ops.zeros(part, shape), part.dtype
                ops.add(totals[i], rows, part)

        for term in self.terms:
            add(term)
        return [ops.cast(totals[i], dtypes[i]) if i in totals else None for i in range(len(self.lengths))]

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
        if not self.ops.is_tracking() and any(asked[i] for i in self.weights):
            asked = [wanted and i not in self.geometry for i, wanted in enumerate(asked)]
        seeds = {i: seed for i, seed in zip(floats, given, strict=True) if seed is not None}
        if not (seeds and any(asked)):
            return [None] * len(inputs)
        seeded, places = list(seeds), [i for i, wanted in enumerate(asked) if wanted]
        terms = [
            Summand(
                partial(_gradients, self.ops, term.run, seeded, places),
                [*term.reads, *(term.writes[i] for i in seeded)],
                term.reads,
            )
            for term in self.terms
        ]
        product = self._replace(terms=terms, lengths=[t.shape[0] if len(t.shape) else 0 for t in inputs])
        tensors = [*inputs, *seeds.values()]
        with self._replaying(inputs):
            outputs = product.evaluate(tensors)
        return product.attach(tensors, outputs)

    @contextmanager
    def _replaying(self, inputs: list[Tensor]) -> Iterator[None]:
        if self.rewind is None:
            yield
            return
        go_on = self.ops.random_state(inputs)
        self.rewind()
        try:
            yield
        finally:
            go_on()


def taken(ops: Adapter, tensor: Tensor, rows: Rows) -> Tensor:
    """Some rows of a tensor. Unlike Paddle's own indexing, this has derivatives of every order."""
    if rows is None:
        return tensor
    work = SumOfPieces(ops, [Summand(lambda own, _: own, [rows], [None])], [0])
    return work.attach([tensor], work.evaluate([tensor]))[0]


def placed(ops: Adapter, part: Tensor, rows: Rows, length: int, onto: Tensor | None) -> Tensor:
    """`part` added to the `rows` of `onto`, or of `length` rows of zeros. It has every derivative too."""
    inputs = [part] if onto is None else [part, onto]
    whole = [None] * len(inputs)
    terms = [Summand(lambda own, _: own[:1], whole, [rows]), Summand(lambda own, _: own[1:], whole, [None])]
    work = SumOfPieces(ops, terms[: len(inputs)], [length])
    return work.attach(inputs, work.evaluate(inputs))[0]


def _gradients(
    ops: Adapter,
    run: Run,
    seeded: list[int],
    places: list[int],
    own: list[Tensor],
    wanted: Sequence[int] | None,
) -> list[Tensor | None]:
    """One piece's vector-Jacobian product, for its inputs at `places`.

    `own` is the piece's inputs, and then a seed for each output in `seeded`.
    """
    inputs, seeds = own[: -len(seeded)], own[-len(seeded) :]
    places = [i for i in places if wanted is None or i in wanted]
    for i in places:
        if not ops.is_tracked(inputs[i]):
            inputs[i] = ops.leaf(inputs[i], True)
    gradients: list[Tensor | None] = [None] * len(inputs)
    with ops.tracking():
        parts = run(inputs, seeded)
        live = [k for k, i in enumerate(seeded) if parts[i] is not None and ops.is_tracked(parts[i])]
        if live:
            roots, leaves = [parts[seeded[k]] for k in live], [inputs[i] for i in places]
            others = [t for i, t in enumerate(inputs) if i not in places and ops.is_tracked(t)]
            found = ops.derivatives(roots, [seeds[k] for k in live], leaves, others, wanted is not None)
            for i, gradient in zip(places, found, strict=True):
                gradients[i] = gradient
    return gradients
