"""The loops that are compared. Each is a function that runs one window on a model of its own."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import numpy as np

import accum

ACC_FREQ, BATCH, CLIP, RATE = 4, 8, 1e-3, 1e-6
SHAPES = {"tiny": (2, 16), "many": (100, 64), "wide": (8, 1024)}
Window = Callable[[], object]


def initial_weight(width: int) -> Any:
    """Orthogonal, so that gradients do not vanish into slow subnormal numbers a hundred layers down."""
    return np.roll(np.eye(width, dtype=np.float32), 1, axis=0)


class Suite:
    """What the two frameworks' contenders share."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.ranks, self.rank = 1, 0

    def model(self, depth: int, width: int) -> Any:
        raise NotImplementedError

    def optimizer(self, model: Any) -> Any:
        raise NotImplementedError

    def wrap(self, model: Any) -> Any:
        raise NotImplementedError

    def tensor(self, array: Any) -> Any:
        raise NotImplementedError

    def data(self, width: int, count: int = ACC_FREQ) -> list[tuple[Any, Any]]:
        rng = np.random.default_rng(self.rank)
        pairs = rng.normal(size=(ACC_FREQ, 2, BATCH, width)).astype(np.float32)
        return [(self.tensor(x), self.tensor(y)) for x, y in pairs] * (count // ACC_FREQ)

    def with_accum(self, depth: int, width: int, acc_freq: int = ACC_FREQ, **options: Any) -> Window:
        model, data, mse = self.wrap(self.model(depth, width)), self.data(width, acc_freq), self.mse
        acc = accum.Accumulator(model, self.optimizer(model), acc_freq, max_grad_norm=CLIP, **options)

        def window() -> object:
            for x, y in data:
                with acc.micro_step() as step:
                    step.backward(mse(model(x), y))
            return step.update

        vars(window)["acc"] = acc  # for the profile
        update: Any = window()
        assert update.applied and update.grad_norm > CLIP, "the clip must bite"
        return window

    mse: Any


class Torch(Suite):
    name = "torch"

    def __init__(self, device: str) -> None:
        import torch

        super().__init__(device)
        self.torch, self.dist, self.mse = torch, torch.distributed, torch.nn.functional.mse_loss
        self.version = torch.__version__
        torch.set_num_threads(1)
        self.ranks, self.rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
        if device == "cuda":
            torch.cuda.set_device(self.rank % torch.cuda.device_count())
        if self.ranks > 1:
            one_gpu_each = device == "cuda" and torch.cuda.device_count() >= self.ranks
            self.dist.init_process_group("nccl" if one_gpu_each else "gloo")

    def tensor(self, array: Any) -> Any:
        return self.torch.tensor(array, device=self.device)

    def model(self, depth: int, width: int) -> Any:
        nn = self.torch.nn
        layers = [nn.Linear(width, width, device=self.device) for _ in range(depth)]
        for layer in layers:
            layer.weight.data, layer.bias.data = self.tensor(initial_weight(width)), layer.bias.data * 0
        return nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())))

    def optimizer(self, model: Any) -> Any:
        return self.torch.optim.Adam(model.parameters(), RATE, fused=True)

    def wrap(self, model: Any) -> Any:
        return self.torch.nn.parallel.DistributedDataParallel(model) if self.ranks > 1 else model

    def synchronize(self) -> None:
        if self.device == "cuda":
            self.torch.cuda.synchronize()

    def floor(self, depth: int, width: int) -> Window:
        model, data, mse = self.model(depth, width), self.data(width), self.mse
        optimizer = self.optimizer(model)
        size = sum(p.numel() for p in model.parameters()) if self.ranks > 1 else 0
        flat = self.torch.zeros(size, device=self.device)

        def window() -> None:
            for x, y in data:
                mse(model(x), y).backward()
            if size:
                self.dist.all_reduce(flat)
            optimizer.step()
            optimizer.zero_grad()

        return window

    def by_hand(self, depth: int, width: int) -> Window:
        model, data, mse = self.wrap(self.model(depth, width)), self.data(width), self.mse
        optimizer, params = self.optimizer(model), list(model.parameters())
        no_sync = model.no_sync if self.ranks > 1 else contextlib.nullcontext

        def window() -> None:
            for i, (x, y) in enumerate(data, 1):
                with no_sync() if i < ACC_FREQ else contextlib.nullcontext():
                    (mse(model(x), y) / ACC_FREQ).backward()
            self.torch.nn.utils.clip_grad_norm_(params, CLIP, error_if_nonfinite=True)
            optimizer.step()
            optimizer.zero_grad()

        return window

    def with_accelerate(self, depth: int, width: int) -> Window:
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=self.device == "cpu", gradient_accumulation_steps=ACC_FREQ)
        model, data, mse = self.model(depth, width), self.data(width), self.mse
        model, optimizer = accelerator.prepare(model, self.optimizer(model))
        params = list(model.parameters())

        def window() -> None:
            for x, y in data:
                with accelerator.accumulate(model):
                    accelerator.backward(mse(model(x), y))
                    if (
                        accelerator.sync_gradients
                        and not accelerator.clip_grad_norm_(params, CLIP).isfinite()
                    ):
                        raise FloatingPointError
                    optimizer.step()
                    optimizer.zero_grad()

        return window

    def with_fabric(self, depth: int, width: int) -> Window:
        from lightning_fabric import Fabric

        fabric = Fabric(
            accelerator=self.device, devices=self.ranks, strategy="ddp" if self.ranks > 1 else "auto"
        )
        fabric.launch()
        model, data, mse = self.model(depth, width), self.data(width), self.mse
        model, optimizer = fabric.setup(model, self.optimizer(model))

        def window() -> None:
            for i, (x, y) in enumerate(data, 1):
                with fabric.no_backward_sync(model, enabled=i < ACC_FREQ):
                    fabric.backward(mse(model(x), y) / ACC_FREQ)
            fabric.clip_gradients(model, optimizer, max_norm=CLIP, error_if_nonfinite=True)
            optimizer.step()
            optimizer.zero_grad()

        return window

    def peers(self, depth: int, width: int) -> dict[str, Window]:
        found = {"accum, overlap": self.with_accum(depth, width, overlap=True)} if self.ranks > 1 else {}
        if self.device == "cuda" and self.torch.cuda.device_count() < self.ranks:
            return found  # both libraries insist on a GPU for each rank
        if importlib.util.find_spec("accelerate"):
            found["Accelerate"] = self.with_accelerate(depth, width)
        if importlib.util.find_spec("lightning_fabric"):
            found["Fabric"] = self.with_fabric(depth, width)
        return found


