"""The one place that orders an update."""

from __future__ import annotations

import inspect
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from . import backends, config, contribution, norm, normalize, startup, state
from .backends.base import Collective, Grads
from .errors import ConfigError, NonFiniteError, UsageError
from .noise import NoiseScale
from .ownership import Claim, check_steppable
from .parameters import Parameters
from .ranks import Pooled
from .sums import Fault, Sums
from .window import Counters, Totals, Update, Window

log = logging.getLogger("accum")

MAX_SKIPS_IN_A_ROW = 100
_FAULTS = {
    Fault.WEIGHT: "A tensor weight was negative or not finite. Pass a count, such as mask.sum().",
    Fault.DISTURBED: (
        "The open window's gradients were cleared or changed outside accum, as by model.zero_grad() or "
        "another backward(). Remove that call, or put it under `with acc.paused():`."
    ),
    Fault.SPARSE: "Sparse gradients are not supported; compute the embedding with sparse=False.",
    Fault.UNEVEN: (
        "FSDP2 needs every rank to run the same micro-steps through the same parameters, with one loss "
        "scale. Even the ranks out, or use DDP."
    ),
}


class MicroStep:
    """One forward and backward pass. `Accumulator.micro_step` makes it."""

    __slots__ = ("_acc", "_counted", "_last", "_no_sync", "update")

    def __init__(self, acc: Accumulator, last: bool | None) -> None:
        self._acc = acc
        self._last = last
        self._counted = False
        self._no_sync: AbstractContextManager[Any] | None = None
        self.update: Update | None = None
        """After the block: the `Update` if this micro-step closed a window, else None."""

    def __enter__(self) -> MicroStep:
        self._acc._enter(self)
        return self

    def backward(self, loss: Any, weight: Any = 1, reduction: str = "mean") -> None:
        """Add this micro-step's gradient to the window.

        `weight` is what `loss` averages over, such as frames or tokens: a number >= 0 or a 0-d tensor.
        With `reduction="sum"` the loss is already summed over it.
        """
        self._acc._backward(self, loss, weight, reduction)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._acc._exit(self, failed=kind is not None)


