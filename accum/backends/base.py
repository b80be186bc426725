"""What the core asks of a framework. Adapters carry out decisions and make none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..buckets import Bucket, Spec
from ..wire import Message

Tensor = Any
Scalar = Any
"""A Python float or a float64 tensor of one value. The core multiplies and divides it unread."""
Total = Any
"""A Scalar, or whatever else the backend's `read` turns into a float. The core does no arithmetic on it."""
Grads = list[Any]
"""One entry for each of `Backend.params`: a tensor, or None for a parameter that was not used."""


class Blocks(list[Tensor]):
    """The memory under some `Grads`, as a few large tensors. A pass over these saves a call a parameter."""


class Link(Protocol):
    """The collectives of one process group."""

    rank: int
    size: int
    copies: bool
    """Whether `allreduce` copies what it is given, so that it should get little at a time."""

    def reset(self) -> None:
        """Drop whatever was kept for the buckets of an earlier plan."""

    def tensor(self, message: Message) -> Tensor: ...
    def message(self, tensor: Tensor) -> Message: ...
    def sum(self, message: Message) -> Message:
        """Sum a small host array over the ranks."""

    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None:
        """Overwrite `tensors` with those of rank `source`."""

    def pack(self, bucket: Bucket, grads: Grads, factor: float, tail: Message | None) -> Tensor:
        """One tensor that holds `factor` times the bucket's gradients (zeros for None), then `tail`."""

    def allreduce(self, tensors: list[Tensor], done: Callable[[int], object] | None = None) -> None:
        """The framework's own gradient collective, in place. It may sum or average.

        `done` gets each tensor's index once it is reduced, perhaps while the rest are still under way.
        """

    def unpack(self, bucket: Bucket, flat: Tensor, grads: Grads, blocks: Blocks) -> Message | None:
        """Point `grads` at the values in `flat`, add their memory to `blocks`, and return any tail."""


class Reducer(Protocol):
    """A wrapper's own reduction, which runs during a backward pass."""

    def backward(self, loss: Tensor | None, seed: Scalar) -> list[int]:
        """Back-propagate and reduce every gradient. Returns the parameters that this rank never used."""

    def covers(self, params: Sequence[Tensor]) -> bool: ...
    def probe(self, value: float) -> float:
        """What comes out when each rank sends `value` through."""


class Backend(Protocol):
    """One model and its optimizers."""

    name: str
    params: list[Tensor]
    """The parameters that are trained. The list only grows."""
    specs: list[Spec]
    optimizers: list[Any]
    """The optimizers to step, out of any wrapper that would reduce again."""
    guarded: list[Any]
    """Those, and every wrapper or inner optimizer through which they can be stepped."""
    step_methods: tuple[str, ...]
    clear_methods: tuple[str, ...]
    link: Link | None
    sharded: bool
    """Whether each gradient is a shard, which the framework reduces during every backward pass."""

    def refusal(self, overlap: bool, clips: bool, schedulers: Sequence[Any]) -> str | None:
        """Why this model, with these optimizers and settings, cannot be trained correctly."""

    def attach(self) -> None:
        """Take over the wrapper's synchronisation."""

    def detach(self) -> None: ...
    def reducer(self) -> Reducer: ...
    def no_sync(self) -> AbstractContextManager[Any] | None: ...
    def prepare(self) -> None:
        """Make sure that the next backward pass reduces only what it should."""

    def recover(self) -> None:
        """Undo what a backward pass that failed has left in the wrapper."""

    def world_size(self) -> int:
        """How many processes the job has, whether or not `link` joins them."""

    def params_by_optimizer(self) -> list[list[Tensor]]:
        """Each optimizer's parameters, frozen ones included."""

    def count_params(self) -> int:
        """How many those are in all."""

    def spec(self, param: Tensor) -> Spec: ...
    def set_params(self, params: list[Tensor]) -> None: ...
    def trainable(self, param: Tensor) -> bool: ...
    def buffers(self) -> list[Tensor]:
        """The state besides parameters that replicas share."""

    def batch_norms(self) -> list[Any]: ...

    # Tensors that hold one number.
    def is_tensor(self, value: object) -> bool: ...
    def to_scalar(self, tensor: Tensor) -> Scalar:
        """A detached float64 copy of a one-element tensor."""

    def read(self, scalar: Total) -> float: ...
    def maximum(self, a: Tensor, b: Scalar) -> Scalar: ...
    def or_one(self, scalar: Scalar) -> Scalar:
        """`scalar` where it is positive, else 1."""

    def add_loss(self, total: Total | None, loss: Tensor, factor: Scalar) -> Total:
        """`total + factor * loss` in float64, outside the graph. It may reuse `total`."""

    # Gradients.
    def backward(self, loss: Tensor, seed: Scalar) -> None:
        """Add `seed * grad(loss)` to the parameters' gradients."""

    def gradients(self) -> Grads: ...
    def has_gradients(self) -> bool: ...
    def has_sparse(self, grads: Grads) -> bool: ...
    def set_gradients(self, grads: Grads) -> None:
        """Give each parameter its entry, cast to the parameter's dtype."""

    def take_gradients(self) -> Grads:
        """The gradients, which the parameters no longer hold afterwards."""

    def clear(self) -> None: ...
    def copy(self, grad: Tensor, index: int) -> Tensor:
        """A copy on the device of parameter `index`, in the dtype that it is summed in."""

    def add_to(self, sums: Grads, grads: Grads, factor: Scalar) -> None:
        """`sums += factor * grads`, in float32 at least."""

    def scale(self, grads: Grads | Blocks, factor: Scalar) -> None: ...
    def sum_squares(self, grads: Grads | Blocks, factor: Scalar = 1.0) -> Total:
        """`factor` times the sum of the squares."""

    def max_abs(self, grads: Grads | Blocks) -> list[float]:
        """The largest magnitude in each gradient: NaN or infinity if any value is."""

    def watch(self) -> Watch:
        """Start watching the gradients that the parameters hold now."""

    # The update.
    def rates(self) -> list[float]: ...
    def scales_in_step(self) -> bool:
        """Whether the optimizers can multiply the gradients by a factor in their own pass over them."""

    def step(self, lr_scale: float, factor: float) -> None:
        """Step the optimizers. `factor` is 1 unless `scales_in_step()`."""

    def is_scaler(self, scaler: Any) -> bool: ...
    def scaler_enabled(self, scaler: Any) -> bool: ...
    def loss_scale(self, scaler: Any) -> Scalar: ...
    def update_scaler(self, scaler: Any, overflow: bool) -> None: ...


class Watch(Protocol):
    """Notices gradients that someone else changes between accum's backward passes."""

    empty: bool
    """Whether there was no gradient to watch."""

    def mark(self) -> bool:
        """Remember the gradients as a backward pass left them. False if it found them wiped."""

    def intact(self) -> bool:
        """A quick check against the mark, which reads nothing from the device."""

    def intact_at_boundary(self, grads: Grads) -> bool:
        """A thorough check."""


Collective = Callable[[list[Tensor]], object]
