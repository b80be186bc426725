"""What the core asks of a framework, job by job."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..buckets import Bucket, Spec
from ..plan.memory import Room


class Tensor(Protocol):
    """A framework's tensor, of which the core sees only the shape."""

    @property
    def shape(self) -> Sequence[int]: ...


class Unread(Protocol):
    """A float64 on the device. It has no `+`, since Paddle 2.6 adds a number in float32."""

    def __mul__(self, other: Scalar) -> Unread: ...
    def __rmul__(self, other: float) -> Unread: ...
    def __truediv__(self, other: Scalar) -> Unread: ...
    def __rtruediv__(self, other: float) -> Unread: ...


Scalar = float | Unread
NUMBERS = frozenset((float, int, bool))
Grads = list[Tensor | None]
"""One entry for each of `Gradients.params`: None for a parameter that was not used."""
Collective = Callable[[list[Any]], object]


class Blocks(list[Tensor]):
    """The memory under some `Grads`, as a few large tensors. A pass over these saves a call a parameter."""


class Scalars(Protocol):
    """Single numbers that stay on the device."""

    def is_tensor(self, value: object) -> bool: ...
    def of(self, tensor: Tensor) -> Unread:
        """A detached copy of a one-element tensor."""

    def like(self, tensor: Tensor, value: Scalar) -> Tensor:
        """`value` in the shape, dtype and place of a one-element `tensor`."""

    def kind(self, tensor: Tensor) -> Hashable:
        """All that `like` looks at."""

    def read(self, values: Sequence[Unread]) -> list[float]:
        """In one transfer."""

    def add(self, a: Scalar, b: Scalar) -> Unread: ...
    def maximum(self, a: Scalar, b: Scalar) -> Unread: ...
    def or_one(self, value: Unread) -> Unread:
        """`value` where it is positive, else 1."""

    def add_loss(self, total: Scalar, loss: Tensor, factor: Scalar) -> Unread:
        """`total + factor * loss`, outside the graph. It may reuse `total`."""


class Arithmetic(Protocol):
    """Passes over the gradients of one list of parameters. Nothing here reads the device."""

    def copy(self, grad: Tensor, index: int) -> Tensor:
        """A copy on the device of parameter `index`, in the dtype that it is summed in."""

    def add_to(self, sums: Grads, grads: Grads, factor: Scalar) -> None:
        """`sums += factor * grads`, in float32 at least. It uses `grads` up."""

    def scale(self, grads: Grads | Blocks, factor: Scalar) -> None: ...
    def keep_if(self, tensor: Tensor, weight: Unread, stop: int | None = None) -> None:
        """Set `tensor`, or `tensor[:stop]`, to 0 unless `weight` is positive."""

    def sum_squares(self, grads: Grads | Blocks) -> Scalar: ...
    def peak(self, grad: Tensor) -> Unread:
        """The largest magnitude, which is not finite if any value is not."""

    def has_sparse(self, grads: Grads) -> bool: ...


class Watch(Protocol):
    """Notices gradients that someone else changes between accum's backward passes."""

    def lend(self) -> None:
        """A backward pass of accum's is about to run."""

    def mark(self) -> None:
        """Remember the gradients as a backward pass has left them."""

    def intact(self) -> bool:
        """A quick check against the mark."""

    def drift(self, grads: Grads) -> Scalar:
        """A thorough check: above 0 if they were changed."""


class Gradients(Protocol):
    """The `grad` of each trained parameter."""

    params: list[Tensor]
    """The list only grows."""
    specs: list[Spec]
    arithmetic: Arithmetic

    def spec(self, param: Tensor) -> Spec: ...
    def trainable(self, tensor: Tensor) -> bool: ...
    def adopt(self, params: list[Tensor]) -> None: ...
    def backward(self, roots: list[Tensor], seeds: list[Tensor], keep_graph: bool = False) -> None: ...
    def get(self) -> Grads: ...
    def exist(self, params: Sequence[Tensor]) -> bool: ...
    def set(self, grads: Grads) -> None:
        """Give each parameter its entry, in the dtype that the framework's own loop would."""

    def take(self) -> Grads:
        """The gradients, which the parameters no longer hold afterwards."""

    def clear(self, params: Sequence[Tensor]) -> None: ...
    def watch(self) -> Watch: ...


