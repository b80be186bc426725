"""One start of MACE's `run`, with accum in the places where it reads, trains, evaluates and writes."""

from __future__ import annotations

import argparse
import copy
import logging
import math
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from .. import ConfigError
from ..runs import files, identity
from ..runs.folder import Folder, Start
from ..runs.stopping import Stopper
from ..runs.verify import Way
from . import lbfgs, patches, ranks, run_files, state
from .evaluation import Evaluator
from .flags import Flags
from .loop import ResumableLoop
from .preparing import Preparation
from .sampler import WindowSampler
from .step import Step, verify

_FOLDERS = ("log_dir", "model_dir", "checkpoints_dir", "results_dir", "downloads_dir")
_E0S = "Atomic Energies used (z: eV) for head"


class _Verified(BaseException):
    """Leaves MACE's `run` before it trains."""

    def __init__(self, status: int) -> None:
        self.status = status


class Session:
    def __init__(self, args: argparse.Namespace, flags: Flags) -> None:
        self._args, self._flags, self._start = args, flags, Start()
        args.batch_size = flags.global_batch_size or args.batch_size
        max_atoms = None if flags.max_atoms == "none" else flags.max_atoms or "auto"
        # Without a number of atoms, a window takes the memory of one of its batches at most.
        self._way = Way(max_atoms, max_frames=math.inf if isinstance(max_atoms, int) else args.batch_size)
        self._preparation = Preparation("--global_batch_size" if flags.global_batch_size else "--batch_size")

    def run(self, stock_run: Callable[[argparse.Namespace], None]) -> int:
        """Returns the exit status."""
        args, flags = self._args, self._flags
        with ExitStack() as stack, self._preparation.watching():
            full, _ = patches.CHECK_ARGS.original()(copy.copy(args))
            self._ranks = ranks.start(args, bool(flags.global_batch_size), stack)
            ours = {"--global_batch_size": flags.global_batch_size, "--acc_freq": flags.acc_freq}
            count = "any" if flags.global_batch_size else self._ranks.size
            self._recipe = state.recipe_of(full, {**ours, "The number of ranks": count})
            self._files = run_files.MaceFiles(full, self._recipe)
            self._folder = Folder(self._files, stack)
            if flags.verify:
                vars(args).update({name: getattr(full, name) for name in _FOLDERS})
                args.work_dir, args.wandb = stack.enter_context(tempfile.TemporaryDirectory()), False
            else:
                self._start, args.restart_latest = self._ranks.on_first(self._choose)
                self._files.restarts = args.restart_latest
            status = 0
            if self._start.finished:
                self._ranks.on_first(partial(print, self._start.finished))
            else:
                status = self._run_stock(stock_run, stack)
            if self._ranks.size > 1:
                ranks.end()
        return status

    def _choose(self) -> tuple[Start, bool]:
        """Where the run begins, and whether that is MACE's own checkpoint. It writes nothing."""
        self._folder.lock_if_used_before()
        start = self._folder.resume() if self._flags.resume else Start()
        restarts = bool(
            not start.saved and self._files.epochs() and (self._flags.resume or self._args.restart_latest)
        )
        if restarts and self._flags.resume:
            start.warnings.append(
                "accum: there is no state of accum's here, so this goes on from MACE's own checkpoint, as "
                "--restart_latest does. That begins its epoch again, with a new EMA."
            )
        return start, restarts

    def _run_stock(self, stock_run: Callable[[argparse.Namespace], None], stack: ExitStack) -> int:
        args, alone = self._args, Evaluator(self._way.max_atoms, self._args.num_workers)
        shares = self._flags.global_batch_size and self._ranks.size > 1
        together = partial(
            self._evaluate_together, Evaluator(self._way.max_atoms, args.num_workers, self._ranks)
        )
        stack.enter_context(patches.TRAIN.wrap(self._train))
        stack.enter_context(patches.TORCH.replace(files.WithSave(torch, run_files.save_model)))
        for patch in patches.EVALUATORS:
            stack.enter_context(patch.wrap(together if shares else alone.run))
        for patch in patches.LABELLERS:
            stack.enter_context(patch.wrap(alone.run))
        self._hiding_e0s = stack.enter_context(ExitStack())
        if self._start.saved or self._files.restarts:  # MACE would log those of the data, which are not used
            logging.root.addFilter(hide := lambda record: not str(record.msg).startswith(_E0S))
            self._hiding_e0s.callback(logging.root.removeFilter, hide)
        try:
            stock_run(args)
        except _Verified as verified:
            return verified.status
        self._preparation.end(writes=not self._flags.verify)  # --dry_run never gets to the training
        if self._ranks.rank == 0 and not args.dry_run:
            self._files.mark_finished()
        return 0

    def _evaluate_together(self, evaluator: Evaluator, *given: Any, **named: Any) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._args.seed)  # which shuffles the test sets
            return evaluator.run(*given, **named)

    def _train(self, stock_train: Callable[..., None], **arguments: Any) -> None:
        flags, saved, loader = self._flags, self._start.saved, arguments["train_loader"]
        sampler = WindowSampler(loader, flags.acc_freq, self._ranks, bool(flags.global_batch_size))
        if flags.verify:
            self._preparation.end(writes=False)
            raise _Verified(0 if verify(arguments, self._way, sampler, self._ranks) else 1)
        progress, tensors = state.read(saved.path) if saved else (state.Progress(self._recipe), {})
        if saved:
            state.require_same_model(arguments["model"].state_dict(), tensors["model"], saved.path)
        elif self._files.restarts and not arguments["start_epoch"] and max(self._files.epochs().values()):
            raise ConfigError(
                f"MACE's checkpoints in {self._args.checkpoints_dir} do not load into this model, so it "
                "would begin anew over them. Check the flags, or begin another run with another --name."
            )
        self._ranks.gather(None)  # every rank has read what it goes on from
        progress.data = self._ranks.on_first(self._claim)
        self._preparation.end()
        self._hiding_e0s.close()
        if saved or self._files.restarts:
            _log_e0s(
                tensors.get("model") or arguments["model"].state_dict(), list(arguments["valid_loaders"])
            )
        progress.finished, progress.frames = 0, len(loader.dataset)
        if identity.affect_validation(self._start.changes):
            progress.new_validation_sets.append(len(progress.losses))
        if self._args.lbfgs:
            io = arguments["checkpoint_handler"].io
            in_pieces = lbfgs.InPieces(arguments["model"], self._way.max_atoms, self._args.num_workers)
            with (
                patches.SAVE.replace(partial(run_files.save_checkpoint, io, True), on=io),
                patches.LBFGS_STEP.wrap(in_pieces.step),
            ):
                return stock_train(**arguments)
        stopper = Stopper(self._ranks)
        step = Step(arguments, self._way, sampler, stopper, self._args.num_workers)
        ResumableLoop(arguments, step, sampler, stopper, self._files, progress, tensors).run(stock_train)

    def _claim(self) -> dict[str, Any]:
        """Take the folder. Returns the identity of the data."""
        data = self._folder.data.state()
        self._folder.claim(
            self._start, logging.warning, is_fresh=not (self._start.saved or self._files.restarts)
        )
        return data


def _log_e0s(weights: Mapping[str, Any], heads: list[str]) -> None:
    """Log the E0s of a checkpoint in MACE's own words."""
    found = {name.rpartition(".")[2]: value for name, value in weights.items()}
    if "atomic_energies" in found:
        elements = found["atomic_numbers"].tolist()
        for head, energies in zip(
            heads, found["atomic_energies"].reshape(-1, len(elements)).tolist(), strict=False
        ):
            logging.info(f"{_E0S} {head}: {dict(zip(elements, energies, strict=True))} (the checkpoint's)")
