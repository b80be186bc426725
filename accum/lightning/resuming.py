"""Takes a plain `DataLoader` up where a checkpoint left it. Lightning alone begins its order anew."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from . import patches


class _Batches:
    """Stands in for a loader's sampler of batches."""

    def __init__(self, stock: Any, draw: Callable[[Any], Iterator[Any]]) -> None:
        self._stock, self._draw = stock, draw

    def __iter__(self) -> Iterator[Any]:
        return self._draw(self._stock)

    def __len__(self) -> int:
        return len(self._stock)


class LoaderPosition:
    """An epoch's order follows from the random generators as it began, or on several ranks from its number.

    So a resumed run draws it again, and passes over the batches that were done without reading them.
    """

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self._trainer, self._undo = trainer, undo
        self.is_followed = False
        """Whether the loader is one that can be taken up."""
        self._generators: list[Any] = []  # PyTorch's global one, then the loader's own
        self._began: list[Any] = []  # their states
        self._saved: Mapping[str, Any] = {}
        self._done = 0  # batches to pass over
        undo.enter_context(patches.LOADER_STATES.wrap(self._follow, on=trainer.fit_loop))

    def _follow(self, stock: Callable[[], None]) -> None:
        stock()
        loader, *others = self._trainer.fit_loop._combined_loader.flattened
        self.is_followed = (
            not others
            and isinstance(loader, DataLoader)
            and not isinstance(loader.dataset, IterableDataset)
            and not hasattr(loader, "state_dict")
        )
        if not self.is_followed:
            self._generators = []
            return
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        sampler = getattr(loader, name)
        if "_get_iterator" not in vars(loader):  # it may be given again in a later epoch
            self._undo.enter_context(patches.ITERATOR.wrap(partial(self._iterate, loader, name), on=loader))
        if self._trainer.world_size == 1:  # only rank 0's states would be saved
            owners = loader, sampler, getattr(sampler, "sampler", None)
            own = [
                g for owner in owners if isinstance(g := getattr(owner, "generator", None), torch.Generator)
            ]
            self._generators = [torch.default_generator, *own]

    def _iterate(self, loader: Any, name: str, stock: Callable[[], Any]) -> Any:
        """Only the iterator gets the stand-in. A DataLoader refuses to have its sampler set."""
        sampler = vars(loader)[name]
        vars(loader)[name] = _Batches(sampler, self._draw)
        try:
            return stock()
        finally:
            vars(loader)[name] = sampler

    def _states(self) -> list[Any]:
        return [generator.get_state() for generator in self._generators]

    def _set(self, key: str, count: int | None = None) -> None:
        if len(states := self._saved.get(key, ())) == len(self._generators):
            for generator, state in islice(zip(self._generators, states, strict=True), count):
                generator.set_state(state.cpu())

    def _draw(self, sampler: Any) -> Iterator[Any]:
        done, self._done = self._done, 0
        if done:
            self._set("began")
        self._began, batches = self._states(), iter(sampler)
        if done:
            deque(islice(batches, done), 0)
            self._set("now", 1)
        yield from batches

    def state(self) -> dict[str, Any]:
        return {"began": self._began, "now": self._states()}

    def resume(self, saved: Mapping[str, Any], ahead: bool, undo: ExitStack) -> None:
        """If `ahead`, the open window holds a batch that Lightning does not count as done."""
        if self.is_followed:
            self._saved, loop = saved, self._trainer.fit_loop.epoch_loop
            once = undo.enter_context(ExitStack())
            once.enter_context(patches.RESET.wrap(_without_warning, on=loop))
            once.enter_context(patches.START_EPOCH.replace(partial(self._go_on, ahead, once), on=loop))

    def _go_on(self, ahead: bool, once: ExitStack, fetcher: Any) -> None:
        once.close()
        loop = self._trainer.fit_loop.epoch_loop
        done = loop.batch_progress.current.ready + ahead
        if 0 < done < self._trainer.num_training_batches or ahead:
            self._done = done
            iter(fetcher)
        elif self._saved:
            self._set("now")
            if not done:
                iter(fetcher)
        loop.on_run_start(fetcher)


def _without_warning(reset: Callable[[], None]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
        reset()