class Replay(Protocol):
    """What it takes to run a forward pass in pieces, and again."""

    def random_state(self) -> Callable[[], None]:
        """What takes the random generators back to now."""

    def buffer_state(self) -> Callable[[], None]:
        """What takes the model's buffers back to now, once."""

    def detach(self, tensor: Tensor) -> Tensor:
        """A copy that starts a graph of its own, if `tensor` has one."""

    def value(self, tensor: Tensor) -> Tensor:
        """A copy without a graph."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Likewise, of `parts` joined along axis 0."""

    def pad(self, tensor: Tensor, before: int, after: int) -> Tensor:
        """With rows of zeros, and within the graph."""

    def rows(self, tensor: Tensor, start: int, stop: int) -> Tensor: ...
    def derivatives(self, loss: Tensor, seed: Tensor, leaves: list[Tensor]) -> list[Tensor | None]:
        """It keeps the graph, and changes no `grad`."""

    def differs(self, a: Tensor, b: Tensor) -> Unread: ...


GPU_THREADS = 100
"""A GPU gets through a pass's elements as fast as so many of the host's threads."""


class SavedTensor(NamedTuple):
    """A tensor that a forward pass has saved for the backward pass."""

    address: int
    elements: int
    bytes: int
    is_weight: bool


class Device(Protocol):
    """The memory in which a model's passes run."""

    @property
    def on_host(self) -> bool: ...
    def threads(self) -> int: ...
    def weight_bytes(self) -> int:
        """Of the parameters that are trained."""

    def room(self) -> Room:
        """What this process may still allocate. Only a GPU is asked."""

    def held(self) -> int:
        """The bytes that this process's tensors hold now. Only a GPU is asked."""

    def peak(self) -> AbstractContextManager[Callable[[], int]]:
        """Gives a function for the most bytes held above those at the start. Only a GPU is asked."""

    def most_held(self) -> int:
        """The bytes of the allocator's mark, which `peak` may reset. Only a GPU is asked."""

    def noting_saved(self, saved: list[SavedTensor]) -> AbstractContextManager[None]: ...
    def wait(self) -> None:
        """Until it has done what it was given."""

    def release(self) -> None:
        """Hand back the memory that the framework keeps for later."""


class Link(Protocol):
    """The collectives of one process group."""

    rank: int
    size: int
    copies: bool
    """Whether `allreduce` copies what it is given, so that it should get little at a time."""

    def digits(self, message: NDArray[np.float64], unread: Mapping[int, Unread]) -> Tensor:
        """`message` with `unread` written into it, cut into 16-bit integers, as float32 on the device."""

    def to_host(self, tensor: Tensor) -> NDArray[np.floating]: ...
    def sum(self, tensor: Tensor) -> None: ...
    def largest(self, value: Scalar) -> Unread:
        """The maximum over the ranks. Only a sharded model needs it."""

    def gather_objects(self, value: Any) -> list[Any]: ...
    def broadcast(self, tensors: Sequence[Tensor], source: int) -> None: ...
    def pack(self, bucket: Bucket, grads: Grads, factor: Scalar, tail: Tensor | None) -> Tensor:
        """One tensor that holds `factor` times the bucket's gradients (zeros for None), then `tail`."""

    def allreduce(self, tensors: list[Tensor], done: Callable[[int], object] | None = None) -> None:
        """The framework's own gradient collective, in place. It may sum or average.

        `done` gets each tensor's index once it is reduced, perhaps while the rest are still under way.
        """

    def unpack(self, bucket: Bucket, flat: Tensor, grads: Grads, blocks: Blocks) -> Tensor | None:
        """Point `grads` at the values in `flat`, add their memory to `blocks`, and return any tail."""

    def reserve(self, buckets: Sequence[Bucket], tail: int) -> None:
        """Take any memory that these buckets keep, in place of the last plan's. The first has the `tail`."""


