"""One start of MACE's `run`, with accum in the places where it reads, trains, evaluates and writes."""

from __future__ import annotations

import argparse
import copy
import math
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any
from unittest.mock import patch

import torch

from .. import ConfigError
from . import dealing, evaluation, internals, loop, state
from .flags import Flags
from .folder import Folder, Start, save_checkpoint
from .order import Order
from .pieces import Passes
from .preparing import Preparation
from .team import Team
from .verify import verify

_FOLDERS = ("log_dir", "model_dir", "checkpoints_dir", "results_dir", "downloads_dir")
# Every rank calls these together, on the same batches.
_EVALUATORS = ("tools.train:evaluate", "tools.tables_utils:evaluate", "cli.visualise_train:model_inference")
_LABELLERS = ("tools.multihead_tools:generate_pseudolabels_for_configs", "data:estimate_e0s_from_foundation")


class _Verified(BaseException):
    """Leaves MACE's `run` before it trains."""

    def __init__(self, status: int) -> None:
        self.status = status


class Session:
    def __init__(self, args: argparse.Namespace, flags: Flags) -> None:
        self._args, self._flags, self._start = args, flags, Start()
        self._max_atoms = None if flags.max_atoms == "none" else flags.max_atoms or "auto"
        args.batch_size = flags.global_batch_size or args.batch_size
        # Without a number of atoms, a window takes the memory of one of its batches at most.
        self._max_frames = math.inf if isinstance(self._max_atoms, int) else args.batch_size
        self._preparation = Preparation("--global_batch_size" if flags.global_batch_size else "--batch_size")

    def run(self, stock_run: Callable[[argparse.Namespace], None]) -> int:
        """The exit status."""
        args, flags = self._args, self._flags
        with ExitStack() as stack, self._preparation.watching():
            full, _ = internals.module("tools").check_args(copy.copy(args))
            self._team = team = Team(args, deals=bool(flags.global_batch_size))
            self._folder = Folder(full, stack)
            ranks = "any" if flags.global_batch_size else team.size
            ours = {"--global_batch_size": flags.global_batch_size, "--acc_freq": flags.acc_freq}
            self._recipe = state.recipe_of(full, {**ours, "The number of ranks": ranks})
            if flags.verify:
                vars(args).update({name: getattr(full, name) for name in _FOLDERS})
                args.work_dir, args.wandb = stack.enter_context(tempfile.TemporaryDirectory()), False
            else:
                self._start = team.on_first(partial(self._folder.choose, flags.resume, self._recipe))
                args.restart_latest = self._start.restarts
            if self._start.finished:
                team.on_first(partial(print, self._start.finished))
                team.close()
                return 0
            if team.deals:
                args.distributed = False
                stack.enter_context(dealing.as_one_process(team))
            for place, replacement in self._replacements().items():
                module, _, name = place.partition(":")
                owner = internals.module(module)
                stack.enter_context(patch.object(owner, name, partial(replacement, getattr(owner, name))))
            try:
                stock_run(args)
            except _Verified as verified:
                team.close()
                return verified.status
            self._preparation.end(writes=not flags.verify)  # --dry_run never gets to the training
            if team.rank == 0 and not args.dry_run:
                self._folder.mark_finished()
            if team.deals:
                team.close()
        return 0

    def _replacements(self) -> dict[str, Callable[..., Any]]:
        """What stands in for each function of MACE that runs a model. Each is first given the original."""
        if self._args.lbfgs:
            return {"tools:train": self._train}
        team, options = self._team, ("evaluating", self._max_atoms, math.inf, self._args.num_workers)
        own = lru_cache(maxsize=1)(lambda model: Passes(model, *options))
        shared = lru_cache(maxsize=1)(lambda model: dealing.SharedPasses(team, model, *options))

        def together(*given: Any, **named: Any) -> Any:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self._args.seed)  # which shuffles the test sets
                return evaluation.in_pieces(shared, *given, **named)

        alone = partial(evaluation.in_pieces, own)
        return {
            "tools:train": self._train,
            **dict.fromkeys(_EVALUATORS, together if team.deals else alone),
            **dict.fromkeys(_LABELLERS, alone),
        }

    def _train(self, stock_train: Callable[..., None], **arguments: Any) -> None:
        flags, team, start, loader = self._flags, self._team, self._start, arguments["train_loader"]
        if flags.verify:
            self._preparation.end(writes=False)
            raise _Verified(
                0 if verify(arguments, flags.acc_freq, self._max_atoms, self._max_frames, team) else 1
            )
        progress, tensors = state.Progress(self._recipe, frames=len(loader.dataset)), dict[str, Any]()
        if start.path:
            progress, tensors = state.read(start.path)
            loop.require_fit(arguments, progress, tensors, start.path)
        elif (
            start.restarts and not arguments["start_epoch"] and max(self._folder.epochs().values(), default=0)
        ):
            raise ConfigError(
                f"MACE's checkpoints in {self._args.checkpoints_dir} do not load into this model, so it "
                "would begin anew over them. Check the flags, or begin another run with another --name."
            )
        team.gather(None)  # every rank has read what it goes on from
        team.on_first(partial(self._folder.claim, start, progress if tensors else None))
        self._preparation.end()
        progress.finished = 0
        if self._args.lbfgs:
            io = arguments["checkpoint_handler"].io
            with patch.object(io, "save", partial(save_checkpoint, io, True)):
                return stock_train(**arguments)
        passes = Passes(
            arguments["model"], "training", self._max_atoms, self._max_frames, self._args.num_workers
        )
        order = Order(loader, flags.acc_freq, team)
        loop.Loop(arguments, passes, order, team, self._folder, progress, tensors).run(stock_train)
