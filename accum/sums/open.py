"""The one owner of the open window's sums on this rank. Nothing here reads the device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..backends.base import Backend, Grads, Scalar, Scaler, Tensor
from ..errors import UsageError
from ..window import Window
from .gain import Gain
from .losses import PLAIN, Weight, Weights
from .report import FAULTS, Fault
from .share import Share, Term, combine
from .stores import Aside, InPlace


@dataclass
class Sum:
    """Of one term, or of the plain loss."""

    gain: Gain
    store: InPlace | Aside
    loss: Scalar = 0.0  # sum of weight * loss
    known: float = 0.0  # the weights that were numbers
    unread: Scalar = 0.0  # and those that were tensors


@dataclass
class Notes:
    """What the boundary needs to know besides the sums. Each is a field of `Report`."""

    weight: Scalar = 0.0  # the tensors among the weights that are counted
    fault: float = 0.0
    deficit: Scalar = 0.0
    drift: Scalar = 0.0
    first_weight: Scalar = 0.0
    first_squares: Scalar = 0.0
    usage: float = 0.0


class Scratch:
    """A batch's gradients, kept out of the window until they are known to be right."""

    def __init__(self, sums: Sums, seeds: dict[str, Scalar]) -> None:
        self.names = list(seeds)
        self._sums, self._gradients, self._seeds = sums, sums.gradients, seeds
        self.undo()

    def seed(self, name: str, loss: Tensor) -> Tensor:
        return self._sums.seed_for(loss, self._seeds[name])

    def backward(self, name: str, roots: list[Tensor], seeds: list[Tensor], keep_graph: bool) -> None:
        self._gradients.backward(roots, seeds, keep_graph)
        if self._sums.half or len(self.names) > 1:
            self.stores[name].collect(1.0)

    def undo(self) -> None:
        self._gradients.clear(self._gradients.params)
        self.stores = {name: Aside(self._gradients) for name in self.names}


