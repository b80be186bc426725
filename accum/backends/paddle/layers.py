"""What it takes to run a Paddle layer in pieces: `passes.recompute.Adapter`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.base import core, framework

from ...errors import UsageError
from ...patches import replaced

_ENGINE: Any = core.eager
_EPSILONS = {paddle.bfloat16: 2**-7, paddle.float16: 2**-10, paddle.float32: 2**-23, paddle.complex64: 2**-23}
# Since 3.3 the engine takes a path at which to dump the graph.
_NO_DUMP = [None] * ("dump_backward_graph_path" in inspect.signature(paddle.grad).parameters)


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def is_float(tensor: Tensor) -> bool:
    return paddle.is_floating_point(tensor) or paddle.is_complex(tensor)


def to_host(tensor: Tensor) -> NDArray[Any]:
    is_half = tensor.dtype in (paddle.float16, paddle.bfloat16)
    return (tensor.detach().cast("float32") if is_half else tensor).numpy()


def to_device(indices: NDArray[Any], like: Tensor) -> Tensor:
    """`paddle.to_tensor` passes keywords to this constructor, which in Paddle 3.3 leaks a list of them."""
    return _ENGINE.Tensor(indices.copy(order="C"), like.place)


def take(tensor: Tensor, rows: Tensor) -> Tensor:
    return paddle.gather(tensor, rows)


def copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if 0 not in tensor.shape else tensor


def equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and np.array_equal(to_host(first), to_host(second), equal_nan=True)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    tensor.set_value(values.detach())


def version(tensor: Tensor) -> object:
    return tensor.inplace_version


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


def epsilon(tensors: Sequence[Tensor]) -> float:
    dtypes = {t.dtype for t in tensors}
    if framework._dygraph_tracer()._amp_level != core.AmpLevel.O0:
        dtypes.add(paddle.bfloat16)
    if paddle.float32 in dtypes and any(t.place.is_gpu_place() for t in tensors):
        dtypes.add(paddle.float16)  # TF32 is the default, and has the digits of float16
    return max(_EPSILONS.get(dtype, 2**-52) for dtype in dtypes)


def is_tracked(tensor: Tensor) -> bool:
    return not tensor.stop_gradient and is_float(tensor)


def is_free_of(tensor: Tensor, weights: Sequence[Tensor]) -> bool:
    """It is never known, since Paddle does not free a graph whose nodes have been read."""
    return False


def is_tracking() -> bool:
    return paddle.is_grad_enabled()


def tracking() -> AbstractContextManager[Any]:
    return paddle.set_grad_enabled(True)


def derivatives(
    roots: list[Tensor], seeds: list[Tensor], leaves: list[Tensor], others: list[Tensor], tracked: bool
) -> list[Tensor | None]:
    """`paddle.grad` inside `paddle.grad` is a segmentation fault, and `backward` makes no graph.

    So this calls the engine under `paddle.grad` with no inputs. It then runs as `backward` does, but can make
    a graph. It also stores a gradient in every leaf. One with a graph would refer back to its leaf, in a
    cycle that nothing frees, so hooks hand each leaf zeros instead.
    """
    found: list[Tensor | None] = [None] * len(leaves)

    def keep(index: int | None, grad: Tensor) -> Tensor | None:
        if grad is None or not grad._is_initialized():
            return None
        if index is not None:
            found[index] = grad if tracked else grad.detach()
        return paddle.zeros_like(grad)

    hooks = [tensor.register_hook(partial(keep, index)) for index, tensor in enumerate(leaves)]
    hooks += [tensor.register_hook(partial(keep, None)) for tensor in others]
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
        if grad is None and not (tensor.is_leaf or tensor.name == _name_of_output(tensor)):
            return paddle.zeros_like(tensor)  # Paddle's own operations crash on None
        return grad


def _name_of_output(tensor: Tensor) -> str:
    """It marks an output of `attach`, until that is changed in place.

    Reading `grad_fn` would tell the same, but Paddle then never frees that node, nor the graph behind it.
    """
    return f"accum_sum_of_pieces_{tensor.inplace_version}"


def _token() -> Tensor:
    return paddle.zeros([1], "float32")


def attach(inputs: list[Tensor], outputs: list[Tensor], backward: Any) -> list[Tensor]:
    relay, tokens = _Relay(inputs, backward), []
    for index, tensor in enumerate(inputs):
        if is_tracked(tensor):
            token = _Step.apply(_token, partial(relay.deliver, index), tensor)
            tokens.append(_Step.apply(_token, partial(relay.ask, index), token))
    found = _Step.apply(lambda: tuple(outputs), relay.begin, paddle.concat(tokens).sum(keepdim=True))
    attached = [found] if is_tensor(found) else list(found)
    for tensor in attached:
        tensor.name = _name_of_output(tensor)
    return attached


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    if not paddle.in_dynamic_mode():
        raise UsageError("in_pieces cannot be part of a static graph. Call it outside paddle.jit.to_static.")
    return function


@contextmanager
def without_checkpoints() -> Iterator[None]:
    """Neither kind of `recompute` has a second derivative."""
    home: Any = sys.modules.get("paddle.distributed.fleet.recompute.recompute")
    with ExitStack() as undo:
        if home and "apply" not in vars(home.RecomputeFunction):  # or an outer layer has replaced it
            reentrant, other = home.RecomputeFunction, "_recompute_without_reentrant"
            undo.enter_context(
                replaced(reentrant, "apply", _plain_call(reentrant.forward, takes_context=True))
            )
            undo.enter_context(replaced(home, other, _plain_call(getattr(home, other))))
            undo.enter_context(replaced(home, "check_recompute_necessary", lambda _: None))
        yield


def _plain_call(original: Any, takes_context: bool = False) -> Callable[..., Any]:
    """A stand-in for what takes a function, some settings, and then that function's arguments."""
    named = original.__code__.co_argcount - takes_context
    return lambda *given, **keywords: given[0](*given[named:], **keywords)


def modules(layer: Any) -> list[Any]:
    return layer.sublayers(include_self=True)


def tables(module: Any) -> list[Any]:
    return [vars(module), module._buffers, module._sub_layers]


def mixes_rows(module: Any) -> bool:
    if isinstance(module, paddle.nn.BatchNorm):
        return not module._use_global_stats and (module.training or module._trainable_statistics)
    if isinstance(module, paddle.nn.layer.norm._BatchNormBase):
        return module.training if module._use_global_stats is None else not module._use_global_stats
    return False


def random_state(tensors: Sequence[Tensor]) -> Callable[[], None]:
    return partial(paddle.set_rng_state, paddle.get_rng_state())


def draw(tensors: Sequence[Tensor]) -> list[float]:
    return paddle.rand([2], "float32").tolist()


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
