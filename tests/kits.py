"""One face on both frameworks, so that one suite tests both. Nothing here uses accum."""

import importlib.util

import numpy as np
import numpy.random  # Paddle 2.6 crashes the zlib that this loads, unless this comes first

INSTALLED = [name for name in ("torch", "paddle") if importlib.util.find_spec(name)]


class TorchKit:
    name = "torch"

    def __init__(self):
        import torch

        torch.set_num_threads(1)
        self.lib = torch
        self.nn = torch.nn
        self.base = torch.nn.Module
        self.no_grad = torch.no_grad
        self.save = torch.save
        self.seed = torch.manual_seed

    def tensor(self, value, dtype="float64"):
        return self.lib.tensor(np.asarray(value, np.float64)).to(getattr(self.lib, dtype))

    def param(self, value, dtype="float64"):
        return self.nn.Parameter(self.tensor(value, dtype))

    def cast(self, tensor, dtype):
        return tensor.to(getattr(self.lib, dtype))

    def numpy(self, tensor):
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return tensor.detach().double().numpy().copy()

    def freeze(self, tensor, frozen=True):
        tensor.requires_grad_(not frozen)

    def has_graph(self, tensor):
        return tensor.requires_grad

    def derivative(self, output, x):
        return self.lib.autograd.grad(output, x, create_graph=True)[0]

    def sgd(self, params, lr=1.0):
        return self.lib.optim.SGD(params, lr=lr), None

    def adamw(self, params, lr=0.05, schedule="exponential"):
        optimizer = self.lib.optim.AdamW(params, lr=lr, weight_decay=0.125, betas=(0.875, 0.9375))
        rates = self.lib.optim.lr_scheduler
        if schedule == "exponential":
            return optimizer, rates.ExponentialLR(optimizer, 0.75)
        return optimizer, rates.MultiStepLR(optimizer, [2, 4], 0.5) if schedule else None

    def rate(self, optimizer):
        return optimizer.param_groups[0]["lr"]

    def scale_grad(self, param, factor):
        param.grad.mul_(factor)

    def clear(self, owner, to_zero=False):
        owner.zero_grad(set_to_none=not to_zero)

    def load(self, path):
        return self.lib.load(path, weights_only=True)

    def restore(self, owner, state):
        owner.load_state_dict(state)

    def compile(self, model):
        return self.lib.compile(model, backend="aot_eager")

    def batch_norm(self, width):
        return self.nn.BatchNorm1d(width)

    def sparse_lookup(self, weight):
        return self.nn.functional.embedding(self.lib.tensor([0]), weight, sparse=True)

    def failing(self, tensor):
        """`tensor`, but back-propagating through it raises."""
        out = tensor * 1.0
        out.register_hook(lambda _: 1 / 0)
        return out

    def start_ranks(self):
        import datetime

        self.dist = self.lib.distributed
        self.dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
        self.rank, self.size = self.dist.get_rank(), self.dist.get_world_size()

    def wrap(self, model, **options):
        return self.nn.parallel.DistributedDataParallel(model, **options)


class PaddleKit:
    name = "paddle"

    def __init__(self):
        import paddle

        self.lib = paddle
        self.nn = paddle.nn
        self.base = paddle.nn.Layer
        self.no_grad = paddle.no_grad
        self.seed = paddle.seed

    def tensor(self, value, dtype="float64"):
        return self.cast(self.lib.to_tensor(np.asarray(value, np.float64)), dtype)

    def param(self, value, dtype="float64"):
        return self.lib.base.framework.EagerParamBase.from_tensor(self.tensor(value, dtype))

    def cast(self, tensor, dtype):
        return tensor if str(tensor.dtype) == f"paddle.{dtype}" else tensor.cast(dtype)

    def numpy(self, tensor):
        return np.array(self.cast(tensor.detach(), "float64").numpy())

    def freeze(self, tensor, frozen=True):
        tensor.stop_gradient = frozen

    def has_graph(self, tensor):
        return not tensor.stop_gradient

    def derivative(self, output, x):
        return self.lib.grad(output, x, create_graph=True)[0]

    def sgd(self, params, lr=1.0):
        return self.lib.optimizer.SGD(lr, parameters=list(params)), None

    def adamw(self, params, lr=0.05, schedule="exponential"):
        rates = self.lib.optimizer.lr
        scheduler = None
        if schedule:
            exponential = schedule == "exponential"
            scheduler = (
                rates.ExponentialDecay(lr, 0.75) if exponential else rates.MultiStepDecay(lr, [2, 4], 0.5)
            )
        optimizer = self.lib.optimizer.AdamW(
            scheduler or lr, parameters=list(params), weight_decay=0.125, beta1=0.875, beta2=0.9375
        )
        return optimizer, scheduler

    def rate(self, optimizer):
        return optimizer.get_lr()

    def scale_grad(self, param, factor):
        with self.no_grad():
            param.grad.scale_(factor)

    def clear(self, owner, to_zero=False):
        if not isinstance(owner, self.base):
            owner.clear_grad(set_to_zero=to_zero)
        elif to_zero:
            owner.clear_gradients()
        else:
            for param in owner.parameters():
                param.clear_gradient(False)

    def save(self, value, path):
        self.lib.save(value, str(path))

    def load(self, path):
        return self.lib.load(str(path))

    def restore(self, owner, state):
        owner.set_state_dict(state)

    def compile(self, model):
        return self.lib.jit.to_static(model, full_graph=True)

    def batch_norm(self, width):
        return self.nn.BatchNorm1D(width)

    def sparse_lookup(self, weight):
        return self.nn.functional.embedding(self.lib.to_tensor([0]), weight, sparse=True)

    failing = TorchKit.failing

    def start_ranks(self, fleet=False):
        self.dist = self.lib.distributed
        if fleet:
            from paddle.distributed import fleet

            fleet.init(is_collective=True)
        else:
            self.dist.init_parallel_env()
        self.rank, self.size = self.dist.get_rank(), self.dist.get_world_size()

    def wrap(self, model, process_group=None):
        return self.lib.DataParallel(model, group=process_group)


def make(name):
    return {"torch": TorchKit, "paddle": PaddleKit}[name]()
