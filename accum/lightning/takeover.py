"""One run of `fit`: Lightning says when a window closes, and an `Accumulator` does the arithmetic."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch.distributed

from .. import Accumulator, UsageError
from .checks import package_of


class Share(NamedTuple):
    """What one rank adds to a checkpoint."""

    batches: int
    ranks: int
    state: dict[str, Any]


class Takeover:
    """Replaces the strategy's backward pass and optimizer step until `release()`.

    The module's `optimizer_step` and Lightning's loops still run, so its counters and hooks are unchanged.
    """

    def __init__(self, trainer: Any, settings: Mapping[str, Any]) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._pl = package_of(trainer)
        strategy = trainer.strategy
        (optimizer,) = trainer.optimizers
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        has_wrapper = strategy.model is not self._module
        self.acc = Accumulator(
            strategy.model,
            optimizer,
            scaler=self._scaler,
            group=torch.distributed.group.WORLD if trainer.world_size > 1 and not has_wrapper else None,
            on_gradients=partial(self._hooks_and_clip, optimizer),
            **settings,
        )
        self.batches = 0
        """How many batches the open window holds."""
        self._result: tuple[Any, Any] | None = None  # the loss or terms, and weight, that await `backward`
        self._closing = False
        self._frequencies = [
            (config, config.frequency)
            for config in trainer.lr_scheduler_configs
            if config.interval == "step" and config.frequency != 1
        ]

        self._undo = ExitStack()
        validation = trainer.fit_loop.epoch_loop.val_loop
        for owner, name, replacement in (
            (strategy, "training_step", partial(self._training_step, strategy.training_step)),
            (strategy, "backward", self._backward),
            (strategy, "optimizer_step", self._optimizer_step),
            (validation, "run", partial(self._validate, validation.run)),
            *((config, "frequency", frequency) for config, frequency in self._frequencies),
        ):
            self._undo.enter_context(patch.object(owner, name, replacement))

    def share(self) -> Share:
        return Share(self.batches, self._trainer.world_size, self.acc.state_dict())

    def release(self) -> Share:
        """Hand everything back, and return the state that there was."""
        self._undo.close()
        try:
            final = self.share()
        except UsageError:  # a backward pass failed, and left no window worth saving
            self.acc.discard()
            self.batches = 0
            final = self.share()
        self.acc.discard()
        self.acc.close()
        return final

    def drop_window(self, because: str) -> None:
        if self.batches:
            self.warn_of_window(f"{because}, so they were dropped")
            self.acc.discard()
            self.batches = 0

    def warn_of_window(self, what_happened: str) -> None:
        warnings.warn(
            f"{self.batches} batch(es) were waiting for an update when {what_happened}.", stacklevel=2
        )

    def _training_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Lightning would let DDP reduce in the window's last batch.
        with getattr(self._trainer.strategy, "block_backward_sync", nullcontext)():
            output = stock(*args, **kwargs)
        if not isinstance(output, Mapping):
            self._result = output, 1
        elif "terms" not in output:
            self._result = output.get("loss"), output.get("weight", 1)
        else:
            self._result = output["terms"], output.get("weight", 1)
            output = _for_lightning(output)
        return output

    def _backward(self, closure_loss: Any, optimizer: Any) -> Any:
        """`closure_loss` is already divided by the window's nominal length, so only the hooks see it."""
        assert self._result is not None
        (loss, weight), self._result = self._result, None
        # The base class's methods call the hooks, and leave the loss scale to the accumulator.
        hooks, precision = self._pl.plugins.Precision, self._trainer.precision_plugin
        with self.acc.micro_step(last=self._closing) as step:
            hooks.pre_backward(precision, closure_loss, self._module)
            step.backward(loss, weight)
            self.batches = 0 if self._closing else self.batches + 1
            return hooks.post_backward(precision, closure_loss, self._module)

    def _optimizer_step(self, optimizer: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        if kwargs:
            raise UsageError(
                f"optimizer.step() was given {', '.join(kwargs)}, which Accumulate cannot pass on. Use an "
                "optimizer that works from the gradient alone."
            )
        self._closing = True
        try:
            loss = closure()
        finally:
            self._closing = False
        if self.batches:  # the last training_step returned None, or the module ran the closure beforehand
            self.batches = 0
            self.acc.flush()
        self._pace_schedulers()
        return loss

    def _hooks_and_clip(self, optimizer: Any) -> None:
        """Call `on_before_optimizer_step`, and then Lightning's own clip."""
        params = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        # A clip by value makes an overflow finite, but the window must still be skipped and the scale fall.
        checks = [p.grad.isfinite().all() for p in params] if self._scaler is not None else []
        self._trainer.precision_plugin._after_closure(self._module, optimizer)
        if checks and not torch.stack(checks).all():
            params[0].grad = torch.full_like(params[0], math.inf)

    def _pace_schedulers(self) -> None:
        """Make `frequency` count the epoch's updates. Lightning asks whether it divides the batches."""
        batches = self._trainer.fit_loop.epoch_loop.batch_idx + 1
        updates = math.ceil(batches / self._trainer.accumulate_grad_batches)
        for config, frequency in self._frequencies:
            config.frequency = 1 if updates % frequency == 0 else batches + 1

    def _validate(self, stock: Callable[[], Any]) -> Any:
        with self.acc.paused():
            return stock()


def _for_lightning(output: Mapping[str, Any]) -> dict[str, Any]:
    """Lightning needs a "loss", and keeps the rest until the next batch, where no graph should last."""
    terms = output["terms"]
    if not isinstance(terms, Mapping) or not terms or not all(map(torch.is_tensor, terms.values())):
        raise UsageError(f'training_step returned {terms!r} as "terms". Return a dict of losses by name.')
    values = {name: term.detach() for name, term in terms.items()}
    return {"loss": sum(values.values()), **output, "terms": values}
