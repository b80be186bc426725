"""Runs DeePMD-kit's batches through an `Accumulator`, whole or in pieces."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..accumulator import Accumulator
from ..errors import AccumError
from ..window import Update
from . import metrics, pieces
from .frameworks import is_out_of_memory
from .metrics import Number, Record
from .pieces import Batch
from .settings import Settings
from .stock import Stock, log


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
    def __init__(self, stock: Stock, settings: Settings, on_update: Callable[[Update], object]) -> None:
        settings.check_run(stock.optimizer_type, stock.zero_stage, stock.ranks)
        self._stock, self._settings = stock, settings
        self._tasks: list[str] = stock.trainer.model_keys
        self._terms = {task: stock.terms(task) for task in self._tasks if settings.weighs_terms}
        self._auto = settings.max_atoms == "auto"
        self._max_atoms = settings.max_atoms if isinstance(settings.max_atoms, int) else None
        self._length = 1
        self._rate: Any = None
        self._held: list[Batch] = []
        self._piece: Batch | None = None  # the one whose forward or backward pass is running
        self.records: list[Record] = []
        self.acc = Accumulator(
            stock.wrapper,
            stock.optimizer,
            acc_freq=lambda _: self._length,
            max_grad_norm=settings.max_grad_norm,
            lr_scale=settings.lr_scale,
            nonfinite=settings.nonfinite,
            noise_scale=settings.noise_scale,
            on_update=on_update,
        )
        if settings.weighs_terms:
            stock.pad_batches()

    def begin(self, batches: int, rate: float) -> None:
        """Start a window. `rate` is the schedule's, which sets the loss's prefactors."""
        self._length = batches
        self._rate = self._stock.framework.rate_argument(rate)
        self._held, self.records = [], []

    def feed(self, batch: Batch, last: bool) -> Update | None:
        """Add a batch to the window. The `last` one closes it."""
        by_frames = self._settings.weight == "frames"
        if by_frames or self._auto:
            self._held.append(batch)
        if by_frames and not last:
            return None  # the atoms of the whole window decide each batch's share of the force term
        pools = self._window_pools() if by_frames else {}
        todo = self._held if by_frames else [batch]
        while True:
            try:
                return self._run(todo, pools, last)
            except Exception as error:
                if not self._shrink(error):
                    raise
            # Outside the handler, so that the traceback no longer holds the failed pass's tensors.
            self.acc.discard()
            self._stock.framework.free_memory()
            todo, self.records = self._held, []

    def _run(self, batches: list[Batch], pools: dict[str, Pool], last: bool) -> Update | None:
        shares = [share for batch in batches for share in self._shares(batch, pools.get(batch.task))]
        for share in shares:
            with self.acc.micro_step(last=last and share is shares[-1]) as step:
                self._piece = share.piece
                loss, errors = self._stock.forward(share.piece, self._rate)
                step.backward(loss if share.loss_factor == 1 else loss * share.loss_factor, share.weight)
                self._piece = None
                del loss
            self.records.append(Record(share.piece.task, share.weight, share.atom_weight, _detached(errors)))
        return step.update

    def _shrink(self, error: Exception) -> bool:
        """Halve the pieces if `error` calls for it."""
        piece, self._piece = self._piece, None
        if piece is None or self._settings.max_atoms is None or not is_out_of_memory(error):
            return False
        if piece.frames == 1:
            raise AccumError(
                f"One frame of {piece.width} atoms does not fit in memory, and a frame cannot be split. "
                "Use a smaller model or cutoff, or a device with more memory."
            ) from error
        if not self._auto:
            return False
        self._max_atoms = (piece.frames + 1) // 2 * piece.width
        log.warning(
            "accum: out of memory on %d frames; going on with max_atoms %d.", piece.frames, self._max_atoms
        )
        return True

    def _atoms(self, batch: Batch) -> int:
        terms, stock = self._terms[batch.task], self._stock
        types = stock.framework.numpy(batch.inputs["atype"])
        return pieces.count_atoms(types, terms, stock.excluded_types(batch.task))

    def _window_pools(self) -> dict[str, Pool]:
        totals = [0.0] * (2 * len(self._tasks))
        for batch in self._held:
            at = 2 * self._tasks.index(batch.task)
            totals[at] += batch.frames
            totals[at + 1] += self._atoms(batch)
        if self._stock.ranks > 1:
            totals = self._stock.framework.sum(totals)
        return {t: Pool(totals[2 * i], totals[2 * i + 1], totals[2 * i]) for i, t in enumerate(self._tasks)}

    def _shares(self, batch: Batch, pool: Pool | None) -> Iterator[Share]:
        parts = list(pieces.split(batch, self._max_atoms))
        if pool is None and len(parts) == 1:
            yield Share(parts[0], 1.0, 1.0, 1.0)
            return
        atoms = [self._atoms(part) for part in parts]
        pool = pool or Pool(batch.frames, sum(atoms), 1.0)
        for part, own in zip(parts, atoms, strict=True):
            per_atom = own * pool.frames / (pool.atoms * part.frames) if pool.atoms else 1.0
            factor = self._terms[batch.task].weigh(
                self._stock.backend, part.labels, per_atom, pool.frames / part.frames
            )
            weight = pool.weight * part.frames / pool.frames
            yield Share(part, weight, weight * per_atom, factor)

    def evaluate(self, batch: Batch, forward: Callable[[Batch], dict[str, Any]]) -> dict[str, Number]:
        """The errors of a validation batch, in pieces no larger than training's."""
        while True:
            try:
                records = []
                for share in self._shares(batch, None):
                    self._piece = share.piece
                    record = Record(batch.task, share.weight, share.atom_weight, forward(share.piece))
                    records.append(record.on_host())
                self._piece = None
                return metrics.pool(records, batch.task)
            except Exception as error:
                if not self._shrink(error):
                    raise
            self._stock.framework.free_memory()


def _detached(errors: dict[str, Any]) -> dict[str, Any]:
    return {name: value.detach() if hasattr(value, "detach") else value for name, value in errors.items()}
