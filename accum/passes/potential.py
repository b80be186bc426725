"""All that a trainer must say about its model, so that accum can run any batch in the memory that there is.

A trainer describes, and decides nothing. accum chooses the passes: it may join batches, cut a batch into
frames, cut a frame, or share a batch among ranks. Training, validation, inference and `verify` all go through
the same `Potential`. tests/toy/potential.py is a small, complete example.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..backends import framework_of
from ..plan.regions import Region
from .cut_layers import Layer

Tensor = Any
B = TypeVar("B")
"""The trainer's own kind of batch. accum only ever hands it back."""
Outputs = dict[str, Tensor]
"""A model's predictions by name. Those of consecutive frames lie end to end along the first axis."""
Integers = NDArray[np.integer[Any]]
Pool = Callable[[Any], list[Any]]
"""From a number or a tensor of this rank's, to those of all ranks that have frames, its own among them."""


class Counts(NamedTuple):
    """How large a batch's frames are. Each array is on the host, and has an entry for each frame."""

    atoms: Integers
    edges: Integers
    most_neighbours: Integers | None = None
    """Of any one atom. It sizes the pieces of a frame that is much denser in some places than in others."""
    angles: Integers | None = None
    """For a model whose memory follows pairs of edges."""
    extra_bytes: Integers | None = None
    """What a pass takes beyond its atoms and edges, as for a search of neighbours that is quadratic."""

    def of(self, frames: slice) -> Counts:
        return Counts._make(None if each is None else each[frames] for each in self)


class Loss(NamedTuple):
    value: Tensor
    details: Mapping[str, Any] = {}
    """Whatever else the trainer wants back from the call, such as the errors that it displays."""


class AtomPieces(Protocol):
    """A batch of a local model, in which a pass may hold any run of atoms. They count through its frames."""

    def predict(self, atoms: slice) -> Outputs:
        """What those atoms contribute, in any form whose rows can be joined."""

    def combine(self, pieces: Sequence[slice], joined: Outputs) -> Outputs:
        """The batch's outputs if only these pieces contributed, from their contributions end to end."""


class BatchGraph(NamedTuple):
    """A batch as one graph, whose regions can run on different ranks."""

    positions: NDArray[np.floating]
    edge_index: Integers
    """Senders, then receivers. Like `positions`, it is on the host."""
    predict: Callable[[Region], Outputs]
    """What a region adds to the batch's outputs. Its layers pass their input through `Cutter.with_halo`."""


class Potential(ABC, Generic[B]):
    """A trainer's model and loss. Inference needs only the abstract methods."""

    per_atom: frozenset[str] = frozenset({"forces"})
    """The outputs that have a row for each atom. The others have one for each frame."""
    pooled: str = ""
    """Set if each rank has frames of its own, and the loss is one over those of all ranks.

    It says what `loss` gives to `pool`: "counts", which follow from the batch alone, or "values", which
    depend on the predictions too, and take one more exchange.
    """

    def __init__(self, model: Any) -> None:
        """`model` is the module that holds all the weights."""
        self.model, self.framework = model, framework_of(model)

    # What every trainer gives.

    @abstractmethod
    def counts(self, batch: B) -> Counts:
        """It is asked often and before any pass, so it must not wait for the device."""

    @abstractmethod
    def take(self, batch: B, frames: slice) -> B:
        """Some consecutive frames, as a batch that `predict` takes."""

    @abstractmethod
    def sample(self, batch: B, frame: int, atoms: int) -> B:
        """A batch that costs what so many atoms of that frame do. Its predictions need mean nothing."""

    @abstractmethod
    def predict(self, batch: B) -> Outputs:
        """The forward pass, forces included. A frame's outputs must not depend on the frames beside it."""

    def layers(self, batch: B) -> Sequence[Layer]:
        """The layers that can run on a few atoms at a time. Without any, a frame runs whole."""
        return ()

    # What training needs.

    def loss(self, outputs: Outputs, batch: B, pool: Pool) -> Loss:
        """The trainer's own loss on the outputs of the whole batch.

        It is called several times for a batch that is cut, some of them with zeros for other pieces' outputs,
        so it must keep no state and call no collective but `pool`, which it calls alike on every rank. The
        update uses the mean of the ranks' losses.
        """
        raise NotImplementedError(f"{type(self).__name__} has no loss.")

    def stock_gradient(self, batches: Sequence[tuple[B, float]]) -> None:
        """For `verify`: put the trainer's own gradient into the parameters, computed without accum.

        It is that of the sum of each batch's loss times its factor.
        """
        raise NotImplementedError(f"{type(self).__name__} has no gradient of its own.")

    # What lets several batches, each with its own loss, share a pass.

    def packs_with(self, batch: B) -> Hashable:
        """The same for all batches that `join` can join."""
        return id(batch)

    def join(self, batches: Sequence[B]) -> B:
        """All their frames, as a batch that `predict` takes."""
        raise NotImplementedError(f"{type(self).__name__} cannot join batches.")

    def losses(self, batches: Sequence[B]) -> list[Loss]:
        """Each batch's loss, from one pass."""
        if len(batches) == 1:
            return [self.loss(self.predict(batches[0]), batches[0], alone)]
        parts = {
            name: self.framework.split(value, [int(self.rows(batch, name).sum()) for batch in batches])
            for name, value in self.predict(self.join(batches)).items()
        }
        return [
            self.loss({name: own[at] for name, own in parts.items()}, batch, alone)
            for at, batch in enumerate(batches)
        ]

    # What only some trainers need.

    def rows(self, batch: B, name: str) -> Integers:
        """How many rows of that output each frame has."""
        atoms = self.counts(batch).atoms
        return atoms if name in self.per_atom else np.ones_like(atoms)

    def is_local(self, batch: B) -> bool:
        """Whether each atom sees only its own neighbours, so that `atom_pieces` can cut a frame."""
        return False

    def atom_pieces(self, batch: B) -> AtomPieces:
        raise NotImplementedError(f"{type(self).__name__} is not local.")

    def graph(self, batch: B) -> BatchGraph | None:
        """None unless atoms affect each other only through the model's `layers`, and its outputs are sums."""
        return None

    def kind(self, batch: B) -> Hashable:
        """The same for all batches whose atoms and edges cost alike. Each kind is measured by itself."""
        return None

    def quicker_form(self, batch: B) -> B | None:
        """The batch in a form that runs quicker but cannot be cut, as for a compiled model."""
        return None

    def stock_form(self, batch: B) -> B:
        """The batch in the form in which the trainer alone runs it, if that takes more memory."""
        return batch

    def guess(self, batch: B, first: Outputs) -> Outputs:
        """Stand-ins for the outputs without a gradient, such as a mask, given those of the first piece.

        Zeros stand in for any that it leaves out. A wrong guess costs a second pass, and changes no result.
        """
        return {}

    def measuring(self) -> AbstractContextManager[Any]:
        """The context for a pass on a `sample`."""
        return nullcontext()

    def describe(self, batch: B, frame: int) -> str:
        """How a message begins that is about this frame."""
        return f"One frame of {self.counts(batch).atoms[frame]} atoms"


def alone(value: Any) -> list[Any]:
    """The `Pool` of a loss that no other rank has a part in."""
    return [value]


def counts_of_graph(atoms: Integers, receivers: Integers) -> Counts:
    """Of frames with so many `atoms`, numbered end to end, from the atom that each edge leads to."""
    neighbours, starts = np.bincount(receivers, minlength=atoms.sum()), np.cumsum(atoms) - atoms
    return Counts(atoms, np.add.reduceat(neighbours, starts), np.maximum.reduceat(neighbours, starts))
