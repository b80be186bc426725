"""The one place that orders an update."""

from __future__ import annotations

import inspect
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from . import backends, config, ranks
from .backends.base import Collective
from .errors import ConfigError, NonFiniteError, UsageError, says_out_of_memory
from .lifecycle import ONCE, Lifecycle
from .ownership import Claim, check_steppable
from .parameters import Parameters
from .passes import pieces, splitting
from .passes.executor import Executor
from .ranks.layout import Pooled
from .sums import norm
from .sums.losses import PLAIN, Weights, losses_of, weights_of
from .sums.noise import NoiseScale
from .sums.open import Sums
from .sums.report import FAULTS, Fault, Tally
from .sums.saved import Saver
from .sums.stores import Aside
from .window import Counters, Totals, Update, Window

log = logging.getLogger("accum")

MAX_SKIPS_IN_A_ROW = 100


def _as_list(value: Any) -> list[Any]:
    """One object or several as a list, without repeats."""
    items = [] if value is None else value if isinstance(value, list | tuple) else [value]
    return list({id(item): item for item in items}.values())


def _identity(function: Any) -> object:
    """What a function has in common with those that the same line of a loop makes."""
    function = getattr(function, "func", function)
    return getattr(function, "__code__", type(function))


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
        With `reduction="sum"` the loss is already summed over it. Two mappings give each term of a loss
        a weight of its own.
        """
        self._acc._backward(self, loss, weight, reduction)

    def backward_pieces(
        self,
        forward: Callable[[Any], Any],
        pieces: Iterable[Any],
        loss: Callable[[Any], Any],
        weight: Any = 1,
    ) -> Any:
        """Add the gradient of `loss(joined)`, where `joined` is every `forward(piece)` joined along axis 0.

        One piece's graph is alive at a time. Returns the loss, detached.
        """
        return self._acc._backward_pieces(self, forward, pieces, loss, weight)

    def backward_split(
        self, forward: Callable[[slice], Any], sizes: Any, loss: Callable[[Any], Any], weight: Any = 1
    ) -> Any:
        """`backward_pieces`, in pieces that fit. `forward` gets a slice of the batch's items.

        `sizes` has a number for each item: its atoms, edges or tokens. Returns the loss, detached.
        """
        return self._acc._backward_split(self, forward, sizes, loss, weight)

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
        on_gradients: Callable[[], object] | None = None,
        group: Any = None,
        allreduce: Collective | None = None,
        overlap: bool = False,
        noise_scale: bool = False,
        max_size: float | str | None = "auto",
    ) -> None:
        given = {
            "acc_freq": None if callable(acc_freq) else acc_freq,
            "budget": budget,
            "lr_scale": lr_scale,
            "max_grad_norm": max_grad_norm,
            "nonfinite": nonfinite,
            "overlap": overlap,
            "noise_scale": noise_scale,
            "max_size": max_size,
        }
        settings = config.check(given, config.arguments())
        for name, function in (
            ("on_update", on_update),
            ("on_gradients", on_gradients),
            ("allreduce", allreduce),
        ):
            if function is not None and not callable(function):
                raise ConfigError(f"{name} is {function!r}, but it must be a function.")
        self._backend = backend = backends.detect(model, _as_list(optimizer), group, allreduce is not None)
        self._schedulers = _as_list(scheduler)
        check_steppable(backend.optimizers.guarded, self._schedulers)
        self._parameters = Parameters(backend)
        adapted = backend.scaler(scaler)
        if scaler is not None and adapted is None:
            raise ConfigError(f"scaler is a {type(scaler).__name__}; pass the GradScaler of {backend.name}.")
        self._scaler = adapted if adapted and adapted.enabled else None
        self._lr_scale = float(settings["lr_scale"])
        self._clip: Callable[[float], float] = lambda size: norm.clip_factor(size, settings["max_grad_norm"])
        self._drops = nonfinite == "drop"
        self._raises = nonfinite == "raise" or (nonfinite == "auto" and self._scaler is None)
        self._on_update, self._on_gradients = on_update, on_gradients
        self._estimates_noise = settings["noise_scale"]
        self._noise = NoiseScale()
        self._totals = Totals()
        self._window = Window(acc_freq if callable(acc_freq) else settings["acc_freq"], settings["budget"])
        self._sums = Sums(backend, self._window, self._scaler, self._estimates_noise)
        self._experience: dict[object, pieces.Experience] = {}  # by loss function
        self._max_size = settings["max_size"]
        self._executors: dict[object, Executor] = {}  # by forward function
        self._told_of_two_passes = False
        self._lifecycle = Lifecycle()
        self._step: MicroStep | None = None  # the block that is running

        self._claim = Claim(backend.optimizers, self._lifecycle, self._release)
        self._claim.check_available()
        ranks.agree(backend, settings, self._schedulers, scaler, allreduce)
        self._ranks = ranks.connect(backend, self._sums, self._parameters.everything(), overlap, allreduce)
        self._claim.take(self._schedulers)
        backend.model.attach()
        self._batch_norms = backend.model.batch_norms()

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
        self._lifecycle.check("micro_step")
        if step._counted:
            raise UsageError("A micro-step runs once. Call acc.micro_step() again for the next.")
        if self._window.due:  # an exception after the last backward kept its block from closing it
            self._close_window(running=True)
        if not self._window.micro_steps:
            self._open_window()
        self._window.begin(self._totals.updates)
        self._backend.model.prepare()
        step._no_sync = self._backend.model.no_sync()
        if step._no_sync is not None:
            step._no_sync.__enter__()
        self._lifecycle.go("micro_step")
        self._step = step

    def _open_window(self) -> None:
        gradients = self._backend.gradients
        if gradients.exist(gradients.params):  # from a pass between windows, which is no part of this one
            gradients.clear(gradients.params)
        self._parameters.drop_strays()
        if self._batch_norms and (self._window.acc_freq != 1 or self._ranks.size > 1):
            self._warn_of_batch_norm()

    def _warn_of_batch_norm(self) -> None:
        if any(layer.training for layer in self._batch_norms):
            self._batch_norms = []
            warnings.warn(
                "BatchNorm in training mode normalises each micro-batch by itself, so accumulation cannot "
                "equal the large batch. Use LayerNorm or GroupNorm, or put it in eval mode.",
                stacklevel=5,
            )

    def _follow_parameters(self) -> None:
        if new := self._parameters.refresh():
            self._backend.gradients.clear(new)  # this runs before each pass, so none of that is the window's
            self._sums.adapt()
            self._ranks.adapt(self._parameters.everything())

    def _admit(self, step: MicroStep, weight: Any, reduction: str) -> Weights:
        self._lifecycle.check("backward")
        if step is not self._step:
            raise UsageError(ONCE)
        weights = weights_of(self._backend, weight, reduction, self._window.budget is not None)
        if self._ranks.no_terms and weights.names != [PLAIN]:
            raise UsageError(self._ranks.no_terms)
        self._sums.check_kind(weights)
        return weights

    def _backward(self, step: MicroStep, loss: Any, weight: Any, reduction: str) -> None:
        backend = self._backend
        has_terms = not backend.scalars.is_tensor(loss) and isinstance(loss, Mapping)
        if has_terms and not isinstance(weight, Mapping):
            weight = dict.fromkeys(loss, weight)
        weights = self._admit(step, weight, reduction)
        losses = losses_of(backend, loss, weights)
        kept = not self._drops or all(
            map(math.isfinite, backend.read([backend.scalars.of(losses[name]) for name in weights.active]))
        )
        if kept and weights.active:
            closing = self._window.would_close(weights.first.known, step._last)
            self._ranks.check(losses, closing)
            self._begin_pass()
            self._ranks.backward(losses, weights, closing)
        else:
            self._lifecycle.go("backward")
        self._count(step, weights.first.known, kept)

    def _admit_pieces(self, step: MicroStep, weight: Any, call: str) -> Weights:
        weights = self._admit(step, weight, "mean")
        self._refuse_if_sharded(call)
        return weights

    def _refuse_if_sharded(self, call: str) -> None:
        if self._backend.model.sharded:
            raise UsageError(f"FSDP2 needs the same passes on every rank, so it cannot run {call}. Use DDP.")

    def _backward_pieces(self, step: MicroStep, forward: Any, parts: Any, loss: Any, weight: Any) -> Any:
        weights = self._admit_pieces(step, weight, "backward_pieces()")
        if isinstance(parts, Iterable) and not isinstance(parts, pieces.DescribedPieces):
            parts = list(parts)
        if not (callable(forward) and callable(loss) and isinstance(parts, list) and parts):
            raise UsageError(
                "backward_pieces() takes a function of a piece, at least one piece, and a function of the "
                "joined outputs, such as (model, x.split(4), lambda out: loss_fn(out, y))."
            )
        return self._run_pieces(step, forward, parts, loss, weights)

    def _backward_split(self, step: MicroStep, forward: Any, sizes: Any, loss: Any, weight: Any) -> Any:
        weights = self._admit_pieces(step, weight, "backward_split()")
        if not (callable(forward) and callable(loss)):
            raise UsageError(
                "backward_split() takes a function of a slice of the items, their sizes, and a function of "
                "the joined outputs, such as (lambda at: model(x[at]), [1] * len(x), lambda out: f(out, y))."
            )
        split = self._split(forward, sizes, training=True)
        self._follow_parameters()
        split.size_up(self.paused)
        return split.run(lambda parts: self._run_pieces(step, split.forward, parts, loss, weights))

    def _split(self, forward: Any, sizes: Any, training: bool) -> splitting.Split:
        """Each function has a limit of its own, and another for passes that do not train."""
        if (executor := self._executors.get(key := (_identity(forward), training))) is None:
            executor = self._executors[key] = Executor(self._backend.device, self._max_size, "max_size")
        return splitting.Split(self._backend, executor, forward, splitting.checked(sizes))

    def _run_pieces(
        self, step: MicroStep, forward: Any, parts: list[Any], loss: Any, weights: Weights
    ) -> Any:
        backend, unfinished = self._backend, True
        batch = pieces.PiecedBatch(
            backend, forward, parts, lambda joined: losses_of(backend, loss(joined), weights)
        )
        experience = self._experience.setdefault(_identity(loss), pieces.Experience())
        if len(parts) > 1:
            self._warn_of_batch_norm()

        def run(sink: pieces.Sink) -> tuple[dict[str, Any], bool]:
            nonlocal unfinished
            outcome, unfinished = batch.run(sink, experience, self._drops), False
            return outcome

        self._begin_pass()
        try:
            losses, kept = self._sums.backward_pieces(run, weights)
        except Exception as error:
            if unfinished and (isinstance(error, UsageError) or says_out_of_memory(error)):
                self._lifecycle.go("undo")  # the batch's gradients never reached the window
                if not self._window.micro_steps:
                    self._lifecycle.go("discard")
            raise
        self._count(step, weights.first.known, kept)
        if batch.why_twice and not self._told_of_two_passes:
            self._told_of_two_passes = True
            log.warning("accum: pieces run twice, which is exact but slower, because %s.", batch.why_twice)
        detached = {name: backend.replay.value(tensor) for name, tensor in losses.items()}
        return detached.get(PLAIN, detached)

    def _begin_pass(self) -> None:
        """From here on, an exception breaks the window."""
        self._follow_parameters()
        self._backend.model.prepare()
        self._lifecycle.go("backward")
        if not self._sums.intact():
            raise UsageError(FAULTS[Fault.DISTURBED] + " acc.discard() drops this window.")

    def _count(self, step: MicroStep, weight: float, kept: bool = True) -> None:
        if not kept:
            log.warning("Dropped micro-step %d: its loss is not finite.", self._totals.local_micro_steps)
        self._lifecycle.go("count")
        step._counted = True
        self._window.count(weight * kept, step._last)
        self._totals.local_micro_steps += 1

    def _exit(self, step: MicroStep, failed: bool) -> None:
        lifecycle, self._step = self._lifecycle, None
        if step._no_sync is not None:
            step._no_sync.__exit__(None, None, None)
        try:
            if not failed and lifecycle.allows("backward"):  # a block without one adds only length
                if self._backend.model.sharded:
                    raise UsageError(
                        "With FSDP2 every micro-step needs a backward(). Use weight=0 to leave one out."
                    )
                self._begin_pass()
                self._count(step, 0.0)
        finally:
            lifecycle.go("leave")
        if self._window.due and not failed:
            step.update, _ = self._close_window(running=True)

    # The boundary.

    def flush(self) -> Update | None:
        """Apply the remainder, and return the last `Update` or None. Every rank calls it.

        A rank that has run out keeps joining the others' updates until all have.
        """
        self._lifecycle.check("flush")
        last = self._close_window(running=True)[0] if self._window.due else None
        others_running = True
        while others_running:
            update, others_running = self._close_window(running=False)
            last = update or last
        return last

    def _close_window(self, running: bool) -> tuple[Update | None, bool]:
        """Pool the window and apply it. Also says whether any rank has yet to reach `flush()`."""
        self._lifecycle.go("pool")
        try:
            self._follow_parameters()
            pooled = self._pool(running)
            self._forget_window()  # so that on_update sees none
            return self._update(pooled) if pooled.tally.micro_steps else None, pooled.tally.running
        finally:
            self._drop_window()
            self._lifecycle.go("finish")

    def _pool(self, running: bool) -> Pooled:
        return self._ranks.pool(running, self._totals.updates + self._totals.skipped)

    def _update(self, pooled: Pooled) -> Update:
        tally, totals = pooled.tally, self._totals
        if len(set(closed := [int(report.closed) for report in tally.reports])) > 1:
            raise UsageError(
                f"The ranks have closed different numbers of windows: {closed}. "
                "Call load_state_dict() on every rank, with states of the same moment."
            )
        applied = False
        try:
            if tally.usable and self._on_gradients is not None:
                pooled = self._show_gradients(pooled, self._on_gradients)
            update, factor = self._measure(pooled)
            if update.applied:
                self._apply(pooled, factor * self._clip(update.grad_norm))
            applied = update.applied
        finally:  # whatever raises from here on, the counters say what became of the window
            totals.record(tally.micro_steps, tally.weight, applied)
        if not applied:
            self._skip(update, tally)
            return update
        if self._scaler is not None:
            self._scaler.update(overflow=False)
        for scheduler in self._schedulers:
            scheduler.step()
        self._lifecycle.go("report")
        if self._on_update is not None:
            self._on_update(update)
        return update

    def _show_gradients(self, pooled: Pooled, on_gradients: Callable[[], object]) -> Pooled:
        gradients = self._backend.gradients
        norm.scale(self._backend, pooled.memory, pooled.factor)
        if not pooled.in_place:
            gradients.set(pooled.grads)
        on_gradients()
        edited = Aside(gradients)  # in float32, for the norm and the clip
        edited.collect(1.0)
        return Pooled(pooled.tally, edited.grads())

    def _measure(self, pooled: Pooled) -> tuple[Update, float]:
        """What the window comes to, and its factor for weight, SUM or AVG and loss scale."""
        tally, factor, grad_norm = pooled.tally, pooled.factor, math.nan
        if tally.usable:
            raw_norm, divisor = norm.measure(self._backend, pooled.memory, self._ranks.shards, pooled.squares)
            factor *= divisor
            grad_norm = raw_norm * factor
        applied = math.isfinite(grad_norm)
        if applied and self._estimates_noise:
            self._noise.observe(self._ranks.small_batches(tally.reports), grad_norm, tally.weight)
        update = Update(
            index=self._totals.updates,
            applied=applied,
            micro_steps=tally.micro_steps,
            weight=tally.weight,
            loss=tally.loss,
            grad_norm=grad_norm,
            lrs=tuple([rate * self._lr_scale for rate in self._backend.optimizers.rates()]),
            noise_scale=self._noise.estimate() if self._estimates_noise else None,
            terms=tally.terms,
        )
        return update, factor

    def _apply(self, pooled: Pooled, factor: float) -> None:
        """One pass normalises and clips."""
        backend, optimizers = self._backend, self._backend.optimizers
        norm.scale(backend, pooled.memory, factor)
        if not pooled.in_place:
            backend.gradients.set(pooled.grads)
        self._lifecycle.go("apply")
        self._parameters.drop_strays()
        backend.model.updating()
        rates = optimizers.settings() if self._lr_scale != 1 else []
        try:
            if rates:
                optimizers.configure([rate * self._lr_scale for rate in rates])
            for optimizer in optimizers.stepped:
                optimizer.step()
        finally:
            if rates:
                optimizers.configure(rates)

    def _skip(self, update: Update, tally: Tally) -> None:
        if tally.fault is not None:
            where = f"On rank {tally.fault[0]}: " if self._ranks.size > 1 else ""
            raise UsageError(f"{where}{FAULTS[tally.fault[1]]} The window was dropped.")
        if tally.usable and self._scaler is not None:
            self._scaler.update(overflow=True)
        if tally.usable and self._raises:
            raise NonFiniteError(
                f"The gradient of update {update.index} is not finite (loss {update.loss:g}). The window was "
                'dropped and no weight changed. Lower the rate, check the data, or pass nonfinite="skip".'
            )
        reason = "its gradient is not finite" if tally.usable else "its weight is 0"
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

    def _drop_window(self) -> None:
        if self._lifecycle.broken:
            self._backend.model.recover()
        self._forget_window()
        self._backend.gradients.clear(self._backend.gradients.params)

    # Between micro-steps.

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The context for validation, or for another accumulator's pass through this model.

        Gradients may be cleared or computed in it, and the open window comes back untouched.
        """
        self._lifecycle.check("paused")
        self._backend.model.prepare()
        with self._backend.model.no_sync() or nullcontext(), self._sums.set_aside():
            self._lifecycle.pause()
            try:
                yield
            finally:
                self._lifecycle.resume()

    def forward_split(self, forward: Callable[[slice], Any], sizes: Any) -> Any:
        """What `forward` gives for all the items, joined along axis 0 and detached, from passes that fit.

        `forward` and `sizes` are as in `backward_split`. `forward` may take derivatives, as for forces. The
        open window is untouched.
        """
        self._lifecycle.check("paused", "forward_split()")
        self._refuse_if_sharded("forward_split()")
        if not callable(forward):
            raise UsageError(
                "forward_split() takes a function of a slice of the items, and their sizes, such as "
                "(lambda at: model(x[at]), [1] * len(x))."
            )
        split = self._split(forward, sizes, training=False)
        with self.paused():
            return split.predict(self._warn_of_batch_norm)

    def discard(self) -> None:
        """Drop this rank's open window, and take its micro-steps off the count."""
        self._lifecycle.check("discard")
        self._totals.local_micro_steps -= self._window.micro_steps
        self._drop_window()
        self._lifecycle.go("discard")
        if self._step is not None:
            self._window.begin(self._totals.updates)

    def _saver(self) -> Saver:
        if self._lifecycle.state not in ("paused", "closed"):
            self._follow_parameters()
        params = self._parameters.everything()
        return Saver(
            self._backend,
            params,
            self._ranks.rank,
            self._ranks.size,
            self._window,
            self._sums,
            self._ranks.no_terms,
        )

    def state_dict(self) -> dict[str, Any]:
        """This rank's counters and open window. Save the model, optimizer, scheduler and scaler as usual."""
        paused = self._lifecycle.check("state_dict") == "paused"
        return self._saver().dump(self._totals, self._noise, paused)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Counters) -> None:
        """Go on from a saved state, or from bare `Counters`, in place of any open window."""
        self._lifecycle.check("load_state_dict")
        self._totals, self._noise, reopen = self._saver().parse(state_dict)
        self._drop_window()
        self._lifecycle.go("load_state_dict")
        if reopen is not None:
            reopen()
            self._lifecycle.go("restore")

    def close(self) -> None:
        """Hand the optimizer back. The window must be closed first."""
        if self._lifecycle.check("close") != self._lifecycle.state:
            self._release()

    def _release(self) -> None:
        self._lifecycle.end()
        self._claim.release()
        self._backend.model.detach()
