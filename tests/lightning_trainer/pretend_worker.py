"""One of two ranks, which train on the pretend device and save what came of it."""

import os
import sys
from unittest import mock

import torch
from gpu import pretend
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch.utils._pytree import tree_leaves

from lightning_trainer import potentials
from lightning_trainer.problem import Net, SaveAfter, accumulated, shard


class Pretend(CPUAccelerator):
    def setup_device(self, device):
        assert device == pretend.DEVICE

    @staticmethod
    def get_parallel_devices(devices):
        return [pretend.DEVICE] * devices


class Bare(DDPStrategy):
    """DDP's reducer cannot run on this device, and accum does not need it."""

    def configure_ddp(self):
        pass

    def determine_ddp_device_ids(self):
        return None


class OnHost(TorchCheckpointIO):
    """Lightning loads every tensor to the CPU, which `map_location` cannot do for this device's."""

    def save_checkpoint(self, checkpoint, *args, **keywords):
        super().save_checkpoint(move_data_to_device(checkpoint, "cpu"), *args, **keywords)


gathered = []
"""The devices of all tensors that were sent inside objects."""


def gather(found, value, group=None, stock=torch.distributed.all_gather_object):
    gathered.extend(leaf.device.type for leaf in tree_leaves(value) if torch.is_tensor(leaf))
    stock(found, value, group)


def tensor(data, device=None, stock=torch.tensor, **keywords):
    """PyTorch's own bypasses the dispatch on which the pretend device rests."""
    return stock(data, **keywords).to(device)


def devices():
    return {"accelerator": Pretend(), "devices": 2, "strategy": Bare(process_group_backend="gloo")}


def run(returns, **flags):
    return accumulated(Net(returns), shard(rank), plugins=OnHost(), **devices(), **flags).weights().cpu()


if __name__ == "__main__":
    rank, results = int(os.environ["RANK"]), {}
    torch.distributed.init_process_group("gloo")
    with (
        pretend.active(),
        mock.patch.object(torch.distributed, "all_gather_object", gather),
        mock.patch.object(torch, "tensor", tensor),
    ):
        for returns in ("loss", "terms"):
            run(returns, callbacks=[SaveAfter(16)], max_epochs=2)
            results[returns] = run(returns, ckpt_path="saved.ckpt")
        config = potentials.module_config("allegro", "no means")
        module = potentials.accumulated(sys.argv[1], config, settings={"max_atoms": 7}, **devices())
        results["allegro"] = move_data_to_device(potentials.outcome(module), "cpu")
    torch.save({**results, "gathered": gathered}, f"rank{rank}.pt")
