"""What `pt` and `pt_expt` have in common."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ... import ConfigError
from ...runs import files
from .. import patches
from .compute import Compute
from .monitor import Monitor
from .origin import Origin
from .setup import Setup
from .view import Package, Scope


def device_of(package: Package) -> Any:
    return package.module("utils.env").DEVICE


class TorchSetup(Setup):
    def check_installed(self) -> None:
        if importlib.util.find_spec("torch") is None:
            raise ConfigError('torch is not installed. Install it with: pip install "deepmd-kit[torch]"')

    @contextmanager
    def command(self) -> Iterator[None]:
        """Stock asks for NCCL under torchrun, even on the CPU. Give it gloo there."""
        if "LOCAL_RANK" not in os.environ:
            yield
            return
        import torch.distributed as dist

        start, on_cpu = dist.init_process_group, device_of(self.package).type == "cpu"
        try:
            with patches.INIT_PROCESS_GROUP.replace((lambda **_: start("gloo")) if on_cpu else start):
                yield
        except SystemExit:
            if dist.is_initialized():
                dist.destroy_process_group()
            raise

    def constructing(self, origin: Origin) -> Scope:
        """Let a sharded restart go on although a parameter that never had a gradient has no state."""

        def restore_leniently(restore: Callable[..., None], *args: Any, options: Any, **kwargs: Any) -> None:
            restore(*args, options=dataclasses.replace(options, strict=False), **kwargs)

        return patches.RESTORE_OPTIMIZER[self.package.name].wrap(restore_leniently)

    def keeping_best(self, origin: Origin) -> Scope:
        return patches.REMOVE_BEST.replace(staticmethod(origin.earlier.move))


class TorchCompute(Compute):
    def set_rate(self, rate: float) -> None:
        for group in self.view.optimizer.param_groups:
            group["lr"] = rate

    def after_update(self) -> None:
        if self.stock.model_ema is not None:
            self.stock.model_ema.update(self.stock.model)


class TorchMonitor(Monitor, ABC):
    def validates_fully(self, start: int, stop: int) -> bool:
        validators = filter(None, (self.stock.full_validator, self.stock.ema_full_validator))
        return any(each.should_run(at) for each in validators for at in range(start + 1, stop + 1))

    def forget_best(self, earlier: files.EarlierRun | None) -> None:
        for validator in filter(None, (self.stock.full_validator, self.stock.ema_full_validator)):
            if earlier:
                for path in validator._list_best_checkpoints():
                    earlier.move(path)
            validator.topk_records = []
            validator._sync_state_store()

    def validate_fully(self, start: int, stop: int, rate: float) -> None:
        with ExitStack() as stack:
            for validator in filter(None, (self.stock.full_validator, self.stock.ema_full_validator)):
                # It would look at `stop` alone, and miss what fell due inside the window.
                due = any(map(validator.should_run, range(start + 1, stop + 1)))
                stack.enter_context(patches.VALIDATION_DUE.replace(lambda _, due=due: due, on=validator))
            self._run_validators(stop, rate)

    @abstractmethod
    def _run_validators(self, position: int, rate: float) -> None: ...
