"""Runs a trainer's model on a batch of any size, in passes that fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Generic, TypeVar

from ..backends import device_of
from ..plan import windows
from ..plan.passes import Part
from ..plan.regions import Region
from ..plan.windows import Load, Planned
from .cut_batch import CutBatch
from .cut_layers import cutting
from .executor import Executor
from .halo import Halo
from .keeping import Keeping
from .pooling import BatchLoss, Exchanges, SharedLoss
from .potential import B, Loss, Outputs, Potential
from .sizing import Sizer, too_large

T = TypeVar("T")
Paused = Callable[[], AbstractContextManager[Any]]


class Runner(Generic[B]):
    """The passes of one `potential` within one limit. `runs.updates.Updater` trains through one.

    `max_atoms` is a number, "auto" or None, and `setting` is what the user calls it. `max_frames` bounds a
    pass too. `readers` is how many processes this rank forks to read its data. `say` logs a line, and if
    the runner `announces`, one of those gives the limit once it is known.
    """

    def __init__(
        self,
        potential: Potential[B],
        max_atoms: int | str | None,
        *,
        training: bool = False,
        setting: str = "max_atoms",
        max_frames: float = math.inf,
        readers: int = 0,
        say: Callable[[str], object] = lambda _: None,
        announces: bool = False,
    ) -> None:
        self.potential, self._max_frames, self.say = potential, max_frames, say
        self.executor = Executor(device_of(potential.model), max_atoms, setting, readers)
        self._sizer = Sizer(potential, self.executor, training)
        self._has_told_of_a_cut, self._training = False, training
        self._keeping = Keeping(self.executor)
        self._announcement = f"accum: {'training' if training else 'evaluating'} with" * announces

    def measure(self, batches: Sequence[B], paused: Paused = nullcontext) -> None:
        """Find the limit for such batches, unless it is known. Training gives its accumulator's `paused`."""
        self._sizer.measure(batches, paused)
        if self._announcement and batches:
            self.say(f"{self._announcement} {self.describe()}.")
            self._announcement = ""

    def describe(self) -> str:
        """The limit, for a run's opening line."""
        return self.executor.describe("atoms")

    def fits(self, batch: B) -> bool:
        """Whether it may run in one pass."""
        return bool(self._sizer.sizes(batch).sum() <= self.executor.limit.fits)

    def is_expected_to_fit(self, batch: B) -> bool:
        """For a caller that cannot try again. On a GPU, `fits` lets larger batches try."""
        return bool(self._sizer.sizes(batch).sum() <= self.executor.limit.estimate)

    def load(self, batch: B, part: Part = Part(0), packs: bool = False) -> tuple[B, Load]:  # noqa: B008
        """The form in which the batch will run, and what the planner needs to know of it."""
        potential = self.potential
        if part.of == 1 and (quicker := potential.quicker_form(batch)) is not None and self.fits(quicker):
            batch = quicker
        atoms, is_local = potential.counts(batch).atoms.tolist(), potential.is_local(batch)
        kind, in_atoms = potential.packs_with(batch) if packs else None, is_local and part.of > len(atoms)
        costs = self._sizer.sizes(batch).tolist()
        return batch, Load(atoms, kind, is_local, part, in_atoms, costs, self._max_frames)

    @contextmanager
    def running(self, batch: B, size: float, frame: int | None = None) -> Iterator[None]:
        """Around the forward half of a pass of that `size`. `frame` is given if it is the pass's only one.

        If that frame does not fit, its layers run in pieces. As many atoms as there is room for keep their
        inner tensors, and only the rest are computed again in the backward pass.
        """
        if frame is None:
            self.executor.starting(size)
            yield
            return
        with self._cutting(batch, frame, size):
            yield

    def running_region(self, batch: B, region: Region, halo: Halo) -> AbstractContextManager[None]:
        """The same for this rank's region of a batch that all ranks share."""
        counts = self.potential.counts(batch)
        share = max(region.centres / counts.atoms.sum(), len(region.edges) / counts.edges.sum())
        size = float(self._sizer.sizes(batch).sum() * share)
        return self._cutting(batch, int(counts.atoms.argmax()), size, region, halo)

    @contextmanager
    def _cutting(
        self, batch: B, frame: int, size: float, region: Region | None = None, halo: Halo | None = None
    ) -> Iterator[None]:
        """Around the forward half of a pass on that frame, or on a region of the batch."""
        potential, limit = self.potential, self.executor.limit
        layers, counts = potential.layers(batch), potential.counts(batch)
        atoms = at_a_time = region.centres if region else int(counts.atoms[frame])
        if size > limit.fits:
            at_a_time = max(math.floor(limit.best * atoms / size), 1) if layers else atoms
            how = f"runs its layers on {at_a_time} at a time" if layers else ""
            self._tell_of_a_cut(int(counts.atoms[frame]), how)
        is_cut, whole, keep = at_a_time < atoms, size, 0.0
        if is_cut and limit.auto:
            whole = size if region else float(self._sizer.sizes(batch, whole=True)[frame])
            keep = self._keeping.expected_share(whole)
        is_least = (at_a_time == 1 and not keep) or not (layers or potential.is_local(batch))
        message = too_large(potential, batch, frame, is_cut) if is_least else ""
        expected = size * at_a_time / atoms + whole * keep if is_cut else size
        self.executor.starting(expected, message, whole=not is_cut)
        if is_cut and limit.auto and self._training and not is_least:
            rows = [each[frame] for each in (counts.atoms, counts.edges, counts.angles) if each is not None]
            rows += [region.centres, len(region.nodes), len(region.edges)] if region else []
            keep = self._keeping.measured_share(whole, potential.kind(batch), rows, lambda: cutter.least_kept)
        trained = list(potential.model.parameters()) if is_cut and self._training else []
        with cutting(layers if is_cut or halo else (), at_a_time, keep, halo, trained) as cutter:
            yield

    def _tell_of_a_cut(self, atoms: int, how: str) -> None:
        if not self._has_told_of_a_cut:
            self._has_told_of_a_cut = True
            self.say(
                f"accum: a frame of {atoms} atoms {how or 'runs whole, since this model cannot be cut'}."
            )

    def predict_piece(self, batch: B, load: Load, frames: slice, around: Paused = nullcontext) -> Outputs:
        """One forward pass on those frames, inside the context `around()`."""
        whole = frames.stop - frames.start == len(load.sizes)
        only = frames.start if frames.stop - frames.start == 1 else None
        with self.running(batch, sum(load.cost_of_each[frames]), only), around():
            return self.potential.predict(batch if whole else self.potential.take(batch, frames))

    def pieces(self, batch: B) -> list[tuple[slice, Callable[[], Outputs]]]:
        """The frames of each piece, with its forward pass. This is for use inside `executor.run`."""
        batch, load = self.load(batch)
        plan = windows.of_batch(0, load._replace(divisible=False), self.executor.limit)
        every = plan.pieces or [slice(0, len(load.sizes))]
        return [(frames, partial(self.predict_piece, batch, load, frames)) for frames in every]

    def cut(
        self, batch: B, load: Load, plan: Planned, loss: BatchLoss[B], around: Paused = nullcontext
    ) -> CutBatch:
        """The batch in the pieces of `plan`. Each forward pass runs inside the context `around()`."""
        assert plan.pieces
        if not plan.in_units:
            predict = partial(self.predict_piece, batch, load, around=around)
            return CutBatch.of_frames(self.potential, batch, plan.pieces, predict, loss)
        pieces, costs = self.potential.atom_pieces(batch), load.cost_of_units()

        def predict_atoms(atoms: slice) -> Outputs:
            frame = load.item_of(atoms.start)
            message = too_large(self.potential, batch, frame, True) if atoms.stop - atoms.start == 1 else ""
            self.executor.starting(float(costs[atoms].sum()), message)
            with around():
                return pieces.predict(atoms)

        return CutBatch.of_atoms(self.potential, batch, plan.pieces, predict_atoms, pieces.combine, loss)

    # Passes that train nothing.

    def predict(self, batch: B, exchanges: Exchanges | None = None) -> Outputs:
        """The outputs of the whole batch, without a graph.

        With `exchanges`, every rank calls it with the same batch, runs a part, and gets all the outputs.
        """
        part = Part(0, exchanges.rank, exchanges.ranks) if exchanges else Part(0)

        def attempt() -> Outputs:
            own, load = self.load(batch, part)
            plan = windows.of_batch(0, load, self.executor.limit)
            if plan.pieces is None:
                outputs = self.predict_piece(own, load, slice(0, len(load.sizes)))
                return {name: value.detach() for name, value in outputs.items()}
            loss = (
                SharedLoss(self.potential, own, exchanges, 0, 0)
                if exchanges
                else BatchLoss(self.potential, own)
            )
            return self.cut(own, load, plan, loss).predict() if plan.pieces else loss.settle({})

        return self._evaluating(batch, attempt, nullcontext)

    def loss(self, batch: B, paused: Paused = nullcontext) -> Loss:
        """The loss of a batch that is not trained on."""

        def attempt() -> Loss:
            own, load = self.load(batch)
            plan, loss = windows.of_batch(0, load, self.executor.limit), BatchLoss(self.potential, own)
            if plan.pieces is None:
                with self.running(own, load.cost, 0 if len(load.sizes) == 1 else None):
                    return self.potential.losses([own])[0]
            return loss(self.cut(own, load, plan, loss).predict())

        return self._evaluating(batch, attempt, paused)

    def _evaluating(self, batch: B, attempt: Callable[[], T], paused: Paused) -> T:
        self.measure([batch], paused)
        result = self.executor.run(attempt)
        self.executor.finished()
        return result