class Sums:
    def __init__(self, backend: Backend, window: Window, scaler: Scaler | None, noise: bool) -> None:
        self._backend, self.gradients = backend, backend.gradients
        self._window = window
        self._scaler = scaler
        self._noise = noise
        self._seed: tuple[Hashable, Tensor] | None = None
        self.forget()
        self.adapt()

    def forget(self) -> None:
        """Start an empty window. The parameters' gradients are left to the caller."""
        self.by_name: dict[str, Sum] = {}
        self.notes = Notes()

    def adapt(self) -> None:
        """Follow the parameters, which have grown."""
        self.half = not self._backend.model.sharded and any(spec.half for spec in self.gradients.specs)
        """Whether weights are applied after each pass, in float32: half precision would round 1/3."""
        if self.by_name:
            with self.set_aside():  # from which a sum comes back in the right store
                pass

    def store(self, name: str, grads: Grads | None = None) -> InPlace | Aside:
        in_place = name == PLAIN and not (self.half or self._backend.model.sharded)
        return (InPlace if in_place else Aside)(self.gradients, grads)

    def intact(self) -> bool:
        """Whether the parameters' gradients are as the last micro-step left them."""
        plain = self.by_name.get(PLAIN)
        return plain.store.intact() if plain else not self.gradients.exist(self.gradients.params)

    def check_kind(self, weights: Weights) -> None:
        if self.by_name and weights.active and (PLAIN in self.by_name) != (PLAIN in weights.active):
            raise UsageError(FAULTS[Fault.MIXED])

    # Moving the gradients.

    def _note_drift(self, store: InPlace | Aside) -> None:
        """Before accum itself touches them."""
        self.notes.drift = self._backend.add(self.notes.drift, store.drift(store.grads()))

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """A context in which the parameters hold no gradient. Those that appear in it are dropped."""
        gradients, plain = self.gradients, self.by_name.get(PLAIN)
        moved = plain if plain and isinstance(plain.store, InPlace) else None
        if moved:
            self._note_drift(moved.store)
            moved.store = Aside(gradients)
            self._add(moved, gradients.take(), 1.0)
        others = gradients.take() if gradients.exist(gradients.params) else []
        try:
            yield
        finally:
            gradients.clear(gradients.params)
            gradients.set(others)
            if moved:
                moved.store = self.store(PLAIN, moved.store.grads())

    def _add(self, total: Sum, grads: Grads, factor: Scalar) -> None:
        assert isinstance(total.store, Aside)
        total.store.add(grads, factor)
        self.notes.fault = self.notes.fault or float(Fault.SPARSE * total.store.sparse)

    def _rescale(self, total: Sum, ratio: Scalar) -> None:
        with self.changing(total):
            self.gradients.arithmetic.scale(total.store.grads(), ratio)

    @contextmanager
    def changing(self, total: Sum | None) -> Iterator[None]:
        """A context in which accum changes or replaces a sum's gradients."""
        if total:
            self._note_drift(total.store)
        yield
        if total:
            total.store.renew()

    def rebase(self, ratio: float) -> None:
        """Multiply the unit of the plain loss's sum by `ratio`."""
        if ratio != 1:
            total = self.by_name[PLAIN]
            total.gain.span = total.gain.span * ratio
            self._rescale(total, 1 / ratio)

    # Adding to them.

    def prepare(self, name: str, weight: Weight) -> Sum:
        """A sum, with room for a pass of this weight."""
        window, total = self._window, self.by_name.get(name)
        needed = weight.size * float(window.length or 1)
        if total is None:
            if window.length is None and weight.unread is None:
                needed = max(weight.known, float(window.budget or 0))
            # Taken once a window: another accumulator that shares the scaler may change it meanwhile.
            gain = Gain(self._scaler.scale() if self._scaler else 1.0, 1.0 if self.half else needed)
            total = self.by_name[name] = Sum(gain, self.store(name))
        elif not self.half:
            ratio = total.gain.make_room(self._backend.scalars, needed, self._scaler is not None)
            if ratio is not None:
                self._rescale(total, ratio)
        return total

    def _factors(self, gain: Gain, weight: Weight, summed: bool) -> tuple[Scalar, Scalar]:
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
        self,
        losses: dict[str, Tensor],
        weights: Weights,
        reduce: Callable[[list[Tensor], list[Tensor], bool], None] | None = None,
    ) -> None:
        """Add each term's gradient. `reduce` runs the pass if the other ranks' gradients are to join it."""
        first, remaining = not self.by_name, len(weights.active)
        for name, weight in weights.active.items():
            total, loss, remaining = self.prepare(name, weight), losses[name], remaining - 1
            seed, factor = self._factors(total.gain, weight, weights.summed)
            total.store.lend()
            (reduce or self.gradients.backward)([loss], [self.seed_for(loss, seed)], remaining > 0)
            if self._backend.model.sharded:
                unused = (grad is None for grad in self.gradients.get())
                self.notes.usage = float(hash((self.notes.usage, *unused)) % 2**52)
            total.store.collect(factor)
        self._book(losses, weights, first and reduce is None)

    def backward_pieces(
        self, run: Callable[[Scratch], tuple[dict[str, Tensor], bool]], weights: Weights
    ) -> tuple[dict[str, Tensor], bool]:
        """Add what `run` back-propagates, unless it raises or says not to keep it."""
        before, kept = set(self.by_name), False
        totals = {name: self.prepare(name, weight) for name, weight in weights.active.items()}
        factors = {name: self._factors(totals[name].gain, w, False) for name, w in weights.active.items()}
        try:
            with self.set_aside():
                scratch = Scratch(self, {name: seed for name, (seed, _) in factors.items()})
                losses, kept = run(scratch)
                for name, store in scratch.stores.items() if kept else ():
                    store.collect(1.0)
                    self.notes.fault = self.notes.fault or float(Fault.SPARSE * store.sparse)
                    self._add(totals[name], store.grads(), factors[name][1])
        finally:
            if not kept:
                self.by_name = {name: total for name, total in self.by_name.items() if name in before}
        if kept:
            self._book(losses, weights, not before)
        return losses, kept

    def _book(self, losses: dict[str, Tensor], weights: Weights, first: bool) -> None:
        backend, notes = self._backend, self.notes
        for name, weight in weights.active.items():
            total = self.by_name[name]
            total.known += weight.known
            if weight.unread is not None:
                total.unread = backend.add(total.unread, weight.unread)
                notes.deficit = backend.scalars.maximum(notes.deficit, weight.unread * -1.0)
            if not weight.is_zero:
                factor = 1.0 if weights.summed else weight.value
                total.loss = backend.scalars.add_loss(total.loss, losses[name], factor)
        if weights.first.unread is not None:
            notes.weight = backend.add(notes.weight, weights.first.unread)
        if self._noise and first and self.by_name:
            self._sample(weights)

    def _sample(self, weights: Weights) -> None:
        """The first micro-step is the noise scale's small batch."""
        arithmetic, terms = self.gradients.arithmetic, self._terms()
        if any(arithmetic.has_sparse(term.grads) for term in terms.values()):
            return
        if PLAIN in terms:
            grads, unit = terms[PLAIN].grads, terms[PLAIN].unit
        else:
            for term in terms.values():  # combining uses them up
                term.grads[:] = [g if g is None else arithmetic.copy(g, i) for i, g in enumerate(term.grads)]
            grads = combine(self.gradients, terms, {name: w.size for name, w in weights.active.items()})
            unit = weights.first.size
        self.notes.first_weight = weights.first.value
        self.notes.first_squares = arithmetic.sum_squares(grads) * unit * unit

    # Handing them over.

    def _terms(self) -> dict[str, Term]:
        terms = {}
        for name, total in self.by_name.items():
            weight = self._backend.add(total.known, total.unread)
            doubt = None if total.known or isinstance(weight, float) else weight
            terms[name] = Term(list(total.store.grads()), total.gain.unit, weight, total.loss, doubt)
        return terms

    def share(self, watched: bool = True) -> Share:
        """The window so far. It is not `watched` while the parameters are lent out."""
        window, add, terms = self._window, self._backend.add, self._terms()
        figures: dict[str, Scalar] = {**vars(self.notes), "micro_steps": window.micro_steps}
        figures["weight"] = add(window.weight, self.notes.weight)
        for name, total in self.by_name.items():
            if total.store.sparse or self.gradients.arithmetic.has_sparse(terms[name].grads):
                figures["fault"] = float(Fault.SPARSE)
            elif watched:
                figures["drift"] = add(figures["drift"], total.store.drift(terms[name].grads))
        if figures["fault"] or PLAIN not in terms:
            figures["named"] = bool(terms) and PLAIN not in terms
            return Share(figures, [None] * len(self.gradients.params), {} if figures["fault"] else terms)
        plain = terms[PLAIN]
        figures["loss"], figures["unit"] = plain.loss, plain.unit
        return Share(figures, plain.grads, {}, isinstance(self.by_name[PLAIN].store, InPlace), plain.doubt)
