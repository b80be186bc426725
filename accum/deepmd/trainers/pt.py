"""What is particular to the trainer of `deepmd.pt`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from ...runs import files
from .. import patches
from ..data.batch import LoadedBatch
from ..data.database import Database
from ..data.sampler import Source
from ..internals import log
from .base import Variant
from .data import Data
from .origin import Origin
from .pytorch import TorchCompute, TorchMonitor, TorchSetup, device_of
from .saving import Saving
from .view import Scope


class _Flag:
    """A `find_*` label times a factor.

    The labels are float32, so `prefactor * label` rounds the prefactor. The pieces add up to the
    unsplit batch only if they round it in the same way, and apply the factor afterwards.
    """

    __array_ufunc__ = None  # have NumPy's numbers defer to __rmul__

    def __init__(self, label: Any, factor: float) -> None:
        self.label, self.factor = label, factor

    def __bool__(self) -> bool:
        return bool(self.label)

    def __mul__(self, other: Any) -> _Flag:
        if isinstance(other, _Flag):
            return _Flag(self.label * other.label, self.factor * other.factor)
        return _Flag(self.label * other, self.factor)

    def __rmul__(self, prefactor: Any) -> float:
        return float(prefactor * self.label) * self.factor


def _adapt_and_load(path: str, adapt: Callable[..., Any], model: Any, **options: Any) -> None:
    """Add LoRA adapters to the model, and load the checkpoint's into them if they match the input.

    DeePMD-kit adds the checkpoint's adapters to the frozen weights, and then makes new ones. That stays for a
    checkpoint without adapters, or with others than the input asks for.
    """
    import torch

    adapt(model, **options)
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    state = checkpoint.get("model", checkpoint)
    lora = state["_extra_state"]["model_params"].get("lora") or {}
    if all(lora.get(name) == value for name, value in options.items()):
        names = {f"model.Default.{name}": name for name in model.state_dict()}
        model.load_state_dict({name: state[key] for key, name in names.items() if key in state}, strict=False)


class PtSetup(TorchSetup):
    @contextmanager
    def constructing(self, origin: Origin) -> Iterator[None]:
        """Keep the constructor from naming a CUDA device on the CPU, and from resetting LoRA adapters."""
        import torch

        def cpu_ddp(model: Any, *, device_ids: Any, output_device: Any, **options: Any) -> Any:
            return torch.nn.parallel.DistributedDataParallel(model, **options)

        with super().constructing(origin), ExitStack() as stack:
            if device_of(self.package).type == "cpu":
                stack.enter_context(patches.SET_DEVICE.replace(lambda _: None))
                stack.enter_context(patches.DDP.replace(cpu_ddp))
            path = None if origin.finetunes else origin.restart or origin.weights
            if path and not patches.IS_OLDER:
                stack.enter_context(patches.APPLY_LORA.wrap(functools.partial(_adapt_and_load, path)))
            yield

    def source(self, data: Any, section: Mapping[str, Any]) -> Source | None:
        return (
            Database(data._reader, section) if hasattr(data, "lmdb_path") else super().source(data, section)
        )


class PtData(Data):
    def _data(self, task: str, training: bool) -> Any:
        name = "training_data" if training else "validation_data"
        if (batches := self.view.of_task(name, task)) is None:
            return None
        return (
            getattr(batches, "__name__", "") == "cycle_iterator"
            and self.view.of_task(f"{name}loader", task).dataset
        )

    def loader_faults(self) -> list[str]:
        loaders = [self.view.of_task("training_dataloader", task) for task in self.view.tasks]
        workers = [loader.num_workers for loader in loaders if hasattr(loader, "num_workers")]  # not LMDB
        faults = {
            "each loader worker walks the frames by itself, so a window repeats frames": max(
                workers, default=0
            )
            > 1,
            "a rank repeats one shard of the frames, in one order": workers and self.view.ranks > 1,
        }
        return [fault for fault, holds in faults.items() if holds]

    def next_batch(self, task: str) -> LoadedBatch:
        return self._batch(task, True, *self.stock._next_training_batch(task))

    def loading(self, even: bool) -> Scope:
        """If the ranks cannot vote on each batch, each skips its own bad ones."""
        return nullcontext() if even else patches.MIN_PAIR_FILTER.replace(False, on=self.stock)

    def close(self) -> None:
        self.stock._close_lmdb_loaders()


class PtCompute(TorchCompute):
    def scaled_flag(self, label: Any, factor: float) -> Any:
        return _Flag(label, factor)

    def updating(self) -> Scope:
        """Step the optimizer under the default device, as DeePMD-kit does, since some make tensors."""
        step, device = self.view.optimizer.step, device_of(self.view.package)

        def step_on_device(*args: Any, **kwargs: Any) -> Any:
            with device:
                return step(*args, **kwargs)

        return patches.OPTIMIZER_STEP.replace(step_on_device, on=self.view.optimizer)


class PtMonitor(TorchMonitor):
    def summary_writer(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(self.stock.tensorboard_log_dir)

    def gradient_norms(self) -> dict[str, float]:
        named = self.view.wrapper.named_parameters() if self.view.zero_stage < 2 else ()
        return {name: p.grad.norm().item() for name, p in named if p.grad is not None}

    @contextmanager
    def profiling(self, windows: int) -> Iterator[Callable[[], object]]:
        """Traces three windows, after 15 if the run has that many to spare."""
        from torch import profiler

        stock = self.stock
        if not (stock.enable_profiler or stock.profiling):
            yield lambda: None
            return
        board = stock.enable_profiler and profiler.tensorboard_trace_handler(stock.tensorboard_log_dir)
        schedule = profiler.schedule(wait=0, warmup=max(1, min(16, windows - 2)), active=3, repeat=1)
        options = {"on_trace_ready": board or None, "record_shapes": True, "with_stack": True}
        with profiler.profile(schedule=schedule, **options) as profile:
            yield profile.step
        if not board:
            profile.export_chrome_trace(stock.profiling_file)
        log.info(
            "The profiler's trace is in %s", stock.tensorboard_log_dir if board else stock.profiling_file
        )

    def _run_validators(self, position: int, rate: float) -> None:
        stock, ending = self.stock, "_merged" if self.stock._lora_enabled else ""
        for validator, kind in ((stock.full_validator, "model"), (stock.ema_full_validator, "ema_model")):
            if validator is not None:
                save = getattr(stock, f"save_{kind}{ending}")
                validator.run(step_id=position - 1, display_step=position, lr=rate, save_checkpoint=save)


class PtSaving(Saving):
    def save(self, position: int, rate: float) -> None:
        stock = self.stock
        stores = {"model": stock.ckpt_store} | (
            {"ema_model": stock.ema_ckpt_store} if stock.model_ema else {}
        )
        for kind, store in stores.items() if self.view.rank == 0 or self.view.zero_stage else ():
            path = store.path_for(position)
            setattr(stock, f"latest_{kind}", path)
            with patches.PRUNE.replace(lambda _: None, on=store):  # the link may name what it deletes
                getattr(stock, f"save_{kind}")(path, lr=rate, step=max(position - 1, 0))
            if self.view.rank == 0:
                files.publish(path, store.prefix, store.pointer_file)
                store.prune(path)
                log.info("Saved model to %s", path)


PT = Variant(
    name="pt",
    setup_type=PtSetup,
    data=PtData,
    compute=PtCompute,
    monitor=PtMonitor,
    saving=PtSaving,
)
