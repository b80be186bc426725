"""One run of `fit`: Lightning says when a window closes, and an `Accumulator` does the arithmetic."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

import torch.distributed

from .. import ConfigError, Counters, UsageError
from ..runs.ranks import Ranks
from ..runs.stopping import Stopper, VotingAccumulator
from . import patches
from .checks import package_of
from .saved import RankState
from .weighing import BatchSizes

if TYPE_CHECKING:
    from ..nequip.record import RunRecord
    from ..nequip.training import Training


class Takeover:
    """Replaces the strategy's backward pass and optimizer step, until `undo` is closed.

    The module's `optimizer_step` and Lightning's loops still run, and so do all hooks. With `nequip`, the
    window's batches are held until its last, and that runs them in place of `training_step`.
    """

    def __init__(
        self,
        trainer: Any,
        ranks: Ranks,
        settings: Mapping[str, Any],
        nequip: Training | None,
        record: RunRecord | None,
        undo: ExitStack,
    ) -> None:
        self._trainer, self._module, self._settings = trainer, trainer.lightning_module, settings
        self._pl = package_of(trainer)
        self._loop = loop = trainer.fit_loop.epoch_loop
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._sizes = BatchSizes(trainer)
        self._ranks, self._nequip, self._record = ranks, nequip, record
        self._take(self._stepped())
        self.batches = 0
        """How many batches the open window holds."""
        self._held: list[Any] = []
        self._equal = False  # whether its plain losses count equally, as in a checkpoint of format 1
        self._result: tuple[Any, Any] | None = None  # the loss or terms, and weight, that await `backward`
        self._closing = self._in_batch = False
        self._before = 0  # batches of the window that Lightning has finished

        strategy, optimization = trainer.strategy, loop.automatic_optimization
        undo.enter_context(patches.TRAINING_STEP.wrap(self._training_step, on=strategy))
        undo.enter_context(patches.BACKWARD.replace(self._backward, on=strategy))
        undo.enter_context(patches.OPTIMIZER_STEP.replace(self._optimizer_step, on=strategy))
        undo.enter_context(patches.RUN_BATCH.wrap(self._run_batch, on=optimization))
        undo.enter_context(patches.ZERO_GRAD.wrap(self._aside, on=optimization))
        undo.enter_context(patches.VALIDATE.wrap(self._aside, on=loop.val_loop))

    # The optimizer.

    def _stepped(self) -> Any:
        return self._module.optimizers().optimizer

    def _take(self, optimizer: Any) -> None:
        model, most = self._trainer.strategy.model, self._trainer.gradient_clip_val
        gradients: dict[str, Any] = {"on_gradients": self._hooks_and_clip}
        if not self._needs_gradients():  # which spares a wait for the device. The rule is PyTorch's.
            gradients = {"clip": (lambda norm: min(1.0, most / (norm + 1e-6))) if most else None}
        self.acc = VotingAccumulator(
            Stopper(self._ranks),
            model,
            optimizer,
            scaler=self._scaler,
            group=torch.distributed.group.WORLD if self._ranks.size > 1 and model is self._module else None,
            **gradients,
            **self._settings,
        )
        self._optimizer = optimizer

    def _needs_gradients(self) -> bool:
        """Whether anything but a clip by the norm comes between the window's gradient and the update."""
        hooks = [each.on_before_optimizer_step for each in (self._module, *self._trainer.callbacks)]
        hooks += [self._module.configure_gradient_clipping, self._module.clip_gradients]
        homes = {getattr(hook, "__module__", "").partition(".")[2].removeprefix("pytorch.") for hook in hooks}
        is_stock = homes <= {"core.hooks", "core.module", "callbacks.callback"}
        by_value = self._trainer.gradient_clip_algorithm == "value"
        return self._nequip is None or self._scaler is not None or by_value or not is_stock

    def _follow_optimizer(self) -> None:
        """A hook may have replaced it."""
        if (optimizer := self._stepped()) is self._optimizer:
            return
        state: Mapping[str, Any] | Counters = self.acc.counters
        if list(map(id, _params(optimizer))) == list(map(id, _params(self._optimizer))):
            state = self.acc.state_dict()
        elif self.batches:
            raise UsageError(
                f"The optimizer was replaced by one with other parameters, {self.batches} batch(es) into a "
                "window. Replace it between two updates, as in on_train_epoch_start."
            )
        self.acc.discard()
        self.acc.close()
        self._take(optimizer)
        self.acc.load_state_dict(state)

    # The window.

    def share(self) -> RankState:
        if not self._in_batch:
            self._follow_optimizer()  # so that the state fits the optimizer that is saved with it
        return self._share()

    def _share(self) -> RankState:
        state, ahead = self.acc.state_dict(), self.batches > self._before
        return RankState(self.batches, state, list(self._sizes.seen), self._equal, list(self._held), ahead)

    def restore(self, share: RankState) -> None:
        if share.held and self._nequip is None:
            raise ConfigError(
                "The checkpoint holds batches for NequIP's own training_step, and this module has another. "
                "Resume with the module that saved it, or from a checkpoint saved between windows."
            )
        self.acc.load_state_dict(share.state)
        self._held = [self._trainer.strategy.batch_to_device(batch) for batch in share.held]
        self.batches, self._sizes.seen, self._equal = share.batches, list(share.sizes), share.equal
        self._before = share.batches

    def release(self) -> RankState:
        """Hand the optimizer back, and return the state that there was."""
        try:
            final = self._share()
        except UsageError:  # a backward pass failed, and left no gradient worth saving
            self.acc.discard()
            self.batches = len(self._held)
            final = self._share()
        self.acc.discard()
        self.acc.close()
        return final

    def drop_window(self) -> None:
        self.acc.discard()
        self._forget_window()

    def _forget_window(self) -> None:
        self.batches = self._before = 0
        self._sizes.seen, self._equal, self._held = [], False, []

    def finish_window(self) -> None:
        """Make the update without another batch."""
        self._follow_optimizer()
        optimization, index = self._loop.automatic_optimization, self._loop.batch_idx
        if self._held:  # its last is given again
            self.batches -= 1
            optimization.run(self._optimizer, index, OrderedDict(batch=self._held.pop(), batch_idx=index))
        else:
            optimization._optimizer_step(index, lambda: None)

    def _aside(self, stock: Callable[..., Any], *args: Any) -> Any:
        """Call what may clear or compute gradients. A resumed window can span Lightning's `zero_grad`."""
        with self.acc.paused():
            return stock(*args)

    # A batch.

    def _run_batch(self, stock: Callable[..., Any], *args: Any) -> Any:
        self._follow_optimizer()
        self._in_batch, skips = True, self.acc.counters.skipped

        def skipped() -> bool:
            return self.acc.counters.skipped > skips

        try:
            with self._nequip.averaging_unless(skipped) if self._nequip else nullcontext():
                outputs = stock(*args)
            self._before = self.batches
            return outputs
        finally:
            self._in_batch = False

    def _training_step(self, stock: Callable[..., Any], batch: Any, *rest: Any) -> Any:
        if self._nequip is not None:
            return self._hold(self._nequip, batch, *rest)
        # Lightning would let DDP reduce in the window's last batch.
        with getattr(self._trainer.strategy, "block_backward_sync", nullcontext)():
            output = stock(batch, *rest)
        if output is None:
            return None
        given = output if isinstance(output, Mapping) else {"loss": output}
        weight = given["weight"] if "weight" in given else 1 if self._equal else self._sizes.weigh(batch)
        self._result = given.get("terms", given.get("loss")), weight
        return _for_lightning(output) if "terms" in given else output

    def _hold(self, nequip: Training, batch: Any, batch_idx: int) -> Any:
        self._held.append(batch)
        self.batches += 1
        if self._loop._should_accumulate():
            return torch.zeros((), device=self._module.device)
        loss, self._held = nequip.add(self.acc, self._held, batch_idx), []
        return loss

    def _backward(self, closure_loss: Any, optimizer: Any) -> Any:
        """`closure_loss` is already divided by the window's nominal length, so only the hooks see it."""
        # The base class's methods call the hooks, and leave the loss scale to the accumulator.
        hooks, precision = self._pl.plugins.Precision, self._trainer.precision_plugin
        if self._result is None:  # NequIP's part has run the window's passes, or will
            if not self._held:
                hooks.pre_backward(precision, closure_loss, self._module)
                hooks.post_backward(precision, closure_loss, self._module)
            return closure_loss
        (loss, weight), self._result = self._result, None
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
        if self.batches:  # they were joined, the last returned None, or the module ran the closure beforehand
            self.batches = 0
            if (update := self.acc.flush()) and self._record and self._nequip:
                last = self._loop._num_ready_batches_reached()
                self._record.count(update, self.acc.counters, *self._nequip.trained, last)
        self._forget_window()
        return loss

    def _hooks_and_clip(self) -> None:
        """Call `on_before_optimizer_step`, and then Lightning's own clip."""
        self._sizes.check()
        params = [p for p in _params(self._optimizer) if p.grad is not None]
        # A clip by value makes an overflow finite, but the window must still be skipped and the scale fall.
        checks = [p.grad.isfinite().all() for p in params] if self._scaler is not None else []
        self._trainer.precision_plugin._after_closure(self._module, self._optimizer)
        if checks and not torch.stack(checks).all():
            params[0].grad = torch.full_like(params[0], math.inf)


def _params(optimizer: Any) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _for_lightning(output: Mapping[str, Any]) -> dict[str, Any]:
    """Lightning needs a "loss", and keeps the rest until the next batch, where no graph should last."""
    terms = output["terms"]
    if not isinstance(terms, Mapping) or not terms or not all(map(torch.is_tensor, terms.values())):
        raise UsageError(f'training_step returned {terms!r} as "terms". Return a dict of losses by name.')
    values = {name: term.detach() for name, term in terms.items()}
    return {"loss": sum(values.values()), **output, "terms": values}
