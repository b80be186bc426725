"""Has each run of a piece see its layer as the layer was when it was called.

A layer in pieces runs once for each piece and each derivative, where the plain call runs once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ConfigError
from .recompute import Adapter, Run, Tensor

_ABSENT = object()
Place = tuple[int, str]
"""Where a value is held: the number of a table, and a name in it."""


class LayerState:
    """The parameters, the training modes and the autocast setting of some modules."""

    def __init__(self, ops: Adapter, layers: Sequence[Any], inputs: Sequence[Tensor]) -> None:
        self.ops = ops
        self._modules = list({id(m): m for layer in layers for m in ops.modules(layer)}.values())
        self._modes = [m.training for m in self._modules]
        held = [(m, name, p) for m in self._modules for name, p in m._parameters.items() if p is not None]
        self.parameters = list({id(p): p for _, _, p in held}.values())
        place = {id(p): len(inputs) + i for i, p in enumerate(self.parameters)}
        self._slots = [(m._parameters, name, place[id(p)]) for m, name, p in held]
        self._inputs, self._autocast = len(inputs), ops.autocast_state(inputs)
        self._undo = ExitStack()

    def check_norms(self) -> None:
        if mixing := [type(m).__name__ for m in self._modules if self.ops.mixes_rows(m)]:
            raise ConfigError(
                f"The layer holds a {mixing[0]}, which would take its statistics from a piece and not from "
                "all rows. Move it out of the layer, have it use its running statistics, or use a layer norm."
            )

    @contextmanager
    def first_pass(self) -> Iterator[None]:
        """The context of the forward pass, as against the runs that derivatives make."""
        yield

    def scope(self) -> ExitStack:
        """A context that undoes `call`. It outlasts the piece's derivatives, for a checkpoint's sake."""
        return self._undo

    def call(
        self, piece: int | None, run: Run, own: list[Tensor], wanted: Sequence[int] | None
    ) -> Sequence[Any]:
        """`run` on a piece's inputs, inside `scope`. `own` is those, and then a stand-in for each parameter.

        So each real parameter gets one gradient, from the framework, and its hooks and DDP see just that.
        """
        self._undo.callback(_put, [(table, name, table[name]) for table, name, _ in self._slots])
        _put([(table, name, own[index]) for table, name, index in self._slots])
        for module, mode in zip(self._modules, self._modes, strict=True):
            if module.training != mode:
                self._undo.callback(setattr, module, "training", module.training)
                module.training = mode
        with self._autocast(), self.ops.without_checkpoints():
            return run(own[: self._inputs], wanted)


def _put(entries: list[tuple[Any, str, Any]]) -> None:
    for table, name, value in entries:
        if value is _ABSENT:
            del table[name]
        else:
            table[name] = value


class Snapshot:
    """The attributes, buffers and submodules of a layer's modules, with a copy of each tensor among them."""

    def __init__(self, ops: Adapter, layer: Any) -> None:
        self._ops = ops
        self._tables = [table for module in ops.modules(layer) for table in ops.tables(module)]
        self._values = self._read()
        tensors = {id(v): v for v in self._values.values() if ops.is_tensor(v) and not ops.is_tracked(v)}
        self._tensors = {key: (tensor, ops.copy(tensor)) for key, tensor in tensors.items()}

    def _read(self) -> dict[Place, Any]:
        return {(i, name): value for i, table in enumerate(self._tables) for name, value in table.items()}

    def _write(self, values: dict[Place, Any]) -> None:
        _put([(self._tables[i], name, v) for (i, name), v in _differences(self._read(), values).items()])

    def restore(self) -> None:
        self._write(self._values)
        for tensor, copy in self._tensors.values():
            if not self._ops.equal(tensor, copy):
                self._ops.overwrite(tensor, copy)

    def lend(self, undo: ExitStack) -> dict[Place, Any]:
        """Give the layer these values, with fresh copies of its tensors, until `undo` closes."""
        copies = {key: self._ops.copy(copy) for key, (_, copy) in self._tensors.items()}
        values = {place: copies.get(id(value), value) for place, value in self._values.items()}
        undo.callback(self._write, self._read())
        self._write(values)
        return values

    def changes(self, lent: dict[Place, Any]) -> tuple[dict[Place, Any], dict[Place, Tensor]]:
        """What has been assigned since `lend` returned `lent`, and the tensors that have been written to."""
        written = {
            place: lent[place]
            for place, value in self._values.items()
            if id(value) in self._tensors and not self._ops.equal(lent[place], self._tensors[id(value)][1])
        }
        return _differences(lent, self._read()), written

    def apply(self, assigned: dict[Place, Any], written: dict[Place, Tensor]) -> None:
        """Make those `changes` to the layer itself."""
        for place, tensor in written.items():
            self._ops.overwrite(self._values[place], tensor)
        _put([(self._tables[i], name, value) for (i, name), value in assigned.items()])


def _differences(old: dict[Place, Any], new: dict[Place, Any]) -> dict[Place, Any]:
    found = {place: value for place, value in new.items() if old.get(place, _ABSENT) is not value}
    return found | dict.fromkeys(old.keys() - new.keys(), _ABSENT)