class Accumulator:
    """Accumulates micro-steps so that each update is the large batch's. docs/reference.md has the details.

    Every rank builds it together. It owns `optimizer`, `scheduler` and `scaler` until `close()`.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        acc_freq: int | Callable[[int], int] | None = None,
        *,
        budget: float | None = None,
        scheduler: Any = None,
        lr_scale: float = 1.0,
        max_grad_norm: float | None = None,
        scaler: Any = None,
        nonfinite: str = "auto",
        on_update: Callable[[Update], object] | None = None,
        group: Any = None,
        allreduce: Collective | None = None,
        overlap: bool = False,
        noise_scale: bool = False,
    ) -> None:
        given = {
            "acc_freq": None if callable(acc_freq) else acc_freq,
            "budget": budget,
            "lr_scale": lr_scale,
            "max_grad_norm": max_grad_norm,
            "nonfinite": nonfinite,
            "overlap": overlap,
            "noise_scale": noise_scale,
        }
        settings = config.check(given, config.arguments())
        for name, function in (("on_update", on_update), ("allreduce", allreduce)):
            if function is not None and not callable(function):
                raise ConfigError(f"{name} is {function!r}, but it must be a function.")
        backend = backends.detect(model, startup.as_list(optimizer), group, allreduce is not None)
        self._backend = backend
        self._schedulers = startup.as_list(scheduler)
        check_steppable(backend.optimizers, self._schedulers)
        self._parameters = Parameters(backend)
        self._scaler = startup.enabled_scaler(backend, scaler)
        self._lr_scale = float(settings["lr_scale"])
        self._max_grad_norm = settings["max_grad_norm"]
        self._drops = nonfinite == "drop"
        self._raises = nonfinite == "raise" or (nonfinite == "auto" and self._scaler is None)
        self._on_update = on_update
        self._estimates_noise = settings["noise_scale"]
        self._noise = NoiseScale()
        self._totals = Totals()
        self._window = Window(acc_freq if callable(acc_freq) else settings["acc_freq"], settings["budget"])
        self._sums = Sums(backend, self._window, self._scaler, self._estimates_noise)

        self._step: MicroStep | None = None  # the block that is running
        self._stashes: list[Grads] = []  # one for each paused() that is open
        self._updating = self._broken = self._closed = False

        self._claim = Claim(backend, self._has_open_window, self._release)
        self._claim.check_available()
        startup.agree(backend, settings, self._schedulers, scaler, allreduce)
        self._ranks = startup.connect(
            backend, self._sums, self._parameters.everything(), overlap, self._scaler is not None, allreduce
        )
        self._claim.take()
        backend.attach()
        splits = self._window.acc_freq != 1 or self._ranks.size > 1
        self._batch_norms = backend.batch_norms() if splits else []

    @classmethod
    def from_config(
        cls, model: Any, optimizer: Any, mapping: Mapping[str, Any], **objects: Any
    ) -> Accumulator:
        """Build one from settings that `accum.arguments()` describes. `objects` are the other keywords."""
        settings = config.check(mapping, config.arguments())
        keywords = [name for name in inspect.signature(cls).parameters if name not in ("model", "optimizer")]
        for name, value in objects.items():
            if name not in keywords:
                raise config.unknown_key(name, value, keywords)
            if mapping.get(name) is not None:
                raise ConfigError(f"{name} is given both in the mapping and as a keyword. Keep one.")
        return cls(model, optimizer, **{**settings, **objects})

    @property
    def counters(self) -> Counters:
        """Totals since training began."""
        return self._totals.freeze()

    # A micro-step.

    def micro_step(self, last: bool | None = None) -> MicroStep:
        """The context for one forward and backward pass. A due update runs on leaving it.

        `last=True` closes the window here and `last=False` holds it open.
        """
        if last is not None and last not in (True, False):
            raise UsageError(f"last is {last!r}; it must be True, False or None.")
        return MicroStep(self, None if last is None else bool(last))

    def _enter(self, step: MicroStep) -> None:
        self._require_idle("micro_step()")
        if step._counted:
            raise UsageError("A micro-step runs once. Call acc.micro_step() again for the next.")
        if self._window.due:  # an exception after the last backward kept its block from closing it
            self._close_window(running=True)
        if not self._window.micro_steps:
            self._open_window()
        self._window.begin(self._totals.updates)
        self._backend.prepare()
        step._no_sync = self._backend.no_sync()
        if step._no_sync is not None:
            step._no_sync.__enter__()
        self._step = step

    def _open_window(self) -> None:
        self._follow_parameters()
        if self._backend.has_gradients():  # from a pass between windows, which is no part of this one
            self._backend.clear()
        if any(layer.training for layer in self._batch_norms):
            self._batch_norms = []
            warnings.warn(
                "BatchNorm in training mode normalises each micro-batch by itself, so accumulation cannot "
                "equal the large batch. Use LayerNorm or GroupNorm, or put it in eval mode.",
                stacklevel=4,
            )

    def _follow_parameters(self) -> None:
        if self._parameters.refresh():
            self._sums.adapt()
            self._ranks.adapt()

    def _backward(self, step: MicroStep, loss: Any, weight: Any, reduction: str) -> None:
        backend, window = self._backend, self._window
        if step is not self._step or step._counted or self._stashes or self._broken:
            self._require_usable("backward()")
            raise UsageError(
                "backward() runs at most once, inside its own `with acc.micro_step()` block and outside "
                "paused(). Add the losses up, or give each a micro-step."
            )
        summed = contribution.check_reduction(reduction)
        weight = contribution.check_weight(backend, weight, window.budget is not None)
        plain = weight if type(weight) is float else 0.0
        contributes = type(weight) is not float or weight > 0 or self._ranks.lockstep
        contribution.check_loss(backend, loss, needs_graph=contributes)
        if contributes and self._drops and not math.isfinite(backend.read(backend.to_scalar(loss))):
            log.warning("Dropped micro-step %d: its loss is not finite.", self._totals.local_micro_steps)
            contributes, plain = False, 0.0
        if contributes:
            self._require_undisturbed()
            backend.prepare()
            self._broken = True  # until the pass is known to have finished
            self._ranks.backward(loss, weight, summed, window.would_close(plain, step._last))
            self._broken = False
        self._count(step, plain)

    def _count(self, step: MicroStep, weight: float) -> None:
        step._counted = True
        self._window.count(weight, step._last)
        self._totals.local_micro_steps += 1

    def _require_undisturbed(self) -> None:
        if not self._sums.undisturbed():
            self._broken = True
            raise UsageError(_FAULTS[Fault.DISTURBED] + " acc.discard() drops this window.")

    def _exit(self, step: MicroStep, failed: bool) -> None:
        self._step = None
        if step._no_sync is not None:
            step._no_sync.__exit__(None, None, None)
        if failed or self._broken:
            return
        if not step._counted:
            if self._ranks.lockstep:
                raise UsageError(
                    "With FSDP2 every micro-step needs a backward(). Use weight=0 to leave one out."
                )
            self._require_undisturbed()
            self._count(step, 0.0)
        if self._window.due:
            step.update, _ = self._close_window(running=True)

    # The boundary.

    def flush(self) -> Update | None:
        """Apply the remainder, and return the last `Update` or None. Every rank calls it.

        A rank that has run out keeps joining the others' updates until all have.
        """
        self._require_idle("flush()")
        last = self._close_window(running=True)[0] if self._window.due else None
        others_running = True
        while others_running:
            update, others_running = self._close_window(running=False)
            last = update or last
        return last

    def _close_window(self, running: bool) -> tuple[Update | None, bool]:
        """Pool the window and apply it. Also says whether any rank has yet to reach `flush()`."""
        self._updating = True
        try:
            self._follow_parameters()
            aside = self._sums.aside
            pooled = self._ranks.pool(running, self._totals.updates + self._totals.skipped)
            self._forget_window()
            has_work = any(report.micro_steps for report in pooled.reports)
            update = self._update(pooled, aside or self._ranks.moves_gradients) if has_work else None
            return update, any(report.running for report in pooled.reports)
        finally:
            self._forget_window()
            self._backend.clear()
            self._updating = False

    def _update(self, pooled: Pooled, moved: bool) -> Update:
        backend, totals = self._backend, self._totals
        reports, grads, factor, blocks, squares = pooled
        values = grads if blocks is None else blocks
        if any(report.closed != reports[0].closed for report in reports):
            raise UsageError(
                f"The ranks have closed different numbers of windows: {[int(r.closed) for r in reports]}. "
                "Call load_state_dict() on every rank, with states of the same moment."
            )
        fault = next(((rank, Fault(int(r.fault))) for rank, r in enumerate(reports) if r.fault), None)
        weight = sum(report.weight for report in reports)
        loss = grad_norm = math.nan

        # Normalise and check. The factors for weight, SUM or AVG and loss scale wait for the clip's pass.
        if weight and fault is None:
            loss = sum(report.loss for report in reports) / weight
            raw_norm, unit = norm.measure(backend, values, self._ranks.shards, squares)
            factor = factor / weight * unit
            grad_norm = raw_norm * factor
        applied = math.isfinite(grad_norm)
        if applied and self._estimates_noise:
            self._noise.observe(self._ranks.small_batches(reports), grad_norm, weight)
        update = Update(
            index=totals.updates,
            applied=applied,
            micro_steps=int(sum(report.micro_steps for report in reports)),
            weight=weight,
            loss=loss,
            grad_norm=grad_norm,
            lrs=tuple([rate * self._lr_scale for rate in backend.rates()]),
            noise_scale=self._noise.estimate() if self._estimates_noise else None,
        )
        if not applied:
            self._skip(update, fault)
            return update

        factor *= normalize.clip_factor(grad_norm, self._max_grad_norm)
        if not norm.can_wait(backend, factor):
            norm.scale(backend, values, factor)
            factor = 1.0
        if moved:
            backend.set_gradients(grads)
        self._claim.may_step = True
        try:
            backend.step(self._lr_scale, factor)
        finally:
            self._claim.may_step = False
        if self._scaler is not None:
            backend.update_scaler(self._scaler, overflow=False)
        for scheduler in self._schedulers:
            scheduler.step()
        totals.record(update)
        if self._on_update is not None:
            self._on_update(update)
        return update

    def _skip(self, update: Update, fault: tuple[int, Fault] | None) -> None:
        self._totals.record(update)
        if fault is not None:
            where = f"On rank {fault[0]}: " if self._ranks.size > 1 else ""
            raise UsageError(f"{where}{_FAULTS[fault[1]]} The window was dropped.")
        if update.weight and self._scaler is not None:
            self._backend.update_scaler(self._scaler, overflow=True)
        if update.weight and self._raises:
            raise NonFiniteError(
                f"The gradient of update {update.index} is not finite (loss {update.loss:g}). The window was "
                'dropped and no weight changed. Lower the rate, check the data, or pass nonfinite="skip".'
            )
        reason = "its gradient is not finite" if update.weight else "its weight is 0"
        log.warning("Skipped the window of update %d: %s.", update.index, reason)
        if self._totals.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise NonFiniteError(
                f"{self._totals.skips_in_a_row} windows in a row were skipped, the last because {reason}. "
                "Check the data and the rate, and go back to a checkpoint if the model has diverged."
            )

    def _forget_window(self) -> None:
        self._window.reset()
        self._sums.forget()
        self._ranks.forget()

    # Between micro-steps.

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The context for validation, or for another accumulator's pass through this model.

        Gradients may be cleared or computed in it, and the open window comes back untouched.
        """
        self._require_usable("paused()")
        self._backend.prepare()
        with self._backend.no_sync() or nullcontext():
            self._stashes.append(self._sums.suspend())
            self._claim.may_clear = True
            try:
                yield
            finally:
                self._sums.resume(self._stashes.pop())
                self._claim.may_clear = bool(self._stashes)

    def discard(self) -> None:
        """Drop this rank's open window, and take its micro-steps off the count."""
        self._require_idle("discard()", allow_broken=True, allow_block=True)
        if self._step is not None and self._broken:
            self._step._counted = True  # the block whose backward failed goes with its window
        self._totals.local_micro_steps -= self._window.micro_steps
        self._drop_window()
        if self._step is not None:
            self._window.begin(self._totals.updates)

    def _drop_window(self) -> None:
        if self._broken:
            self._backend.recover()
        self._forget_window()
        self._backend.clear()
        self._broken = False

    def state_dict(self) -> dict[str, Any]:
        """This rank's counters and open window. Save the model, optimizer, scheduler and scaler as usual."""
        if self._broken:
            self._require_usable("state_dict()")
        self._follow_parameters()
        backend, sums, params = self._backend, self._sums, self._parameters.everything()
        saved = state.dump(backend, params, self._ranks, self._totals, self._noise)
        if self._window.micro_steps:
            sums.inspect()
            if sums.fault:
                raise UsageError(_FAULTS[sums.fault] + " acc.discard() drops this window.")
            stashed = self._stashes and not sums.aside and sums.gain is not None
            grads = self._stashes[0] if stashed else sums.gradients()
            saved["window"] = state.dump_window(backend, params, self._window, sums, grads)
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any] | Counters) -> None:
        """Go on from a saved state, or from bare `Counters`, in place of any open window."""
        self._require_idle("load_state_dict()", allow_broken=True)
        self._follow_parameters()
        loaded = state.parse(state_dict, self._backend, self._parameters.everything(), self._ranks)
        self._drop_window()
        self._totals, self._noise = loaded.totals, loaded.noise
        window = self._window
        window.micro_steps, window.weight, window.due = loaded.micro_steps, loaded.weight, loaded.due
        self._sums.restore(loaded.scalars, loaded.grads)

    def close(self) -> None:
        """Hand the optimizer back. The window must be closed first."""
        if self._closed:
            return
        self._require_idle("close()")
        if self._window.micro_steps:
            raise UsageError("close() would lose the open window. Call flush() or discard() first.")
        self._release()

    def _release(self) -> None:
        self._closed = True
        self._claim.release()
        self._backend.detach()

    # What may be called when.

    def _has_open_window(self) -> bool:
        return self._window.micro_steps > 0 or self._broken

    def _require_usable(self, call: str, allow_broken: bool = False) -> None:
        if self._closed:
            raise UsageError(f"{call} on an Accumulator that was closed or taken over. Build a new one.")
        if self._broken and not allow_broken:
            raise UsageError(
                f"{call} cannot go on: a backward pass failed or was disturbed, so the window's gradient is "
                "incomplete. Call acc.discard() first."
            )

    def _require_idle(self, call: str, allow_broken: bool = False, allow_block: bool = False) -> None:
        self._require_usable(call, allow_broken)
        if self._updating:
            raise UsageError(f"{call} cannot run during an update, as from on_update. Call it from the loop.")
        if self._stashes:
            raise UsageError(f"{call} cannot run under this accumulator's paused(). Leave that block first.")
        if self._step is not None and not allow_block:
            raise UsageError(f"{call} cannot run inside a micro_step() block. Leave that block first.")
