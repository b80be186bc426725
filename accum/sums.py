"""The open window's sums on this rank: gradients, loss and tensor weights. Nothing here reads the device
before `report`.

The gradients hold `gain * sum(weight * grad(loss))`. The gain is the loss scale over the span (see
`normalize.span`), so a weight in the thousands never reaches a backward pass as it is.

They are summed in the parameters' own `grad`, at no extra memory, unless some parameter is float16 or
bfloat16 or the model is sharded. Then each backward pass is moved aside into float32 sums.
"""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any

from . import normalize
from .backends.base import Backend, Grads, Scalar, Tensor, Total, Watch
from .window import Window
from .wire import Report

# Without a scaler the range is ample, so the sums are rescaled only for a much heavier micro-step.
_HEADROOM = 16.0


class Fault(IntEnum):
    """Why a window cannot be applied. It is found on one rank, and raised on all."""

    NONE = 0
    WEIGHT = 1
    DISTURBED = 2
    SPARSE = 3
    UNEVEN = 4


SCALARS = ("gain", "span", "loss", "tensor_weight", "deficit", "first_weight", "first_squares", "usage")


class Sums:
    gain: Scalar | None
    span: Scalar | None
    loss: Total | None
    tensor_weight: Total | None
    deficit: Scalar | None  # the most negative tensor weight, negated
    first_weight: Scalar | None
    first_squares: Total | None
    usage: float | None

    def __init__(self, backend: Backend, window: Window, scaler: Any, noise: bool) -> None:
        self._backend = backend
        self._window = window
        self._scaler = scaler
        self._noise = noise
        self.shared_span: float | None = None
        """The span of every rank, where the framework reduces inside the window."""
        self.forget()
        self.adapt()

    def adapt(self) -> None:
        """Follow the backend's parameters, which have grown."""
        if self.gain is None:
            self._aside = self._backend.sharded or any(spec.half for spec in self._backend.specs)
        elif self._side is not None:
            self._side += [None] * (len(self._backend.params) - len(self._side))

    def forget(self) -> None:
        """Start an empty window. The parameters' gradients are left to the caller."""
        self.gain = self.span = self.loss = self.tensor_weight = self.deficit = None
        self.first_weight = self.first_squares = self.usage = None
        self.fault = Fault.NONE
        self._side: Grads | None = None
        self._watch: Watch | None = None

    @property
    def aside(self) -> bool:
        return self._aside

    def gradients(self) -> Grads:
        if self._side is not None:
            return list(self._side)
        return [None] * len(self._backend.params) if self.gain is None else self._backend.gradients()

    def undisturbed(self) -> bool:
        """Whether the parameters' gradients are as the last micro-step left them."""
        return not self._backend.has_gradients() if self._watch is None else self._watch.intact()

    def seed(self, weight: Scalar, summed: bool) -> tuple[Scalar, Scalar]:
        """The factor for this micro-step's backward pass, and the one for moving it aside."""
        backend = self._backend
        plain = type(weight) is float
        if self._aside and not backend.sharded:
            # A factor such as 1/3 would be rounded to half precision. Apply the weight in float32.
            if self.gain is None:
                self.gain = self._loss_scale()
            if not summed:
                return self.gain, weight
            unit = normalize.power_of_two(weight) if plain else backend.or_one(weight)
            return self.gain / unit, unit
        if self.gain is None:
            self.span = self.shared_span or self.span_for(weight)
            self.gain = self._loss_scale() / self.span
        elif self.shared_span is None:
            self._make_room(weight, plain)
        return (self.gain if summed else self.gain * weight), 1.0

    def _loss_scale(self) -> Scalar:
        # Taken once a window: another accumulator that shares the scaler may change it meanwhile.
        return 1.0 if self._scaler is None else self._backend.loss_scale(self._scaler)

    def span_for(self, weight: Scalar) -> Scalar:
        if type(weight) is float:
            return normalize.span(weight or 1.0, self._window.length, self._window.budget)
        return self._backend.or_one(weight) * float(self._window.length or 1)

    def _make_room(self, weight: Scalar, plain: bool) -> None:
        """Shrink the sums if this micro-step is so heavy that its backward pass could overflow."""
        if plain and type(self.span) is float:
            limit = self.span if self._scaler is not None else self.span * _HEADROOM
            if weight * (self._window.length or 1) <= limit:
                return
            span = self.span_for(weight)
        elif self._scaler is None:
            return
        elif plain:
            span = self._backend.maximum(self.span, self.span_for(weight))
        else:
            span = self._backend.maximum(self.span_for(weight), self.span)
        self.rescale(self.span / span)
        self.span = span

    def rescale(self, ratio: Scalar) -> None:
        """Change the gain. A backward pass must follow, after which the watch is renewed."""
        self._backend.scale(self.gradients(), ratio)
        self.gain = self.gain * ratio

    def add(self, loss: Tensor, weight: Scalar, summed: bool, factor: Scalar, reduced: bool = False) -> None:
        """Book the backward pass that has just run. `reduced`: the other ranks' gradients are in it."""
        backend = self._backend
        first = self.loss is None and self.usage is None
        if self._aside:
            self._move_aside(factor)
        elif reduced or self._watch is None:
            self.watch()
        elif not self._watch.mark():
            self.fault = Fault.DISTURBED
        if type(weight) is not float:
            self.tensor_weight = backend.add_loss(self.tensor_weight, weight, 1.0)
            self.deficit = backend.maximum(-weight, 0.0 if self.deficit is None else self.deficit)
        elif not weight:
            return
        if self._noise and first and not reduced:
            grads = self.gradients()
            if self.gain is not None and not backend.has_sparse(grads):
                self.first_weight = weight
                self.first_squares = backend.sum_squares(grads, 1 / self.gain / self.gain)
        self.loss = backend.add_loss(self.loss, loss, 1.0 if summed else weight)

    def watch(self) -> None:
        watch = self._backend.watch()
        self._watch = None if watch.empty else watch

    def _move_aside(self, factor: Scalar) -> None:
        backend = self._backend
        grads = backend.gradients()
        if self._side is None:
            self._side = [None] * len(grads)
        if backend.has_sparse(grads):
            self.fault = Fault.SPARSE
        else:
            backend.add_to(self._side, grads, factor)
        if backend.sharded:
            self.usage = float(hash((self.usage or 0.0, *(g is None for g in grads))) % 2**52)
        backend.clear()

    def report(self, running: bool, closed: int, grads: Grads) -> Report:
        """Read the sums back from the device, and check what could not be checked inside the window."""
        window, read = self._window, self._backend.read
        if self.gain is None:
            return Report(running, closed, window.micro_steps, fault=self.fault)
        weight, fault = window.weight, self.fault
        if self.tensor_weight is not None:
            weight += read(self.tensor_weight)
            if not math.isfinite(weight) or read(self.deficit) > 0:
                weight, fault = 0.0, Fault.WEIGHT
        if self._side is None and self._backend.has_sparse(grads):
            fault = Fault.SPARSE
        elif not (self.undisturbed() if self._watch is None else self._watch.intact_at_boundary(grads)):
            fault = Fault.DISTURBED
        sampled = self.first_squares is not None
        return Report(
            running,
            closed,
            window.micro_steps,
            weight,
            0.0 if self.loss is None else read(self.loss),
            fault,
            read(self.gain),
            read(self.first_weight) if sampled else 0.0,
            read(self.first_squares) if sampled else 0.0,
            self.usage or 0.0,
        )

    def inspect(self) -> None:
        """Note any disturbance so far, before accum itself moves the gradients."""
        if self._watch is not None and not self._watch.intact_at_boundary(self._backend.gradients()):
            self.fault = Fault.DISTURBED

    def suspend(self) -> Grads:
        """Take the window's gradients out of the parameters, until `resume` puts them back."""
        self.inspect()
        self._watch = None
        return self._backend.take_gradients()

    def resume(self, grads: Grads) -> None:
        self._backend.clear()
        self._backend.set_gradients(grads)
        if self.gain is not None and self._side is None:
            self.watch()

    def restore(self, scalars: dict[str, float], grads: Grads) -> None:
        """Continue a saved window."""
        for name, value in scalars.items():
            setattr(self, name, value)
        if self.gain is None:
            return
        if self._aside:
            self._side = grads
        else:
            self.resume(grads)