class GuardedState(LayerState):
    """The state of a user's layer, which may change when it is called or before the backward pass.

    Every piece starts from a snapshot. What all pieces change alike, such as a counter, is changed once.
    Whatever else would make the result differ from the plain call's is refused.
    """

    def __init__(self, ops: Adapter, layer: Any, inputs: Sequence[Tensor]) -> None:
        super().__init__(ops, [layer], inputs)
        self._snapshot = Snapshot(ops, layer)
        # Kernels may round otherwise from run to run, and the layer may compute in less than it is given.
        self.tolerance = float(np.clip(ops.epsilon([*inputs, *self.parameters]) ** 0.5, 1e-6, 0.05))
        self._is_first_pass = False
        self._changes: tuple[dict[Place, Any], dict[Place, Tensor]] | None = None
        self._first_results: list[NDArray[Any] | None] = []
        self._weights: list[Tensor] | None = None
        self._weights_before = self._copy_weights()

    def _copy_weights(self) -> list[Tensor]:
        return [self.ops.copy(self.ops.leaf(parameter, False)) for parameter in self.parameters]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A context in which `call` has the modules in eval mode."""
        modes, self._modes = self._modes, [False] * len(self._modes)
        try:
            yield
        finally:
            self._modes = modes

    @contextmanager
    def first_pass(self) -> Iterator[None]:
        self._is_first_pass = True
        yield
        self.check_parameters()
        if self._changes:
            self._snapshot.apply(*self._changes)
        self._is_first_pass, self._changes, self._weights, self._weights_before = False, None, [], []

    def restore_parameters(self) -> None:
        for parameter, before in zip(self.parameters, self._weights_before, strict=True):
            if not self.ops.equal(parameter, before):
                self.ops.overwrite(parameter, before)

    def check_parameters(self) -> None:
        """The first run may change them, as a clamp does, if later runs leave them so."""
        if not all(map(self.ops.equal, self.parameters, self._weights or ())):
            self.restore_parameters()
            raise ConfigError(
                "The layer changes one of its parameters when it is called, and in pieces it is called many "
                "times. Move that change out of the layer."
            )

    def call(
        self, piece: int | None, run: Run, own: list[Tensor], wanted: Sequence[int] | None
    ) -> Sequence[Any]:
        """`piece` is its number, or None for a trial."""
        lent = self._snapshot.lend(self._undo)
        parts = super().call(piece, run, own, wanted)
        if self._weights is None:
            self._weights = self._copy_weights()
        if self._is_first_pass:
            self._note(self._snapshot.changes(lent))
        if piece == 0:
            results = [None if part is None else self.ops.to_host(part).copy() for part in parts]
            if self._is_first_pass:
                self._first_results = results
            elif differ(self._first_results, results, self.tolerance):
                raise ConfigError(
                    "The layer gives another result when the backward pass runs it again. It may read "
                    "something that has changed since, such as a global or an item of a list; keep that in "
                    "an attribute or a buffer. Or it may draw from a generator other than the default one."
                )
        return parts

    def try_out(self, run: Run, own: list[Tensor]) -> Sequence[Any]:
        """`run` on a piece's inputs, outside the graph, and with no change left in the layer's attributes."""
        with self.scope():
            return self.call(None, run, [*own, *(self.ops.leaf(p, False) for p in self.parameters)], None)

    def _note(self, changes: tuple[dict[Place, Any], dict[Place, Tensor]]) -> None:
        self._changes = self._changes or changes
        for first, now in zip(self._changes, changes, strict=True):
            for place in sorted(first.keys() | now.keys()):
                if not self._same(first.get(place, _ABSENT), now.get(place, _ABSENT)):
                    raise ConfigError(
                        f"The layer changes one of its buffers or attributes, `{place[1]}`, to a value that "
                        "depends on its arguments, and in pieces it sees only some of their rows at a time. "
                        "Move that change out of the layer."
                    )

    def _same(self, first: Any, second: Any) -> bool:
        if self.ops.is_tensor(first) and self.ops.is_tensor(second):
            return self.ops.equal(first, second)
        if type(first) is not type(second):
            return False
        if isinstance(first, dict):
            first, second = list(first.items()), list(second.items())
        if isinstance(first, list | tuple):
            return len(first) == len(second) and all(map(self._same, first, second))
        is_value = isinstance(first, Number | str | np.ndarray | np.bool_)
        return not is_value or np.array_equal(first, second)


def differ(
    first: Sequence[NDArray[Any] | None], second: Sequence[NDArray[Any] | None], tolerance: float
) -> bool:
    """Whether two runs' results differ by more than `tolerance` times their largest value.

    What is missing or not finite in either run is not compared.
    """
    error = scale = 0.0
    for one, other in zip(first, second, strict=True):
        if one is None or other is None:
            continue
        if one.shape != other.shape:
            return True
        finite = np.isfinite(one) & np.isfinite(other)
        one, other = one[finite] * 1.0, other[finite] * 1.0
        error = max(error, np.abs(one - other).max(initial=0))
        scale = max(scale, np.abs(one).max(initial=0))
    return bool(error > tolerance * scale)
