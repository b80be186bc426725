"""Replaces `torch.cuda`, and the other parts of PyTorch that would reach for a real GPU, for good."""

import contextlib
import functools
import threading
import time
from types import SimpleNamespace

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from . import tensors
from .device import DEVICE

_NAME = "a pretended GPU"
_CONSTANT = {
    "is_available": True,
    "is_initialized": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": _NAME,
    "get_device_capability": (7, 0),
    "is_current_stream_capturing": False,
    "_is_in_bad_fork": False,
    "get_rng_state_all": [],
}
_IGNORED = ["init", "_lazy_init", "set_device", "empty_cache", "manual_seed", "manual_seed_all"]
_IGNORED += ["set_rng_state", "set_rng_state_all", "set_stream", "set_sync_debug_mode"]


class Event:
    """The work before it is always done, so only waiting for it costs anything."""

    def __init__(self, *_, **__):
        self.record()

    def record(self, stream=None):
        self._time = time.perf_counter()

    def wait(self, stream=None):
        """A stream waits here, and the host does not."""

    def query(self):
        DEVICE.times_idle += 1
        return True

    def synchronize(self):
        DEVICE.wait()

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


class Stream(contextlib.nullcontext):
    device, query, synchronize = tensors.GPU, Event.query, Event.synchronize

    def __init__(self, *_, **__):
        super().__init__(self)

    def wait_stream(self, other):
        """The host does not wait for this."""

    wait_event = wait_stream

    def record_event(self, event=None):
        return event or Event()


def _replace_cuda():
    answers = {name: lambda value=value: value for name, value in _CONSTANT.items()}
    answers |= dict.fromkeys(_IGNORED, lambda: None)
    answers |= dict.fromkeys(("memory_allocated", "memory_reserved"), lambda: DEVICE.held)
    answers |= dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda: DEVICE.peak_since_reset)
    answers |= dict.fromkeys(("current_stream", "default_stream", "stream"), Stream)
    answers |= {
        "synchronize": DEVICE.wait,
        "reset_peak_memory_stats": DEVICE.reset_peak,
        "mem_get_info": lambda: (DEVICE.capacity - DEVICE.held, DEVICE.capacity),
        "get_per_process_memory_fraction": lambda: DEVICE.fraction,
        "get_rng_state": lambda: torch.zeros(16, dtype=torch.uint8),
        "get_device_properties": lambda: SimpleNamespace(
            name=_NAME, total_memory=DEVICE.capacity, major=7, minor=0, multi_processor_count=80
        ),
    }
    for name, answer in answers.items():
        with_its_signature = functools.wraps(getattr(torch.cuda, name))  # which a program may check
        setattr(torch.cuda, name, with_its_signature(lambda *_, answer=answer, **__: answer()))
    torch.cuda.set_per_process_memory_fraction = lambda share, device=None: setattr(DEVICE, "fraction", share)
    torch.cuda.Event, torch.cuda.Stream = Event, Stream
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda index: 0
    # A DataLoader asks these before it pins its batches. With no current accelerator, nothing else uses one.
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda *_, **__: None
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda *_: None


class _Generator(torch.Generator):
    """The CPU's, whichever device is asked for."""

    def __new__(cls, device=None):
        return super().__new__(cls)


def _replace_loading():
    load = torch.load

    def load_to(f, map_location=None, *args, **kwargs):
        """A file does not say where its tensors lay. Without a `map_location` they go to the device."""
        named = isinstance(map_location, str | torch.device)
        on_host = not tensors.is_gpu(map_location) if named else map_location is not None
        with tensors.unobserved(), tensors.running(on_host=True):
            return load(f, lambda storage, _: tensors.settle(storage, on_host), *args, **kwargs)

    torch.load = load_to


def _follow_backward_passes():
    """PyTorch turns `Calls` off inside a call that it handles, but hooks and custom functions run there."""
    engine = torch.autograd.Variable._execution_engine

    def run_backward(*args, **kwargs):
        is_on = any(isinstance(m, tensors.Calls) for m in torch.overrides._get_current_function_mode_stack())
        with contextlib.nullcontext() if is_on else tensors.Calls():
            return engine.run_backward(*args, **kwargs)

    torch.autograd.Variable._execution_engine = SimpleNamespace(
        run_backward=run_backward,
        queue_callback=engine.queue_callback,
        is_checkpoint_valid=engine.is_checkpoint_valid,
    )


def _follow_threads():
    start = threading.Thread.start

    def start_pretending(thread):
        thread.run = tensors.pretending()(thread.run)
        start(thread)

    threading.Thread.start = start_pretending


def _follow_optimizers():
    make = Optimizer.__init__

    @functools.wraps(make)
    def make_and_note(*args, **kwargs):
        DEVICE.optimizer_made()
        make(*args, **kwargs)

    Optimizer.__init__ = make_and_note
    register_optimizer_step_post_hook(lambda *_: DEVICE.optimizer_stepped())


def _follow_scripts():
    """TorchScript drops the message of an error that Python raises inside it. A real GPU's is kept."""

    def keeping_the_message(call):
        def call_script(*args, **kwargs):
            failures = DEVICE.failed_allocations
            try:
                return call(*args, **kwargs)
            except RuntimeError as error:
                if DEVICE.failed_allocations == failures:
                    raise
                raise RuntimeError(f"{error}CUDA out of memory.") from None

        return call_script

    for kind in (torch._C.ScriptMethod, torch._C.ScriptFunction):
        kind.__call__ = keeping_the_message(kind.__call__)


def install():
    _follow_scripts()
    _replace_cuda()
    _replace_loading()
    torch.Generator = _Generator
    _follow_backward_passes()
    _follow_threads()
    _follow_optimizers()
