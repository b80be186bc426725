"""Where each tensor lies, and what each call on tensors would do on a GPU.

The marks are kept on storages, so that views share them. `Calls` sees the program's calls from Python, and
decides where their results lie. `Operations` sees the operations below those calls, and also those of
backward passes and of TorchScript. It counts the kernels and the memory.
"""

import contextlib
import threading
from types import SimpleNamespace

import torch
import torch.utils._device
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .device import DEVICE

GPU, CPU = torch.device("cuda:0"), torch.device("cpu")
unobserved = torch._C.DisableTorchFunction


class _ThisThread(threading.local):
    on_host = None
    """Whether the call that is running works on the host. It is None between calls."""


_CALL = _ThisThread()


@contextlib.contextmanager
def running(on_host):
    before, _CALL.on_host = _CALL.on_host, on_host
    try:
        yield
    finally:
        _CALL.on_host = before


def _tensors_in(*values):
    return list(_walk(values))


def _walk(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _walk(part)


def _storage(tensor):
    """Sparse tensors and those of `torch.func` have none, and get an object that keeps no mark."""
    with unobserved():
        has_one = torch._C._has_storage(tensor) and not tensor.is_meta
        return tensor.untyped_storage() if has_one else SimpleNamespace(is_shared=lambda: False)


def _on_host(tensor):
    """What another process has sent lies in shared memory, and so on the host."""
    storage = _storage(tensor)
    return storage.on_host if hasattr(storage, "on_host") else storage.is_shared()


def _is_pinned(tensor):
    return getattr(_storage(tensor), "pinned", False)


def settle(storage, on_host):
    """Says where a storage lies, unless that is known."""
    if isinstance(storage, torch.UntypedStorage) and not hasattr(storage, "on_host"):
        if not on_host and not storage.is_shared():
            DEVICE.allocate(storage)
        storage.on_host = on_host or storage.is_shared()
    return storage


def on_the_host(value, pinned=False):
    for tensor in _tensors_in(value):
        storage = settle(_storage(tensor), on_host=True)
        storage.pinned = pinned or getattr(storage, "pinned", False)
    return value


def is_gpu(place):
    return isinstance(place, int) or torch.device(place).type == "cuda"


def _check_arrival(tensor):
    if getattr(_storage(tensor), "in_flight_at", None) == DEVICE.times_idle:
        raise RuntimeError(
            "This tensor is a non-blocking copy from the GPU, and may not have arrived. Synchronize first."
        )


def _count_crossing(source, target, non_blocking):
    """For a copy between the host and the device."""
    if _on_host(source):
        DEVICE.upload(overlapped=non_blocking and _is_pinned(source))
    elif non_blocking and _is_pinned(target):
        _storage(target).in_flight_at = DEVICE.times_idle
    else:
        DEVICE.wait()


def _moved(tensor, to_host, dtype=None, non_blocking=False, copy=False, **layout):
    crosses = _on_host(tensor) != to_host
    with running(to_host):
        result = tensor.to(dtype or tensor.dtype, copy=copy or crosses, **layout)
    if to_host:
        on_the_host(result, pinned=crosses and non_blocking)
    if crosses:
        _count_crossing(tensor, result, non_blocking)
    return result


def _to(tensor, *args, copy=False, **kwargs):
    if like := _tensors_in(args, kwargs):
        non_blocking = kwargs.get("non_blocking", any(arg is True for arg in args))
        return _moved(tensor, _on_host(like[0]), like[0].dtype, non_blocking, copy)
    place, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if tensor.is_meta or (place is not None and place.type == "meta"):
        return tensor.to(*args, copy=copy, **kwargs)
    to_host = _on_host(tensor) if place is None else not is_gpu(place)
    return _moved(tensor, to_host, dtype, non_blocking, copy, memory_format=memory_format)


def _copy(target, source, non_blocking=False):
    with running(_on_host(target)):
        target.copy_(source)
    if isinstance(source, Tensor) and _on_host(source) != _on_host(target):
        _count_crossing(source, target, non_blocking)
    return target


def _pin(tensor, device=None):
    if not _on_host(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    with running(on_host=True):
        return tensor if _is_pinned(tensor) else on_the_host(tensor.clone(), pinned=True)


def _numpy(tensor, *, force=False):
    if not _on_host(tensor) and not force:
        raise TypeError(
            "can't convert cuda:0 device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    _check_arrival(tensor)
    with running(on_host=True):
        return _moved(tensor, to_host=True).numpy(force=force)


def _array(tensor, dtype=None):
    return _numpy(tensor) if dtype is None else _numpy(tensor).astype(dtype, copy=False)


_REPLACED = {
    Tensor.to: _to,
    Tensor.cpu: lambda tensor, **layout: _moved(tensor, True, **layout),
    Tensor.cuda: lambda tensor, device=None, non_blocking=False: _moved(tensor, False, None, non_blocking),
    Tensor.type_as: lambda tensor, other: _moved(tensor, _on_host(other), other.dtype),
    Tensor.copy_: _copy,
    Tensor.pin_memory: _pin,
    Tensor.is_pinned: lambda tensor, device=None: _is_pinned(tensor),
    Tensor.record_stream: lambda tensor, stream: None,
    Tensor.numpy: _numpy,
    Tensor.__array__: _array,
}
# The answers on the device, and on the host.
_ANSWERS = {
    Tensor.device.__get__: (GPU, CPU),
    Tensor.is_cuda.__get__: (True, False),
    Tensor.is_cpu.__get__: (False, True),
    Tensor.get_device: (0, -1),
}
_READS = {Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__index__}
_READS |= {Tensor.__format__, Tensor.__repr__, Tensor.__contains__, torch.is_nonzero, torch.allclose}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}
_AUTOGRAD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_MAY_MIX = {Tensor.data.__set__, torch._has_compatible_shallow_copy_type, torch._foreach_copy_}
_MAY_MIX |= {Tensor.view_as, Tensor.expand_as, Tensor.reshape_as, *_AUTOGRAD}


def _check_devices(function, args, given):
    """A scalar on the host may meet the device's tensors. So may an index into one, which is uploaded."""
    strays = [tensor for tensor in given if _on_host(tensor) and tensor.dim()]
    if function in (Tensor.__getitem__, Tensor.__setitem__) and not _on_host(args[0]):
        for _ in strays:
            DEVICE.upload()
        indices = _tensors_in(args[1])
        plain_slice = function is Tensor.__setitem__ and not indices  # which is a copy
        strays = [t for t in strays if not plain_slice and not any(t is index for index in indices)]
    if strays:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! "
            f"(in {getattr(function, '__name__', function)})"
        )


def _from_data(function, args, kwargs, place):
    """For `torch.tensor` and its like, when they are given a device."""
    (source,) = args[:1] or [kwargs[name] for name in ("data", "obj") if name in kwargs]
    if isinstance(source, Tensor):
        copy = function is torch.tensor or bool(kwargs.get("copy"))
        source = source.detach() if function is torch.tensor else source
        result = _moved(source, not is_gpu(place), kwargs.get("dtype"), copy=copy)
    else:
        with running(on_host=True):
            result = _moved(on_the_host(function(*args, **kwargs)).detach(), not is_gpu(place))
    return result.requires_grad_() if kwargs.get("requires_grad") else result


class Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in _REPLACED:
            return _REPLACED[function](*args, **kwargs)
        if function in _ANSWERS and not args[0].is_meta:
            return _ANSWERS[function][_on_host(args[0])]
        if function.__name__ == "__get__":  # a property, such as `shape` or `grad`
            return function(*args)
        given = args[:1] if function is Tensor.__deepcopy__ else _tensors_in(args, kwargs)
        sides = set(map(_on_host, given))
        if len(sides) == 2 and function not in _MAY_MIX:
            _check_devices(function, args, given)
        if function in _READS and False in sides:
            DEVICE.wait()
        elif function in _READS:
            _check_arrival(args[0])

        place, pinned = kwargs.get("device"), kwargs.pop("pin_memory", False)
        if place is None and function in torch.utils._device._device_constructors():
            place = torch.utils._device.CURRENT_DEVICE  # that of `with torch.device(...)`
        if place is not None and is_gpu(place):
            kwargs["device"] = CPU
        if place is not None and function in _FROM_DATA and str(place) != "meta" and not pinned:
            return _from_data(function, args, kwargs, place)
        on_host = False not in sides if place is None else not is_gpu(place)
        with running(on_host):
            result = function(*args, **kwargs)
        return on_the_host(result, pinned) if on_host else result


_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "_record_function", "set_")
# The host must learn how large their results are, or what they are.
_WAITING = {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount", "equal"}


def _makes_the_host_wait(name, args, kwargs):
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        masks = [index for index in _tensors_in(args[1]) if index.dtype == torch.bool]
        is_a_fill = name != "index" and len(_tensors_in(args[1])) == 1 and args[2].numel() == 1
        return bool(masks) and not is_a_fill
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _WAITING


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with unobserved():
            result = operation(*args, **kwargs)
            name = operation.overloadpacket.__name__
            if name == "lift_fresh" and not hasattr(_storage(result), "on_host") and _CALL.on_host is None:
                # `torch.from_numpy`, `torch.LongTensor` and their like are no calls that `Calls` sees.
                return on_the_host(result)
            if _CALL.on_host or operation.is_view:
                return result
            if _makes_the_host_wait(name, args, kwargs):
                DEVICE.wait()
            DEVICE.counts.kernels += not name.startswith(_NO_KERNEL)
            for tensor in _tensors_in(result):
                settle(_storage(tensor), on_host=False)
            return result


@contextlib.contextmanager
def pretending():
    """For the thread that enters it."""
    with Calls(), Operations():
        yield
