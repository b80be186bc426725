"""The one owner of the open window's sums on this rank. Nothing here reads the device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ..backends.base import Backend, Grads, Scalar, Scaler, Tensor, Unread
from ..window import Window
from .gain import Gain
from .losses import Loss, Weight
from .report import Fault
from .stores import Aside, InPlace


@dataclass
class Sum:
    gain: Gain
    store: InPlace | Aside
    loss: Scalar = 0.0  # sum of weight * loss
    unread_weight: Scalar = 0.0


@dataclass
class Notes:
    """What the boundary needs to know besides the sums. Each is a field of `Report`."""

    deficit: Scalar = 0.0
    drift: Scalar = 0.0
    first_weight: Scalar = 0.0
    first_squares: Scalar = 0.0
    usage: float = 0.0


class Share(NamedTuple):
    """This rank's window, handed over at a boundary."""

    figures: dict[str, Scalar]
    """Fields of `Report`."""
    grads: Grads
    in_place: bool
    """Whether the parameters hold `grads`."""
    doubt: Unread | None = None
    """The weight, if only the device knows whether it is 0."""


class Sums:
    def __init__(self, backend: Backend, window: Window, scaler: Scaler | None, noise: bool) -> None:
        self._backend, self._gradients = backend, backend.gradients
        self._window = window
        self._scaler = scaler
        self._noise = noise
        self._seed: tuple[Hashable, Tensor] | None = None
        self.forget()
        self.adapt()

    def forget(self) -> None:
        """Start an empty window. The parameters' gradients are left to the caller."""
        self.sum: Sum | None = None
        self.notes = Notes()

    def adapt(self) -> None:
        """Follow the parameters, which have grown."""
        sharded = self._backend.model.sharded
        self.half = not sharded and any(spec.half for spec in self._gradients.specs)
        """Whether weights are applied after each pass, in float32: half precision would round 1/3."""
        self._kind = Aside if sharded or self.half else InPlace
        if self.sum is not None:
            with self.set_aside():  # from which it comes back in that kind of store
                pass

    def restore(self, gain: Gain, grads: Grads, loss: float, unread_weight: float) -> None:
        self.sum = Sum(gain, self._kind(self._gradients, grads), loss, unread_weight)

    def intact(self) -> bool:
        """Whether the parameters' gradients are as the last micro-step left them."""
        return self.sum.store.intact() if self.sum else not self._gradients.exist(self._gradients.params)

    def _note_drift(self, store: InPlace | Aside) -> None:
        """Before accum itself moves the gradients."""
        self.notes.drift = self._backend.add(self.notes.drift, store.drift(store.grads()))

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """A context in which the parameters hold no gradient. Those that appear in it are dropped."""
        gradients, total = self._gradients, self.sum
        moved = total is not None and isinstance(total.store, InPlace)
        if total is not None and moved:
            self._note_drift(total.store)
            total.store = Aside(gradients, gradients.take())
        others = gradients.take() if gradients.exist(gradients.params) else []
        try:
            yield
        finally:
            gradients.clear(gradients.params)
            gradients.set(others)
            if total is not None and moved:
                total.store = self._kind(gradients, total.store.grads())

    def prepare(self, weight: Weight) -> Sum:
        """The sum, with room for a pass of this weight."""
        window, total = self._window, self.sum
        needed = weight.size * float(window.length or 1)
        if total is None:
            if window.length is None:
                needed = max(weight.known, float(window.budget or 0))
            # Taken once a window: another accumulator that shares the scaler may change it meanwhile.
            gain = Gain(self._scaler.scale() if self._scaler else 1.0, 1.0 if self.half else needed)
            total = self.sum = Sum(gain, self._kind(self._gradients))
        elif not self.half:
            ratio = total.gain.make_room(self._backend.scalars, needed, self._scaler is not None)
            if ratio is not None:
                self._rescale(total, ratio)
        return total

    def _rescale(self, total: Sum, ratio: Scalar) -> None:
        self._note_drift(total.store)
        self._gradients.arithmetic.scale(total.store.grads(), ratio)
        total.store.renew()
        total.store.intact()  # as before any backward pass

    def unit(self) -> Scalar:
        return self.sum.gain.unit if self.sum else 0.0

    def rebase(self, ratio: float) -> None:
        """Multiply the unit by `ratio`."""
        if self.sum is not None and ratio != 1:
            self.sum.gain.span = self.sum.gain.span * ratio
            self._rescale(self.sum, 1 / ratio)

    @contextmanager
    def reducing(self) -> Iterator[None]:
        """A context in which a reducer may replace the gradients."""
        if self.sum is not None:
            self._note_drift(self.sum.store)
        yield
        if self.sum is not None:
            self.sum.store.renew()

    def factors(self, gain: Gain, weight: Weight, summed: bool) -> tuple[Scalar, Scalar]:
        """The factor for a backward pass, and the one for adding its result to the sum."""
        if self.half and summed:
            return gain.scale / weight.unit, weight.unit / gain.span
        if self.half:
            return gain.scale, weight.value / gain.span
        if summed:
            return gain.scale / gain.span, 1.0
        return gain.seed(weight.value, float(self._window.length or 1)), 1.0

    def seed_for(self, loss: Tensor, seed: Scalar) -> Tensor:
        scalars = self._backend.scalars
        if not isinstance(seed, float):
            return scalars.like(loss, seed)
        key = seed, scalars.kind(loss)
        if self._seed is None or self._seed[0] != key:
            self._seed = key, scalars.like(loss, seed)
        return self._seed[1]

    def backward(
        self, loss: Loss, reduce: Callable[[list[Tensor], list[Tensor]], None] | None = None
    ) -> None:
        """Add a loss's gradient. `reduce` runs the pass if the other ranks' gradients are to join it."""
        first = self.sum is None
        total = self.prepare(loss.weight)
        seed, factor = self.factors(total.gain, loss.weight, loss.summed)
        (reduce or self._gradients.backward)([loss.tensor], [self.seed_for(loss.tensor, seed)])
        if self._backend.model.sharded:
            unused = (grad is None for grad in self._gradients.get())
            self.notes.usage = float(hash((self.notes.usage, *unused)) % 2**52)
        total.store.collect(factor)
        self.book(total, loss)
        if self._noise and first and reduce is None:
            self._sample(total, loss.weight)

    def book(self, total: Sum, loss: Loss) -> None:
        scalars, weight = self._backend.scalars, loss.weight
        if weight.unread is not None:
            total.unread_weight = self._backend.add(total.unread_weight, weight.unread)
            self.notes.deficit = scalars.maximum(self.notes.deficit, weight.unread * -1.0)
        if not weight.is_zero:
            total.loss = scalars.add_loss(total.loss, loss.tensor, 1.0 if loss.summed else weight.value)

    def _sample(self, total: Sum, weight: Weight) -> None:
        """The first micro-step is the noise scale's small batch."""
        arithmetic, grads, unit = self._gradients.arithmetic, total.store.grads(), total.gain.unit
        if not arithmetic.has_sparse(grads):
            self.notes.first_weight = weight.value
            self.notes.first_squares = arithmetic.sum_squares(grads) * unit * unit

    def share(self, watched: bool = True) -> Share:
        """The window so far. It is not `watched` while the parameters are lent out."""
        window, total, add = self._window, self.sum, self._backend.add
        figures: dict[str, Scalar] = {"micro_steps": window.micro_steps}
        if total is None:
            return Share(figures, [None] * len(self._gradients.params), False)
        grads = total.store.grads()
        weight = add(window.weight, total.unread_weight)
        figures.update(vars(self.notes), weight=weight, loss=total.loss, unit=total.gain.unit)
        if total.store.sparse or self._gradients.arithmetic.has_sparse(grads):
            figures["fault"] = Fault.SPARSE
            return Share(figures, [None] * len(grads), False)
        if watched:
            figures["drift"] = add(self.notes.drift, total.store.drift(grads))
        doubt = None if window.weight or isinstance(weight, float) else weight
        return Share(figures, list(grads), isinstance(total.store, InPlace), doubt)
