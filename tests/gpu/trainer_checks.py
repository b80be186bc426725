"""The checks of `make gpu-check` that run a real trainer through its own command, on generated water."""

import functools
import re
import signal
import time
from dataclasses import replace

import numpy as np
from harness import processes, trainers, watch
from harness.figures import largest_difference
from harness.trainers import Job

TOLERANCE = 1e-10
WARM_UP = 3  # updates, in which TorchScript optimises
# glibc then hands large blocks back at once, so that on the CPU only memory in use is measured and limited.
_UNFRAGMENTED = {"MALLOC_MMAP_THRESHOLD_": "65536"}
_PACKAGES = {"MACE": "mace", "NequIP": "nequip"}


class TrainerChecks:
    """For one model. Each check returns what it measured, or raises.

    `device` may be "pretended". `path` is where the trainer's process looks first for modules, and `deadline`
    is the `time.monotonic()` by which all checks must have ended.
    """

    def __init__(self, model, device, data, path, deadline):
        self._data, self._path, self._deadline = data, [*path, processes.ROOT / "tests"], deadline
        self._pretended, self._real_gpu = trainers.pretended() * (device == "pretended"), device == "cuda"
        # A batch's pass must take much more memory than a process, or a GPU's allocator, takes anyway.
        frames = (16 if model == "se_e2_a" else 8) * (4 if self._real_gpu else 1)
        self._job = Job(model, batch=frames, updates=3, device="cpu" if device == "cpu" else "cuda")

    def all(self):
        return {
            "a batch that fits": self.whole,
            "the batch and its frames cut": self.cut,
            "out of memory, and on": self.out_of_memory,
            "`auto` in as little memory": self.auto,
            "killed and resumed": self.killed,
            "time and peak memory": self.speed,
        }

    def missing(self):
        """The trainer's package, unless it is installed."""
        package = _PACKAGES.get(self._job.model, "deepmd")
        code = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
        with processes.scratch() as folder:
            status = processes.run(
                [self._job.python, "-c", code], folder, check=False, path=self._path
            ).status
        return package if status else None

    def _run(self, job, folder, *flags, **options):
        through = [*self._pretended, *watch.COMMAND, "--device", job.device, *flags]
        limit = self._deadline - time.monotonic()
        finished = trainers.run(job, self._data, folder, through, path=self._path, limit=limit, **options)
        return finished, watch.Record.read(folder)

    def _train(self, job, *flags, **options):
        with processes.scratch() as folder:
            return self._run(job, folder, "--updates", job.updates, *flags, **options)

    @functools.cached_property
    def _alone(self):
        return self._train(replace(self._job, alone=True))[1]

    @functools.cached_property
    def _whole(self):
        return self._train(replace(self._job, max_atoms=10**6), **_UNFRAGMENTED)[1]

    def _same_weights(self, record, reference=None):
        apart = largest_difference(record.weights, (reference or self._alone).weights)
        assert apart <= TOLERANCE, f"the weights are {apart:.0e} apart, above {TOLERANCE:.0e}"
        return f"weights {apart:.0e} apart"

    def whole(self):
        return self._same_weights(self._whole)

    def cut(self):
        _, record = self._train(replace(self._job, max_atoms=96), **_UNFRAGMENTED)
        share = _added(record) / _added(self._whole)
        assert share < 0.7, f"the pieces took {share:.2f} of the whole batch's memory"
        return f"{self._same_weights(record)}, in {share:.2f} of the memory"

    def _in_half_the_memory(self, max_atoms):
        room = _added(self._whole) // 2
        job = replace(self._job, max_atoms=max_atoms)
        finished, record = self._train(job, "--room", room, **_UNFRAGMENTED)
        failures = len(re.findall(r"accum: .*ran out of memory", finished.output))
        return failures, f"{self._same_weights(record)}, in {room / 1e6:.0f} MB; failed passes: {failures}"

    def out_of_memory(self):
        """The limit lets the whole batch run, so an allocation has to fail."""
        failures, detail = self._in_half_the_memory(10**6)
        assert failures, "no pass ran out of memory"
        return detail

    def auto(self):
        return self._in_half_the_memory(None)[1]

    def killed(self):
        """SIGKILL comes one update after the second save."""
        job = replace(self._job, batch=1, epoch=2, updates=8)
        _, unbroken = self._train(job)
        with processes.scratch() as folder:
            finished, _ = self._run(job, folder, "--updates", 5, "--kill", check=False)
            assert finished.status == -signal.SIGKILL, finished.output[-2000:]
            _, resumed = self._run(replace(job, resume=True), folder, "--copy-weights")
        updates = len(resumed.wall) - 1
        assert updates == 4, f"the resumed run made {updates} updates, where 4 were left"
        return self._same_weights(resumed, unbroken)

    def speed(self):
        """Under the default settings. Only a real GPU gets a model and a batch of a realistic size."""
        size = {"wide": True, "batch": 4, "updates": 30} if self._real_gpu else {"batch": 2, "updates": 8}
        alone, ours = (self._train(replace(self._job, alone=alone, **size))[1] for alone in (True, False))
        seconds, our_seconds = (np.median(np.diff(record.wall[WARM_UP:])) for record in (alone, ours))
        return (
            f"{our_seconds / seconds:.2f} x the trainer's {1000 * seconds:.0f} ms, "
            f"{ours.peak / alone.peak:.2f} x its {alone.peak / 1e6:.0f} MB"
        )


def _added(record):
    return record.training_peak - record.before_training