class Paddle(Suite):
    name = "paddle"

    def __init__(self, device: str) -> None:
        import paddle
        from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

        super().__init__(device)
        self.paddle, self.dist, self.mse = paddle, paddle.distributed, paddle.nn.functional.mse_loss
        self.version, self.fused = paddle.__version__, fused_allreduce_gradients
        paddle.set_device("gpu" if device == "cuda" else "cpu")
        self.ranks, self.rank = self.dist.get_world_size(), self.dist.get_rank()
        if self.ranks > 1:
            self.dist.init_parallel_env()

    def tensor(self, array: Any) -> Any:
        return self.paddle.to_tensor(array)

    def model(self, depth: int, width: int) -> Any:
        nn = self.paddle.nn
        layers = [nn.Linear(width, width) for _ in range(depth)]
        for layer in layers:
            layer.weight.set_value(initial_weight(width))
        return nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())))

    def optimizer(self, model: Any, clip: Any = None) -> Any:
        return self.paddle.optimizer.Adam(RATE, parameters=model.parameters(), grad_clip=clip)

    def wrap(self, model: Any) -> Any:
        return self.paddle.DataParallel(model) if self.ranks > 1 else model

    def synchronize(self) -> None:
        if self.device == "cuda":
            self.paddle.device.synchronize()

    def floor(self, depth: int, width: int) -> Window:
        model, data, mse = self.model(depth, width), self.data(width), self.mse
        optimizer = self.optimizer(model)
        size = sum(int(p.size) for p in model.parameters()) if self.ranks > 1 else 0
        flat = self.paddle.zeros([size])

        def window() -> None:
            for x, y in data:
                mse(model(x), y).backward()
            if size:
                self.dist.all_reduce(flat)
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)

        return window

    def by_hand(self, depth: int, width: int, clip: Any = None) -> Window:
        model, data, mse = self.wrap(self.model(depth, width)), self.data(width), self.mse
        optimizer, params = self.optimizer(model, clip), list(model.parameters())
        no_sync = model.no_sync if self.ranks > 1 else contextlib.nullcontext

        def window() -> None:
            for x, y in data:
                with no_sync():
                    (mse(model(x), y) / ACC_FREQ).backward()
            if self.ranks > 1:
                self.fused(params, None)
            if clip is None:
                self.paddle.nn.utils.clip_grad_norm_(params, CLIP, error_if_nonfinite=True)
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)

        return window

    def peers(self, depth: int, width: int) -> dict[str, Window]:
        return {"grad_clip": self.by_hand(depth, width, self.paddle.nn.ClipGradByGlobalNorm(CLIP))}


SUITES = {"torch": Torch, "paddle": Paddle}
