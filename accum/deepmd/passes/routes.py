"""The way that each batch takes through its task's model, and what a pass there costs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from ...passes.cut_layers import cutting
from ...passes.executor import Executor
from ...plan import graphs, passes
from ...plan.graphs import NOBODY
from ...plan.windows import Load
from .. import patches
from ..data.batch import LoadedBatch, Tensors
from ..data.neighbours import TiedGraph
from ..internals import log
from ..trainers import Trainer
from . import joining, layers
from .lower import Lower, lower_of
from .questions import GraphQuestion, Question, WholeQuestion

_TRIAL = 16  # atoms
_SEARCH_BYTES = 64  # that stock's search takes for each pair of an atom and an image


def lowers_of(trainer: Trainer) -> dict[str, Lower]:
    """Of the tasks whose batches can become graphs. ZeRO 2 and 3 need the wrapper's own `forward`."""
    found = {}
    for task in trainer.tasks if trainer.zero_stage < 2 else ():
        model = trainer.inner.model[task]
        if trainer.compute.knows_loss(task) and (
            lower := lower_of(getattr(model, "original_model", model), trainer.package)
        ):
            found[task] = lower
    return found


@contextmanager
def _in_pieces(model: Any, atoms: int) -> Iterator[None]:
    """Run the model's layers in pieces. DPA-4's compiled graph calls no layers, so it is not used."""
    with ExitStack() as stack:
        if hasattr(model, "should_use_compile"):
            stack.enter_context(patches.SHOULD_COMPILE.replace(lambda: False, on=model))
        stack.enter_context(cutting(layers.layers_of(model), atoms))
        yield


