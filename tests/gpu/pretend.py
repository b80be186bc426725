"""A pretend accelerator with real values. Importing this registers it, so it needs a process of its own.

Its tensors wrap CPU tensors. Like a GPU under NCCL, it rejects operations on mixed devices and collectives
on CPU tensors. It notes each time that accum makes the host wait for it.
"""

import contextlib
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
DEVICE = torch.device("pretend:0")
torch.pretend.get_rng_state = lambda device=None: torch.get_rng_state()
torch.pretend.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
torch.autograd.set_multithreading_enabled(False)

waits = []
"""Where accum read from the device, or copied to it and waited."""
_aten = torch.ops.aten


def _note():
    """Blames the innermost frame outside PyTorch and this file, if that is accum's."""
    frame = sys._getframe()
    while frame.f_globals["__name__"].split(".")[0] == "torch" or frame.f_globals is globals():
        frame = frame.f_back
    if frame.f_globals["__name__"].startswith("accum."):
        waits.append(f"{frame.f_globals['__name__']}:{frame.f_code.co_name}")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        self.host = values
        return self

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.host})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


def _run(function, args, kwargs):
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    here = [t for t in tensors if isinstance(t, OnDevice)]
    on_cpu = [t for t in tensors if not isinstance(t, OnDevice)]
    collective, target = function.namespace == "c10d", kwargs.get("device")
    if collective and on_cpu:
        raise RuntimeError("No backend type associated with device type cpu")
    ends_here = bool(here) if target is None else target.type == DEVICE.type
    if not here and not ends_here:
        return function(*args, **kwargs)
    if function is _aten._local_scalar_dense.default:
        _note()
    elif function is _aten._to_copy.default:
        if ends_here != bool(here) and not (ends_here and kwargs.get("non_blocking")):
            _note()
    elif function is _aten.copy_.default:
        if on_cpu:
            _note()
    elif any(t.ndim for t in on_cpu) and here and function is not _aten.index.Tensor:
        raise RuntimeError(f"{function}: expected all tensors to be on the same device")
    given = {id(t.host): t for t in here} | {id(t): t for t in on_cpu}
    args, kwargs = tree_map(lambda t: t.host if isinstance(t, OnDevice) else t, (args, kwargs))
    result = function(*args, **({**kwargs, "device": "cpu"} if ends_here and target else kwargs))
    in_place = function._schema.is_mutable or collective

    def wrap(value):
        if in_place and id(value) in given:
            return given[id(value)]
        return OnDevice(value) if ends_here and isinstance(value, torch.Tensor) else value

    return tree_map(wrap, result)


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


@contextlib.contextmanager
def active():
    """In it, every process group says that it carries this device alone."""
    with mock.patch.object(dist.ProcessGroup, "_device_types", [torch.device(DEVICE.type)]), _Mode():
        yield
