"""accum's window with each private fast path put out of use, to show what that path is worth."""

from __future__ import annotations

import importlib
from types import SimpleNamespace
from typing import Any

from loops.contenders import Window


def _swapping(window: Window, modules: list[str], name: str, value: Any) -> Window:
    owners = [vars(importlib.import_module(f"accum.backends.{module}")) for module in modules]
    real = owners[0][name]

    def swapped() -> None:
        for owner in owners:
            owner[name] = value
        window()
        for owner in owners:
            owner[name] = real

    return swapped


def _torch(suite: Any, size: tuple[int, int]) -> dict[str, Window]:
    def backward(roots: Any, seeds: Any, keep_graph: bool, *_: Any, **__: Any) -> None:
        suite.torch.autograd.backward(roots, seeds, keep_graph)

    public = _swapping(suite.with_accum(*size), ["torch.gradients"], "_RUN", backward)
    return {"_engine_run_backward": public}


def _paddle(suite: Any, size: tuple[int, int]) -> dict[str, Window]:
    paddle, slow = suite.paddle, suite.with_accum(*size)
    public = {
        name: getattr(paddle, name)
        for name in ("cast", "concat", "stack", "dot", "subtract", "reshape", "assign")
    }
    ops = SimpleNamespace(
        **public,
        add_=paddle.Tensor.add_,
        scale_=paddle.Tensor.scale_,
        sum=lambda x, _, dtype, keep: paddle.sum(x, dtype=dtype),
        squared_l2_norm=lambda x: (x * x).sum().reshape([1]),
    )
    if suite.ranks == 1:
        modules = [f"paddle.{name}" for name in ("scalars", "arithmetic", "gradients")]
        return {"_C_ops": _swapping(slow, modules, "ops", ops)}

    def through_parameters(tensors: list[Any], done: Any = None) -> None:
        params = [paddle.create_parameter(t.shape, t.dtype, default_initializer=zeros) for t in tensors]
        for param, tensor in zip(params, tensors, strict=True):
            param.grad = tensor
        suite.fused(params, None)
        for index, (param, tensor) in enumerate(zip(params, tensors, strict=True)):
            paddle.assign(param.grad.detach(), tensor)
            (done or int)(index)

    zeros = paddle.nn.initializer.Constant(0.0)
    slow.acc._backend.model.link.allreduce = through_parameters

    def concatenate(tensors: list[Any]) -> Any:
        """`unpack` copies the result back."""
        return paddle.concat([tensor.reshape([-1]) for tensor in tensors])

    copying = _swapping(suite.with_accum(*size), ["paddle.link"], "_coalesce", concatenate)
    return {"the stand-in parameter": slow, "coalesce_tensor": copying}


def windows(suite: Any, size: tuple[int, int]) -> dict[str, Window]:
    return {"accum": suite.with_accum(*size), **(_torch if suite.name == "torch" else _paddle)(suite, size)}
