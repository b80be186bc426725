"""What a trainer supplies to the suite."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Recipe:
    """One run, in no trainer's words."""

    data: Path
    """A folder that `write_data` has filled."""
    frames: int = 4
    """In the training set."""
    batch: int = 1
    batches: int = 4
    """In an update, over all ranks."""
    updates: int = 4
    max_atoms: int | str = "auto"
    dtype: str = "float64"
    large: bool = False
    """Whether the model has a cutoff of 5 Å, and takes over 400 MB on `frames.sparse_then_dense()`."""
    passes_messages: bool = False
    """Whether the model must have two layers that pass messages, or more."""
    ranks: int = 1
    device: str = "cpu"
    alone: bool = False
    """Whether the trainer runs without accum."""
    resume: bool = False
    verify: bool = False
    validates: bool = False
    """Whether it validates after every update, and keeps the best model."""
    quiet: bool = False
    """Whether it validates, logs and saves as rarely as it can."""

    @property
    def epochs(self):
        return self.updates * self.batch * self.batches // self.frames


class Trainer(ABC):
    name: str
    imports: tuple[str, ...]
    """The modules that its commands take long to import."""
    framework = "torch"
    mixed_sizes = True
    """Whether one of its own batches can hold frames of different sizes."""
    shares_batches = True
    """Whether accum divides its batches among the ranks. If not, each rank's loader gives it its own."""
    validates_again_at_a_resume = False
    rewrites = ()
    """The files that every start writes anew, and that hold nothing of a run's work."""
    kernels = 1.05
    """The most that an update may launch with accum, over those of the trainer alone."""
    relies_on: str
    """One of its functions that accum replaces, as `module:name`."""
    cannot: dict[str, str] = {}  # noqa: RUF012
    """By the name of a test, why this trainer cannot have it."""

    @abstractmethod
    def write_data(self, folder, training, validation):
        """Write those frames, in the trainer's format."""

    @abstractmethod
    def command(self, folder, recipe):
        """Write any input into `folder`. Return the console script, as `module:function`, and its arguments.

        It saves at least after every second update.
        """

    @abstractmethod
    def weights(self, folder):
        """By name, the tensors of the model after the run's last update."""

    def best_update(self, folder):
        """After which update a run that `validates` had the model that it has kept as its best."""
        raise NotImplementedError

    def model(self, folder):
        """The file that the run leaves for inference. The trainer's module has `calculator(path)` for it."""
        raise NotImplementedError

    def test_command(self, trained, data, alone):
        """The command that runs the model of the folder `trained` on the training frames of `data`."""
        raise NotImplementedError

    def tested(self, folder):
        """The predictions that it has written."""
        raise NotImplementedError

    def journal(self, folder):
        return folder / "accum.jsonl"

    def plotted(self, folder):
        """What to give to `accum plot`."""
        return folder

    def flat(self, weights):
        arrays = [np.asarray(weights[name]) for name in sorted(weights) if hasattr(weights[name], "shape")]
        return np.concatenate([array.ravel() for array in arrays if array.dtype.kind == "f"], dtype=float)
