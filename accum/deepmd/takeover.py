"""Makes stock's own backward, reduction, clip, optimizer, scheduler and EMA calls inert while it runs,
and has its display, validation and saving wait for a boundary. Everything is undone afterwards.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from . import checkpoints, signals
from .metrics import Number
from .pieces import Batch
from .stock import replaced

if TYPE_CHECKING:
    from .loop import Loop

Replace = Callable[..., None]


class _Period(int):
    """A frequency that keeps its value, but for which `number % frequency` is 0 exactly when `due()`."""

    due: Callable[[], bool]

    def __new__(cls, value: int, due: Callable[[], bool]) -> _Period:
        period = super().__new__(cls, max(value, 1))
        period.due = due
        return period

    def __rmod__(self, _: int) -> int:
        return 0 if self.due() else 1


class _Proxy:
    """`target`, but for the given methods."""

    def __init__(self, target: Any, call: Any = None, **methods: Any) -> None:
        vars(self).update(methods, _target=target, _call=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __call__(self, **arguments: Any) -> Any:
        return self._call(**arguments)


def _inert(*_: Any, **__: Any) -> None:
    """The accumulator has done this already."""


def install(loop: Loop, stack: ExitStack) -> None:
    def replace(owner: Any, **attributes: Any) -> None:
        stack.enter_context(replaced(owner, **attributes))

    trainer = loop.stock.trainer
    save_freq = trainer.save_freq
    saving = _Period(save_freq, lambda: loop.stopping or loop.due(save_freq))
    if loop.stock.backend == "pt_expt":
        _take_methods(loop, replace, saving)
    else:
        _take_closure(loop, replace, saving)
    if getattr(trainer, "model_ema", None) is not None:
        replace(trainer.model_ema, update=_inert)
    for validator in (getattr(trainer, name, None) for name in ("full_validator", "ema_full_validator")):
        if validator is not None:
            replace(validator, should_run=functools.partial(_validation_due, loop, validator.should_run))
    if loop.settings.max_atoms is not None:
        replace(
            loop.stock.inner, forward=functools.partial(_validate_in_pieces, loop, loop.stock.inner.forward)
        )


def _validation_due(loop: Loop, should_run: Callable[[int], bool], _: int) -> bool:
    return loop.closed and any(map(should_run, range(loop.span.start + 1, loop.span.stop + 1)))


def _validate_in_pieces(
    loop: Loop, forward: Callable[..., Any], *, cur_lr: Any, label: Any, task_key: str, **inputs: Any
) -> Any:
    def run(batch: Batch) -> Any:
        return forward(**batch.inputs, cur_lr=cur_lr, label=batch.labels, task_key=task_key)

    batch = Batch(task_key, inputs, label)
    if loop.stock.inner.training:
        return run(batch)
    errors = loop.driver.evaluate(batch, lambda piece: run(piece)[2])
    return None, Number(errors.get("rmse", 0.0) ** 2), errors


def _careful(loop: Loop, save: Callable[..., None]) -> Callable[..., None]:
    stock = loop.stock

    def careful_save(*args: Any, **kwargs: Any) -> None:
        real = replaced(stock.trainer, wrapper=stock.wrapper, optimizer=stock.optimizer)
        with real, checkpoints.careful_saving(stock, loop.checkpoint_addition):
            save(*args, **kwargs)

    return careful_save


def _take_methods(loop: Loop, replace: Replace, saving: _Period) -> None:
    """`pt_expt`, whose loop calls methods."""
    from deepmd.dpmodel.train import TrainStepResult

    stock, trainer = loop.stock, loop.stock.trainer

    def train_step(task: Any, step: int) -> Any:
        loss, errors = loop.iterate(stock.next_batch(task.key))
        payload = {"loss": loss, "more_loss": errors, "cur_lr_sched": loop.rate(loop.span)}
        return TrainStepResult(task_key=task.key, step=step, payload=payload)

    replace(
        trainer,
        train_step=train_step,
        learning_rate=lambda _: loop.rate(loop.span) * loop.settings.lr_scale,
        _should_display=lambda _: loop.display_due(),
        _write_checkpoint=_careful(loop, trainer._write_checkpoint),
        trainer_config=dataclasses.replace(
            trainer.trainer_config, start_step=loop.position, save_freq=saving
        ),
    )


def _take_closure(loop: Loop, replace: Replace, saving: _Period) -> None:
    """`pt` and `pd`, whose iteration is a closure that can be reached only through what it uses."""
    stock, trainer = loop.stock, loop.stock.trainer
    start, boards = loop.position, trainer.enable_tensorboard

    def forward(*, cur_lr: Any, label: Any, task_key: str, **inputs: Any) -> Any:
        batch = Batch(task_key, inputs, label)
        if not stock.inner.training:
            with loop.driver.acc.paused():
                return None, *stock.forward(batch, stock.framework.rate_argument(loop.rate(loop.span)))
        loss, errors = loop.iterate(batch)
        # Stock displays at its first iteration whatever the frequency, and never saves at it.
        trainer.display_in_training = loop.display_due()
        trainer.enable_tensorboard = boards and loop.closed
        trainer.start_step = start - 1 if loop.position == start + 1 < loop.plan.end else start
        if getattr(trainer, "disp_avg", False) and not loop.closed:  # an average over windows
            trainer.step_count_in_interval -= 1
            if trainer.multi_task:
                trainer.step_count_per_task[task_key] -= 1
        return None, loss, errors

    def shown_rate() -> float:
        return loop.rate(loop.current_span()) * loop.settings.lr_scale

    replace(
        trainer,
        wrapper=_Proxy(stock.wrapper, forward),
        scheduler=_Proxy(stock.scheduler, step=_inert, get_lr=shown_rate, get_last_lr=lambda: [shown_rate()]),
        gradient_max_norm=0.0,
        start_step=start,
        display_in_training=trainer.display_in_training,
        enable_tensorboard=boards,
        disp_freq=_Period(trainer.disp_freq, loop.display_due),
        tensorboard_freq=_Period(trainer.tensorboard_freq, loop.board_due),
        save_freq=saving,
        save_model=_careful(loop, trainer.save_model),
    )
    if stock.backend == "pd":
        replace(trainer, acc_freq=sys.maxsize)  # so its reduction, clip and update never come due
        return
    replace(trainer, optimizer=_Proxy(stock.optimizer, step=_inert, zero_grad=_inert))
    if (loop.settings.global_acc_freq or 0) % stock.ranks:
        # Ranks that read different numbers of batches cannot vote on each; each skips its own bad ones.
        replace(trainer, has_min_pair_filter=False)
    if stock.framework.on_gpu():
        step, device = stock.optimizer.step, next(stock.inner.parameters()).device

        def step_on_device() -> None:
            with device:  # as stock does, for optimizers that make tensors without naming one
                step()

        replace(stock.optimizer, step=step_on_device)
    for name in ("training_dataloader", "validation_dataloader"):
        for loader in (stock.of_task(name, task) for task in trainer.model_keys):
            if getattr(loader, "worker_init_fn", True) is None:
                replace(loader, worker_init_fn=signals.outlive_sigterm)
