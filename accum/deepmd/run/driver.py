"""Runs DeePMD-kit's batches through an `Accumulator`, whole or in pieces."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ... import AccumError, Accumulator, Update
from ..data.batch import Batch, split
from ..data.terms import count_atoms
from ..input.settings import Settings
from ..internals import log
from ..trainers import Trainer
from . import metrics
from .limit import Limit
from .metrics import Record


class Pool(NamedTuple):
    """The frames that act as one batch, and the weight that they have together."""

    frames: float
    atoms: float
    weight: float


class Share(NamedTuple):
    piece: Batch
    weight: float
    atom_weight: float
    loss_factor: float


class Driver:
    def __init__(self, trainer: Trainer, settings: Settings, on_update: Callable[[Update], object]) -> None:
        settings.check_run(trainer.optimizer_type, trainer.zero_stage, trainer.ranks)
        self._trainer, self._settings = trainer, settings
        self._tasks = trainer.tasks
        self._terms = {
            task: trainer.terms(task)
            for task in self._tasks
            if (settings.max_atoms is not None or settings.weight == "frames")
        }
        self._max_atoms = settings.max_atoms if isinstance(settings.max_atoms, int) else None
        self._length = 1
        self.limit = Limit(trainer, settings)
        self.before_pass: Callable[[], object] = lambda: None
        """Called before each training pass through the model. It may raise, to abandon the window."""
        self._piece: Batch | None = None  # the one whose forward or backward pass is running
        self.records: list[Record] = []
        self.acc = Accumulator(
            trainer.wrapper,
            trainer.optimizer,
            acc_freq=lambda _: self._length,
            max_grad_norm=settings.max_grad_norm,
            lr_scale=settings.lr_scale,
            nonfinite=settings.nonfinite,
            noise_scale=settings.noise_scale,
            on_update=on_update,
        )
        if settings.max_atoms is not None or settings.weight == "frames":
            trainer.pad_batches()

    def run(self, window: list[Batch], rate: float) -> Update:
        """Make one update from this rank's batches. `rate` is the schedule's, and sets the prefactors."""
        self._length = len(window)
        pools = self._window_pools(window) if self._settings.weight == "frames" else {}
        while True:
            try:
                return self._run(window, pools, rate)
            except Exception as error:
                if not self._shrink(error):
                    raise
            # Outside the handler, so that the traceback no longer holds the failed pass's tensors.
            self.acc.discard()
            self._trainer.framework.free_memory()

    def advice(self, atoms: float | None, batches: int) -> str:
        """For the opening line, given the atoms in a typical batch and this rank's batches in a window."""
        if self._settings.pack or self._trainer.zero_stage >= 2 or batches < 2 or not atoms or atoms > 100:
            return ""
        return '. The batches are small: "pack": true with "max_atoms": "auto" in training.accum is faster'

    def _run(self, window: list[Batch], pools: dict[str, Pool], rate: float) -> Update:
        self.records = []
        shares = [share for batch in window for share in self._shares(batch, pools.get(batch.task))]
        for share in shares:
            with self.acc.micro_step(last=share is shares[-1]) as step:
                self.before_pass()
                self._piece = share.piece
                loss, errors = self._trainer.forward(share.piece, rate)
                step.backward(loss if share.loss_factor == 1 else loss * share.loss_factor, share.weight)
                self._piece = None
                del loss
            self.records.append(Record(share.piece.task, share.weight, share.atom_weight, _detached(errors)))
        assert step.update is not None
        return step.update

    def _shrink(self, error: Exception) -> bool:
        """Halve the pieces if `error` calls for it."""
        piece, self._piece = self._piece, None
        if (
            piece is None
            or self._settings.max_atoms is None
            or not self._trainer.framework.is_out_of_memory(error)
        ):
            return False
        if piece.frames == 1:
            raise AccumError(
                f"One frame of {piece.width} atoms does not fit in memory, and a frame cannot be split. "
                "Use a smaller model or cutoff, or a device with more memory."
            ) from error
        if self._settings.max_atoms != "auto":
            return False
        self._max_atoms = (piece.frames + 1) // 2 * piece.width
        log.warning(
            "accum: out of memory on %d frames; going on with max_atoms %d.", piece.frames, self._max_atoms
        )
        return True

    def _atoms(self, batch: Batch) -> int:
        terms, trainer = self._terms[batch.task], self._trainer
        types = trainer.framework.numpy(batch.inputs["atype"])
        return count_atoms(types, terms, trainer.excluded_types(batch.task))

    def _window_pools(self, window: list[Batch]) -> dict[str, Pool]:
        totals = [0.0] * (2 * len(self._tasks))
        for batch in window:
            at = 2 * self._tasks.index(batch.task)
            totals[at] += batch.frames
            totals[at + 1] += self._atoms(batch)
        if self._trainer.ranks > 1:
            totals = self._trainer.framework.sum(totals)
        return {t: Pool(totals[2 * i], totals[2 * i + 1], totals[2 * i]) for i, t in enumerate(self._tasks)}

    def _shares(self, batch: Batch, pool: Pool | None) -> Iterator[Share]:
        parts = list(split(batch, self._max_atoms))
        if pool is None and len(parts) == 1:
            yield Share(parts[0], 1.0, 1.0, 1.0)
            return
        atoms = [self._atoms(part) for part in parts]
        pool = pool or Pool(batch.frames, sum(atoms), 1.0)
        for part, own in zip(parts, atoms, strict=True):
            per_atom = own * pool.frames / (pool.atoms * part.frames) if pool.atoms else 1.0
            terms, summed = self._terms[batch.task], pool.frames / part.frames
            for name, factor in terms.factors(per_atom, summed).items():
                if name in part.labels and factor != 1:
                    part.labels[name] = self._trainer.scaled_flag(part.labels[name], factor)
            weight = pool.weight * part.frames / pool.frames
            yield Share(part, weight, weight * per_atom, summed if terms.all_summed else 1.0)

    def evaluate(self, batch: Batch, rate: float) -> dict[str, float]:
        """The errors of a batch that is not trained on, in pieces no larger than training's."""
        while True:
            try:
                records = []
                for share in self._shares(batch, None):
                    self._piece = share.piece
                    errors = self._trainer.forward(share.piece, rate, learning=False)[1]
                    records.append(Record(batch.task, share.weight, share.atom_weight, errors).on_host())
                    del errors
                self._piece = None
                return metrics.pool(records, batch.task)
            except Exception as error:
                if not self._shrink(error):
                    raise
            self._trainer.framework.free_memory()


def _detached(errors: dict[str, Any]) -> dict[str, Any]:
    return {name: value.detach() if hasattr(value, "detach") else value for name, value in errors.items()}