class Router:
    def __init__(self, trainer: Trainer, executor: Executor) -> None:
        self._trainer, self._executor, self._limit = trainer, executor, executor.limit
        self._lowers = lowers_of(trainer)
        self._compiled = {t for t, lower in self._lowers.items() if lower.model is not trainer.inner.model[t]}
        self._layered = {t for t, lower in self._lowers.items() if layers.layers_of(lower.model)}
        self._whole_layered = {t for t in trainer.tasks if layers.layers_of(trainer.inner.model[t])}
        self._warned = False

    def _as_graphs(self, batch: LoadedBatch, rate: float) -> GraphQuestion | None:
        if not (lower := self._lowers.get(batch.task)):
            return None
        found = joining.graphs_of(lower.framework, batch, lower.reach)
        return GraphQuestion(self._trainer, batch, rate, lower, found) if found else None

    def is_tied(self, batch: LoadedBatch) -> bool:
        """Whether the model's own search may choose other neighbours among equals than accum's."""
        lower = self._lowers.get(batch.task)
        found = joining.graphs_of(lower.framework, batch, lower.reach) if lower else None
        return any(isinstance(graph, TiedGraph) for graph in found or ())

    def ask(self, batch: LoadedBatch, rate: float) -> Question:
        """A compiled model makes its own search, and takes what fits with that. The rest runs as it is."""
        compiled = batch.task in self._compiled and batch.part.of == 1
        if compiled and self.fits_whole(batch) and not self.is_tied(batch):
            return WholeQuestion(self._trainer, batch, rate)
        return self._as_graphs(batch, rate) or WholeQuestion(self._trainer, batch, rate)

    def fits_whole(self, batch: LoadedBatch) -> bool:
        """In one call of the model's own `forward`, whose search is quadratic in a frame's atoms."""
        images = 1 if batch.inputs.get("box") is None else 27
        search = batch.frames * max(batch.atoms) ** 2 * images * _SEARCH_BYTES
        return sum(batch.atoms) + self._limit.size_of(search) <= self._limit.fits

    def load(self, question: Question, packs: bool) -> Load:
        """For the planner."""
        part, sizes = question.batch.part, question.sizes
        divisible = isinstance(question, GraphQuestion) and question.lower.is_local
        in_atoms = divisible and part.of > 1 and len(sizes) < self._trainer.ranks
        return Load(sizes, question.kind if packs else None, divisible, part, in_atoms)

    def cuts_frames(self, task: str) -> bool:
        lower = self._lowers.get(task)
        return bool(lower and lower.is_local) or task in self._layered | self._whole_layered

    def _in_layers(self, question: Question) -> Any:
        """The model, if its layers can run in pieces."""
        task = question.batch.task
        if isinstance(question, GraphQuestion):
            return question.lower.model if task in self._layered else None
        return self._trainer.inner.model[task] if task in self._whole_layered else None

    @contextmanager
    def running(self, question: Question, atoms: int, frame: int | None) -> Iterator[None]:
        """Around a pass's forward half. `frame` is given if the pass holds that one and no more."""
        model, least = self._in_layers(question), ""
        size = max(int(self._limit.best), 1) if model and atoms > self._limit.fits else atoms
        if size == 1 or (frame is not None and not (model or self.load(question, False).divisible)):
            how = "even in pieces" if size == 1 < max(question.sizes) else "and this model cannot be cut"
            least = (
                f"{question.batch.describe(frame or 0)} does not fit in memory, {how}. Use a smaller "
                "model or cutoff, or a device with more memory."
            )
        self._executor.starting(size, least)
        with _in_pieces(model, size) if size < atoms else nullcontext():
            yield

    def size_up(
        self, batches: Sequence[LoadedBatch], rate: float, paused: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Under "auto", measure whatever these batches may cost more than those before them."""
        for task in dict.fromkeys(batch.task for batch in batches) if self._limit.auto else ():
            own = [batch for batch in batches if batch.task == task]
            batch, needed = max(own, key=self._density), sum(sum(batch.atoms) for batch in own)
            trial = partial(self._trial, batch, rate, paused)
            self._executor.size_up(trial, _TRIAL, needed, self._density(batch), task)

    def _density(self, batch: LoadedBatch) -> float:
        """What an atom's cost may follow: its neighbours, or in stock's search the atoms of its frame."""
        if not (batch.task in self._lowers and batch.graphs and all(batch.graphs)):
            return max(batch.atoms)
        return max(np.count_nonzero(g.table != NOBODY) / len(g.table) for g in batch.graphs if g)

    def _trial(
        self, batch: LoadedBatch, rate: float, paused: Callable[[], AbstractContextManager[None]], most: float
    ) -> float:
        trainer, rewind = self._trainer, self._trainer.framework.random_state()
        was_training = trainer.inner.training
        trainer.inner.train()
        try:
            with paused():
                question = self._as_graphs(batch, rate) or WholeQuestion(trainer, batch, rate)
                size, outputs = self._small_pass(question, most)
                parts = [(v * v).sum() for v in outputs.values() if trainer.framework.has_graph(v)]
                sum(map(trainer.framework.double, parts[1:]), trainer.framework.double(parts[0])).backward()
                return size
        finally:
            trainer.inner.train() if was_training else trainer.inner.eval()
            rewind()

    def _small_pass(self, question: Question, most: float) -> tuple[int, Tensors]:
        frames = passes.cut(question.sizes, most)[0]
        size = sum(question.sizes[frames])
        if isinstance(question, GraphQuestion):  # a piece costs what a frame of its size would
            size, (graph, extras) = min(size, max(int(most), 1)), question.joined([(question, frames)])
            self._executor.starting(size)
            return size, question.run(graphs.piece(graph, np.arange(size)), extras).values
        if size > self._limit.fits and not self._warned:
            self._warned = True
            log.warning("accum: %s may not fit in memory.", question.batch.describe(0))
        if (model := self._in_layers(question)) and size > 4 * most:
            self._executor.starting(size := max(int(most), 1))
            with _in_pieces(model, size):
                return size, question.outputs([(question, frames)])[0]
        with self.running(question, size, 0 if frames.stop == 1 else None):
            return size, question.outputs([(question, frames)])[0]
