"""What test_pretended_cuda.py runs on a pretended GPU of 8 MiB. It writes each case's failure, if any."""

import contextlib
import inspect
import io
import json
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from .pretended_cuda.device import DEVICE

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@contextlib.contextmanager
def costs(**expected):
    before = dict(vars(DEVICE.counts))
    yield
    assert {name: getattr(DEVICE.counts, name) - before[name] for name in expected} == expected


@case
def tensors_know_their_place():
    host, device = torch.ones(3), torch.ones(3, device="cuda")
    with torch.device("cuda"):
        by_default = torch.zeros(2)
    on_device = [device + 1, device[1:], host.cuda(), host.to(device), host.type_as(device), by_default]
    on_device += [torch.tensor([1.0], device=0), torch.nn.Linear(1, 1).cuda().weight, device.new_ones(1)]
    on_host = [host + 1, device.cpu(), torch.from_numpy(np.ones(1)), torch.as_tensor(device, device="cpu")]
    on_host.append(torch.LongTensor(np.arange(2)))
    assert {str(tensor.device) for tensor in on_device} == {"cuda:0"}
    assert {str(tensor.device) for tensor in on_host} == {"cpu"}


@case
def mixed_devices_fail():
    host, device = torch.ones(3), torch.ones(3, device="cuda")
    index = torch.tensor([0, 1])
    for mixed in (lambda: host + device, lambda: torch.cat([device, host]), lambda: host[index.cuda()]):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="to numpy"):
        np.asarray(device)
    assert (device[index] * torch.tensor(2.0)).tolist() == [2, 2]


@case
def mixed_devices_fail_in_a_backward_pass_and_in_a_thread():
    host, device = torch.ones(3), torch.ones(3, device="cuda", requires_grad=True)
    device.register_hook(lambda gradient: gradient * host)
    with pytest.raises(RuntimeError, match="same device"):
        device.sum().backward()
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="same device"):
        pool.submit(lambda: host.cuda() + host).result()


@case
def only_work_on_the_device_is_a_kernel():
    host, device = torch.ones(4), torch.ones(4, device="cuda")
    with costs(kernels=2, waits=0, uploads=0):
        (host * 2).sum().item()
        (device.view(2, 2).T * 2).sum()
        torch.empty(5, device="cuda")


@case
def reads_and_unknown_shapes_wait():
    device = torch.ones(4, device="cuda")
    for read in (device.cpu, device.tolist, device[0].item, device.nonzero, lambda: device[device > 0]):
        with costs(waits=1):
            read()
    with costs(waits=0):
        device[device > 0] = 2


@case
def only_a_pinned_copy_that_does_not_block_overlaps():
    pageable, pinned = torch.ones(4), torch.ones(4).pin_memory()
    assert pinned.is_pinned() and torch.empty(1, pin_memory=True).is_pinned() and not pageable.is_pinned()
    with costs(uploads=3, overlapped_uploads=0, waits=0):
        pageable.cuda(), pageable.to("cuda", non_blocking=True), pinned.cuda()
    with costs(uploads=2, overlapped_uploads=2, waits=0):
        pinned.to("cuda", non_blocking=True).copy_(pinned, non_blocking=True)


@case
def a_copy_to_the_host_that_does_not_block_needs_a_wait():
    with costs(waits=0):
        copy = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
        (event := torch.cuda.Event()).record()
    with pytest.raises(RuntimeError, match="may not have arrived"):
        copy.tolist()
    with costs(waits=1):
        event.synchronize()
        assert copy.tolist() == [1, 1]


@case
def a_loaders_batches_lie_on_the_host():
    for pin_memory in (False, True):
        (batch,) = torch.utils.data.DataLoader(torch.ones(2, 3), 2, num_workers=1, pin_memory=pin_memory)
        assert batch.is_cpu and batch.is_pinned() == pin_memory


@case
def a_file_is_loaded_where_it_is_asked_to():
    torch.save({"tensor": torch.ones(2)}, file := io.BytesIO())
    for place in ("cpu", "cuda"):
        assert torch.load(io.BytesIO(file.getvalue()), place)["tensor"].device.type == place


@case
def memory_runs_out_and_comes_back():
    def mebibytes(count):
        return torch.empty(count << 20, dtype=torch.uint8, device="cuda")

    before, held = torch.cuda.memory_allocated(), mebibytes(6)
    assert torch.cuda.memory_allocated() - before == held.numel()
    with pytest.raises(torch.OutOfMemoryError):
        mebibytes(3)
    del held
    mebibytes(3), torch.empty(20 << 20, dtype=torch.uint8)
    torch.cuda.set_per_process_memory_fraction(0.25)
    with pytest.raises(torch.OutOfMemoryError):
        mebibytes(3)
    torch.cuda.set_per_process_memory_fraction(1.0)


@case
def the_functions_of_cuda_keep_their_signatures():
    assert list(inspect.signature(torch.cuda.set_device).parameters) == ["device"]


def three_steps():
    weight = torch.ones(2, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    for step in range(3):
        (loss := (weight * 2).sum()).backward()
        if step == 2:
            loss.item()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    failures = dict.fromkeys(CASES)
    for name, function in CASES.items():
        try:
            function()
        except BaseException:  # pytest's failures are no `Exception`
            failures[name] = traceback.format_exc()
    three_steps()
    Path(sys.argv[2]).write_text(json.dumps(failures))