class Reducer(Protocol):
    """A wrapper's own reduction, which runs during a backward pass."""

    def backward(self, roots: list[Tensor], seeds: list[Tensor]) -> list[int]:
        """Back-propagate and reduce every gradient. Returns the parameters that this rank never used."""

    def check(self, loss: Tensor) -> None:
        """Refuse a graph that it cannot reduce."""

    def covers(self, params: Sequence[Tensor]) -> bool: ...
    def probe(self, value: float) -> float:
        """What comes out when each rank sends `value` through."""


class Model(Protocol):
    """The model, and any wrapper that synchronises it."""

    link: Link | None
    sharded: bool
    """Whether each gradient is a shard, which the framework reduces during every backward pass."""
    world_size: int
    """How many processes the job has, whether or not `link` joins them."""

    def refusals(self, overlap: bool) -> Iterator[str]:
        """What accum cannot train in this framework's layouts."""

    def reducer(self) -> Reducer: ...
    def attach(self) -> None:
        """Take over the wrapper's synchronisation."""

    def detach(self) -> None: ...
    def no_sync(self) -> AbstractContextManager[Any] | None: ...
    def prepare(self) -> None:
        """Make sure that the next backward pass reduces only what it should."""

    def recover(self) -> None:
        """Undo what a backward pass that failed has left in the wrapper."""

    def updating(self) -> None:
        """Drop copies and casts of the weights, which are about to change."""

    def buffers(self) -> list[Tensor]:
        """The state besides parameters that replicas share."""

    def batch_norms(self) -> list[Any]: ...
    def has_sparse_layer(self) -> bool: ...


class Optimizers(Protocol):
    stepped: list[Any]
    """Those to step, out of any wrapper that would reduce again."""
    guarded: list[Any]
    """Those, and every wrapper or inner optimizer through which they can be stepped."""
    step_methods: tuple[str, ...]
    clear_methods: tuple[str, ...]

    def refusals(self, clips: bool, schedulers: Sequence[Any]) -> Iterator[str]: ...
    def before_step(self, optimizer: Any, check: Callable[[], object]) -> Callable[[], None] | None:
        """Have the framework's own hook call `check`, and return what removes it. None if there is none."""

    def params(self) -> list[list[Tensor]]:
        """Each stepped optimizer's parameters, frozen ones included."""

    def count_params(self) -> int: ...
    def rates(self) -> list[float]:
        """The rate of each parameter group."""

    def settings(self) -> list[Any]:
        """The values from which the rates come, which `configure` takes back."""

    def configure(self, settings: list[Any]) -> None: ...


class Scaler(Protocol):
    enabled: bool

    def scale(self) -> Unread: ...
    def update(self, overflow: bool) -> None: ...


class Backend(NamedTuple):
    name: str
    model: Model
    optimizers: Optimizers
    gradients: Gradients
    scalars: Scalars
    replay: Replay
    device: Device
    scaler: Callable[[Any], Scaler | None]
    """The adapter for the framework's GradScaler, or None for any other object."""

    def read(self, values: Sequence[Scalar]) -> list[float]:
        """Any mix of numbers and unread values, in at most one transfer."""
        found: list[Any] = list(values)
        if places := [i for i, value in enumerate(found) if type(value) not in NUMBERS]:
            for i, number in zip(places, self.scalars.read([found[i] for i in places]), strict=True):
                found[i] = number
        return found

    def add(self, a: Scalar, b: Scalar) -> Scalar:
        if isinstance(a, float) and isinstance(b, float):
            return a + b
        if isinstance(a, float) and not a:
            return b
        return a if isinstance(b, float) and not b else self.scalars.add(a, b)
