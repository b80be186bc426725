"""What it takes to run a Paddle layer in pieces: `passes.recompute.Adapter`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.base import core, framework

from ...errors import UsageError

_ENGINE: Any = core.eager
_NORMS = (paddle.nn.layer.norm._BatchNormBase, paddle.nn.BatchNorm)
# Since 3.3 the engine takes a path at which to dump the graph.
_NO_DUMP = [None] * ("dump_backward_graph_path" in inspect.signature(paddle.grad).parameters)


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def is_float(tensor: Tensor) -> bool:
    return paddle.is_floating_point(tensor) or paddle.is_complex(tensor)


def to_host(tensor: Tensor) -> NDArray[Any]:
    return tensor.numpy()


def to_device(indices: NDArray[Any], like: Tensor) -> Tensor:
    return paddle.to_tensor(indices.copy(order="C"), place=like.place)


def take(tensor: Tensor, rows: Tensor) -> Tensor:
    return paddle.gather(tensor, rows)


def copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if 0 not in tensor.shape else tensor


def leaf(tensor: Tensor, tracked: bool) -> Tensor:
    found = tensor.detach()
    found.stop_gradient = not tracked
    return found


def zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    wider = {paddle.float16: paddle.float32, paddle.bfloat16: paddle.float32, paddle.bool: paddle.int32}
    return paddle.zeros(shape, wider.get(like.dtype, like.dtype))


def add(total: Tensor, rows: Tensor | None, part: Tensor) -> None:
    part = cast(part, total.dtype)
    if rows is None:
        total.add_(part)
    else:
        paddle.index_add_(total, rows, 0, part)


def cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.cast(dtype)


def is_tracked(tensor: Tensor) -> bool:
    return not tensor.stop_gradient and is_float(tensor)


def is_tracking() -> bool:
    return paddle.is_grad_enabled()


def tracking() -> AbstractContextManager[Any]:
    return paddle.set_grad_enabled(True)


def derivatives(
    roots: list[Tensor], seeds: list[Tensor], leaves: list[Tensor], tracked: bool
) -> list[Tensor | None]:
    """`paddle.grad` inside `paddle.grad` is a segmentation fault, and `backward` makes no graph.

    Given no inputs, the engine under the first runs as the second does, and makes one.
    """
    found: list[Tensor | None] = [None] * len(leaves)

    def keep(index: int, grad: Tensor) -> Tensor | None:
        if grad is None or not grad._is_initialized():
            return None
        found[index] = grad if tracked else grad.detach()
        return paddle.zeros_like(grad)  # what the leaf is given may be added to in place

    hooks = [tensor.register_hook(partial(keep, index)) for index, tensor in enumerate(leaves)]
    roots = [root.clone() for root in roots]  # they may be leaves, or one tensor twice
    with paddle.set_grad_enabled(tracked):
        _ENGINE.run_partial_grad(roots, [], seeds, tracked, tracked, True, True, [], *_NO_DUMP)
    for hook in hooks:
        hook.remove()
    return found


class _Step(paddle.autograd.PyLayer):  # type: ignore[misc]
    """A node with one input, whose outputs and backward pass are given."""

    @staticmethod
    def forward(ctx: Any, outputs: Callable[[], Any], backward: Callable[..., Any], _: Tensor) -> Any:
        ctx.rule = backward
        ctx.set_materialize_grads(False)
        return outputs()

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Tensor | None:
        return ctx.rule(*seeds)


class _Relay:
    """`paddle.grad` does not tell a node which inputs it wants, and refuses a gradient for any other.

    So each input has two nodes of its own, which run only if it is wanted. The engine goes breadth first, so
    every `ask` comes before the first `deliver`.
    """

    def __init__(self, inputs: list[Tensor], backward: Any) -> None:
        self._inputs, self._backward = inputs, backward
        self._versions = [tensor.inplace_version for tensor in inputs]
        self._seeds: list[Tensor | None] = []
        self._asked: list[bool] = []
        self._grads: dict[int, Tensor | None] = {}

    def begin(self, *seeds: Tensor | None) -> Tensor:
        if [tensor.inplace_version for tensor in self._inputs] != self._versions:
            raise UsageError("An input of in_pieces was changed in place before the backward pass.")
        self._seeds, self._asked = list(seeds), [False] * len(self._inputs)
        return _token()

    def ask(self, index: int, token: Tensor) -> Tensor:
        self._asked[index] = True
        return _token()

    def deliver(self, index: int, token: Tensor) -> Tensor | None:
        if self._seeds:
            seeds, self._seeds = self._seeds, []  # their graph may hold this object
            grads = self._backward(self._inputs, seeds, self._asked)
            self._grads = {i: grad for i, grad in enumerate(grads) if self._asked[i]}
        tensor, grad = self._inputs[index], self._grads.pop(index)
        if grad is None and not (tensor.is_leaf or _Step.__name__ in tensor.grad_fn.name()):
            return paddle.zeros_like(tensor)  # Paddle's own operations crash on None
        return grad


def _token() -> Tensor:
    return paddle.zeros([1], "float32")


def attach(inputs: list[Tensor], outputs: list[Tensor], backward: Any) -> list[Tensor]:
    relay, tokens = _Relay(inputs, backward), []
    for index, tensor in enumerate(inputs):
        if is_tracked(tensor):
            token = _Step.apply(_token, partial(relay.deliver, index), tensor)
            tokens.append(_Step.apply(_token, partial(relay.ask, index), token))
    found = _Step.apply(lambda: tuple(outputs), relay.begin, paddle.concat(tokens).sum(keepdim=True))
    return [found] if is_tensor(found) else list(found)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    if not paddle.in_dynamic_mode():
        raise UsageError("in_pieces cannot be part of a static graph. Call it outside paddle.jit.to_static.")
    return function


def modules(layer: Any) -> list[Any]:
    return layer.sublayers(include_self=True)


def mixes_rows(module: Any) -> bool:
    return isinstance(module, _NORMS) and module.training and not module._use_global_stats


def versions(module: Any) -> list[int]:
    return [b.inplace_version for b in module._buffers.values() if b is not None and b._is_initialized()]


def random_state(tensors: Sequence[Tensor]) -> Callable[[], None]:
    return partial(paddle.set_rng_state, paddle.get_rng_state())


def autocast_state(tensors: Sequence[Tensor]) -> Callable[[], AbstractContextManager[Any]]:
    tracer = framework._dygraph_tracer()

    def get() -> tuple[Any, ...]:
        return tracer._amp_level, tracer._amp_dtype, tracer._use_promote, tracer._get_amp_op_list()

    def put(state: tuple[Any, ...]) -> None:
        tracer._amp_level, tracer._amp_dtype, tracer._use_promote, lists = state
        tracer._set_amp_op_list(*lists)

    then = get()

    @contextmanager
    def again() -> Iterator[None]:
        now = get()
        put(then)
        try:
            yield
        finally:
            put(now)

    return again
