"""The toy trainer's loop with accum: any batch in any memory, on any ranks, and through any restart."""

import os
import sys
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from accum import ConfigError
from accum.backends import framework_of
from accum.passes.runner import Runner
from accum.plan import passes, regions
from accum.runs import files, identity, journal
from accum.runs.folder import Folder, RunFiles, Saved, Start
from accum.runs.ranks import Ranks
from accum.runs.stopping import Abandoned, Stopper
from accum.runs.updates import Updater, WeightedBatch
from accum.runs.verify import Comparison, Verifier, Way

from . import model as toy
from .potential import TOY, Batch, ToyPotential

SAVE_UPDATES = 2


class ToyFiles(RunFiles):
    how_to_train_on = "Raise --updates"

    def __init__(self, flags):
        self._flags = flags

    def locks(self):
        return [Path()], []

    def data(self):
        return {identity.TRAINING: {self._flags.data: [Path(self._flags.data)]}}

    def checkpoints(self):
        return [*files.numbered(Path("state"), ".pt").values()]

    def read(self, path):
        state = files.load(path, partial(torch.load, map_location="cpu"))
        position = state["accum"]["counters"]["updates"]
        return Saved(path, position, state["data"], position >= self._flags.updates, state)

    def journal(self):
        return Path(journal.NAME)

    def make_room(self, earlier, position):
        for number, path in files.numbered(Path("state"), ".pt").items():
            if position is None or number > position:
                earlier.move(path)


class Run:
    def __init__(self, flags):
        self._flags, self._frames = flags, toy.read_frames(flags.data, flags.cutoff)
        self._model = toy.Model(flags)
        self._potential, self._optimizer = ToyPotential(self._model), toy.optimizer_of(self._model)
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._ranks = Ranks(framework_of(self._model), rank, size)
        self._group = dist.group.WORLD if size > 1 else None

    def _window(self, update):
        """All the batches of that update."""
        flags, numbers = (
            self._flags,
            range(update * self._flags.acc_freq, (update + 1) * self._flags.acc_freq),
        )
        return [
            Batch(toy.frames_of_batch(self._frames, n, flags.batch_size), self._model.embedding)
            for n in numbers
        ]

    def _own_part(self, window):
        """This rank's batches, and whether any ranks share one."""
        rank, ranks, atoms = self._ranks.rank, self._ranks.size, [batch.counts.atoms for batch in window]
        large = [regions.is_worth_sharing(each.max(), sum(map(sum, atoms)), ranks) for each in atoms]
        rest = [at for at in range(len(window)) if not large[at]]
        parts = passes.assign([atoms[at] for at in rest], ranks)
        own = [part._replace(batch=rest[part.batch]) for part in parts[rank]]
        own += [passes.Part(at, rank, ranks, regions=True) for at in range(len(window)) if large[at]]
        shared = any(part.of > 1 for theirs in parts for part in theirs)
        return [WeightedBatch(window[part.batch], part=part) for part in own], shared

    def verify(self):
        batches = self._window(0)
        reference = [(self._potential.join(batches), 1.0)]
        window = Comparison(reference, "the plain loop's gradient.", lambda way: self._own_part(batches))
        verifier = Verifier("The toy trainer", self._potential, self._ranks)
        return 0 if verifier.check([window], Way(self._flags.max_atoms, pack=True), packs=True) else 1

    def train(self, stack):
        flags, ranks, folder = self._flags, self._ranks, Folder(ToyFiles(self._flags), stack)
        start = ranks.on_first(folder.resume) if flags.resume else Start()
        if start.finished:
            print(start.finished)
            return 0
        ranks.on_first(partial(folder.claim, start, print))
        data, stopper = folder.data.state(), Stopper(ranks)
        runner = Runner(self._potential, flags.max_atoms, training=True, say=print, announces=True)
        updater = Updater(runner, stopper, pack=True)
        acc = updater.accumulator(self._model, self._optimizer, group=self._group)
        stateful = {"model": self._model, "optimizer": self._optimizer, "accum": acc}
        for name, part in stateful.items() if start.saved else ():
            part.load_state_dict(start.saved.content[name])
        totals = journal.RunTotals(**(start.saved.content["totals"] if start.saved else {}))
        log = journal.Journal(folder.files.journal, ranks, runner.executor.peak, totals, None)

        def save():
            state = {name: part.state_dict() for name, part in stateful.items()}
            write = partial(torch.save, {**state, "data": data, "totals": asdict(log.totals())})
            with stopper.saving():
                ranks.on_first(partial(files.save, Path(f"state-{acc.counters.updates}.pt"), write))

        stack.enter_context(stopper.listening())
        for window in log.timing(map(self._window, range(acc.counters.updates, flags.updates)), print, ""):
            own, shared = self._own_part(window)
            try:
                update = updater.run(acc, own, shared)
            except Abandoned:
                save()
                stopper.exit(f"update {acc.counters.updates}", print, abandoned=True)
            atoms = [
                count for each in own if not each.part.place for count in each.batch.counts.atoms.tolist()
            ]
            log.count(update, len(atoms), sum(atoms))
            log.write(done := acc.counters.updates, acc.counters, update)
            if stopper.signal or done % SAVE_UPDATES == 0 or done == flags.updates:
                save()
            if stopper.signal:
                stopper.exit(f"update {done}", print)
        return 0


def main():
    parser = toy.parser()
    parser.add_argument("--acc_freq", type=int, default=1, help="batches an update, over all ranks")
    parser.add_argument(
        "--max_atoms", type=lambda text: text if text == "auto" else int(text), default="auto"
    )
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--verify", action="store_true")
    flags = parser.parse_args()
    with ExitStack() as stack:
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
            stack.callback(dist.destroy_process_group)
        try:
            TOY.check("toy")
            return Run(flags).verify() if flags.verify else Run(flags).train(stack)
        except ConfigError as error:
            print(f"accum: error: {error}", file=sys.stderr)
            return 2
