"""What it takes to run a PyTorch layer in pieces: `passes.recompute.Adapter`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from ...patches import replaced
from .copies import upload

_HALVES = (torch.float16, torch.bfloat16)


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def to_host(tensor: Tensor) -> NDArray[Any]:
    return (tensor.float() if tensor.dtype in _HALVES else tensor).numpy(force=True)


def to_device(indices: NDArray[Any], like: Tensor) -> Tensor:
    return upload(torch.from_numpy(indices).contiguous(), like.device)


def take(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.index_select(0, rows.to(tensor.device))


def copy(tensor: Tensor) -> Tensor:
    return tensor.clone()


def equal(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    first, second = first.to_dense(), second.to_dense()
    return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    tensor.data.copy_(values.detach())


def version(tensor: Tensor) -> object:
    return object() if tensor.is_inference() else tensor._version  # the first kind keeps no count


def leaf(tensor: Tensor, tracked: bool) -> Tensor:
    """It is a parameter, because a layer may assign it back to itself, as MACE's LoRA does."""
    return torch.nn.Parameter(tensor.detach(), tracked)


def zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_zeros(shape, dtype=torch.float32 if like.dtype in _HALVES else like.dtype)


def add(total: Tensor, rows: Tensor | None, part: Tensor) -> None:
    if rows is None:
        total.add_(part)
    else:
        total.index_add_(0, rows.to(total.device), part.to(total.dtype))


def cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor.to(dtype)


def epsilon(tensors: Sequence[Tensor]) -> float:
    kinds = {t.device.type for t in tensors}
    dtypes = {t.dtype for t in tensors if is_float(t)}
    dtypes |= {torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    if "cuda" in kinds and torch.float32 in dtypes:  # TF32 may be in use, and has the digits of float16
        dtypes.add(torch.float16)
    return max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)


def is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad


def is_free_of(tensor: Tensor, weights: Sequence[Tensor]) -> bool:
    waiting, seen, own = [tensor.grad_fn], set(), set(map(id, weights))  # TorchScript's are plain tensors
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        source = getattr(node, "variable", None)
        if id(source) in own or isinstance(source, torch.nn.Parameter):
            return False
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
    return tensor.grad_fn is not None


def is_tracking() -> bool:
    return torch.is_grad_enabled()


def tracking() -> AbstractContextManager[Any]:
    return torch.enable_grad()


def derivatives(
    roots: list[Tensor], seeds: list[Tensor], leaves: list[Tensor], others: list[Tensor], tracked: bool
) -> list[Tensor | None]:
    return list(torch.autograd.grad(roots, leaves, seeds, create_graph=tracked, allow_unused=True))


class _Pieces(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], backward: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.rule = backward
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        # `needs_input_grad` would have the forces' pass compute the parameters' gradients too.
        asked = [n is not None and torch._C._will_engine_execute_node(n) for n, _ in ctx.next_functions]
        return None, None, *ctx.rule(list(ctx.saved_tensors), list(seeds), asked)


def attach(inputs: list[Tensor], outputs: list[Tensor], backward: Any) -> list[Tensor]:
    # The engine does not say whether it wants a leaf, but it says so of a view of one.
    views = [t.view_as(t) if t.requires_grad and t.is_leaf else t for t in inputs]
    return list(_Pieces.apply(outputs, backward, *views))


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def without_checkpoints() -> AbstractContextManager[Any]:
    """The reentrant kind refuses `torch.autograd.grad`. The other kind works as it is."""
    if "apply" in vars(CheckpointFunction):  # an outer layer, or another thread, has replaced it
        return nullcontext()
    return replaced(CheckpointFunction, "apply", lambda function, _, *given: function(*given))


def modules(layer: Any) -> list[Any]:
    return list(layer.modules())


def tables(module: Any) -> list[Any]:
    return [vars(module), module._buffers, module._modules]


def mixes_rows(module: Any) -> bool:
    is_norm = isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
    return is_norm and (module.training or module.running_mean is None)


def random_state(tensors: Sequence[Tensor]) -> Callable[[], None]:
    on_cpu, devices = torch.get_rng_state(), {t.device for t in tensors if t.device.type != "cpu"}
    others = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}

    def restore() -> None:
        torch.set_rng_state(on_cpu)
        for device, state in others.items():
            torch.get_device_module(device).set_rng_state(state, device)

    return restore


def draw(tensors: Sequence[Tensor]) -> list[float]:
    devices = sorted({"cpu", *(str(t.device) for t in tensors)})
    return [value for device in devices for value in torch.rand(2, device=device).tolist()]


def autocast_state(tensors: Sequence[Tensor]) -> Callable[[], AbstractContextManager[Any]]:
    kinds = {t.device.type for t in tensors}
    states = [(k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds]

    @contextmanager
    def again() -> Iterator[None]:
        with ExitStack() as stack:
            for kind, dtype, enabled in states:
                if enabled or torch.is_autocast_enabled(kind):  # the cache would keep every piece's casts
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield

    return again
