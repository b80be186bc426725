"""Where a sum of gradients is kept."""

from __future__ import annotations

from ..backends.base import Gradients, Grads, Scalar


class InPlace:
    """In the parameters' own `grad`, at no extra memory. Autograd does the adding."""

    sparse = False  # here it shows in the sum itself

    def __init__(self, gradients: Gradients, grads: Grads | None = None) -> None:
        self._gradients = gradients
        if grads is not None:
            gradients.set(grads)
        self._watch = None if grads is None else gradients.watch()

    def grads(self) -> Grads:
        return self._gradients.get()

    def lend(self) -> None:
        """To the backward pass that is about to run."""
        if self._watch is not None:
            self._watch.lend()

    def collect(self, factor: Scalar) -> None:
        """Take in the backward pass that has just run. `factor` is 1 here."""
        if self._watch is None:
            self._watch = self._gradients.watch()
        else:
            self._watch.mark()

    def renew(self) -> None:
        """Accept the gradients as they now are."""
        self._watch = self._gradients.watch()

    def intact(self) -> bool:
        return self._watch.intact() if self._watch else not self._gradients.exist(self._gradients.params)

    def drift(self, grads: Grads) -> Scalar:
        return self._watch.drift(grads) if self._watch else float(not self.intact())


class Aside:
    """In tensors of accum's own, in float32 at least. Each backward pass is moved there."""

    def __init__(self, gradients: Gradients, grads: Grads | None = None) -> None:
        self._gradients = gradients
        self._grads: Grads = grads or []
        self.sparse = gradients.arithmetic.has_sparse(self._grads)

    def grads(self) -> Grads:
        self._grads += [None] * (len(self._gradients.params) - len(self._grads))
        return self._grads

    def lend(self) -> None:
        """A pass does not reach them."""

    def collect(self, factor: Scalar) -> None:
        self.add(self._gradients.take(), factor)

    def add(self, grads: Grads, factor: Scalar) -> None:
        self.sparse = self.sparse or self._gradients.arithmetic.has_sparse(grads)
        if not self.sparse:
            self._gradients.arithmetic.add_to(self.grads(), grads, factor)

    def renew(self) -> None:
        """Nobody else can reach them."""

    def intact(self) -> bool:
        return not self._gradients.exist(self._gradients.params)

    def drift(self, grads: Grads) -> Scalar:
        return float(not self.intact())
