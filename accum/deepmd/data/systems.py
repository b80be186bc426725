"""Systems in folders or HDF5 files, as a source of batches."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from ... import AccumError, ConfigError
from .. import patches
from . import arrays
from .batch import Frame
from .sampler import FramePool, Numbers, Source


def _shares(section: Mapping[str, Any], batches: list[int]) -> Sequence[float]:
    from deepmd.utils.data_system import prob_sys_size_ext, process_sys_probs

    if section.get("sys_probs") is not None:
        if len(section["sys_probs"]) != len(batches):
            raise ConfigError(
                f"sys_probs has {len(section['sys_probs'])} entries for {len(batches)} systems. Fix the list."
            )
        return process_sys_probs(section["sys_probs"], batches)
    style = section.get("auto_prob", "prob_sys_size")
    if style == "prob_uniform":
        return [1.0] * len(batches)
    return batches if style == "prob_sys_size" else prob_sys_size_ext(style, len(batches), batches)


def _labels(data: Any, folder: Any, but: Sequence[str] = ()) -> tuple[bool, ...]:
    keys = [key for key in data.data_dict if key not in ("numb_copy", *but)]
    spellings = [{key, key.replace("atom_", "atomic_")} for key in keys]
    return tuple(any((folder / f"{name}.npy").is_file() for name in names) for names in spellings)


def _lazily(path: Any) -> Any:
    """Open an HDF5 array without loading it. DeePMD-kit would load all of it for each frame."""
    array = path.root[str(path).split("#")[-1]]
    return array if array.ndim > 1 and len(array) > 1 else array[:]


class Systems(Source):
    """The systems of `pt` or `pd`, each of which is one pool of frames.

    `systems` are DeePMD-kit's `DeepmdData`, and `section` is their part of the input.
    """

    def __init__(
        self, systems: Sequence[Any], paths: Sequence[str], sizes: Sequence[int], section: Mapping[str, Any]
    ) -> None:
        from deepmd.dpmodel.utils.training_utils import compute_total_numb_batch

        self._systems, self._paths = systems, [str(path) for path in paths]
        self._sizes = [int(size) for size in sizes]
        batches = [math.ceil(data.nframes / size) for data, size in zip(systems, sizes, strict=True)]
        shares = _shares(section, batches)
        self.epoch = compute_total_numb_batch(batches, shares)
        # Stock lists a folder's systems as the file system does, which differs between copies of it.
        self._by_path = sorted(range(len(systems)), key=self._paths.__getitem__)
        self.names = [PurePath(self._paths[i]).name for i in self._by_path]
        self.shares = [shares[i] for i in self._by_path]
        self.pools = [self._frame_pool(systems[i], self._sizes[i], systems[i].dirs) for i in self._by_path]
        self._pool_of = dict(zip(self._by_path, self.pools, strict=True))
        for i, pool in self._pool_of.items():
            if shares[i] and not pool.frames:
                raise ConfigError(f"{paths[i]} has no frames to draw. Leave that system out.")
        # A modifier is a model, and only its cached results are safe to use in a forked process.
        self.forkable = all(data.modifier is None or data.use_modifier_cache for data in systems)

    @functools.cached_property
    def for_statistics(self) -> Systems:
        """The same systems with only their best labelled sets. It needs the trainer to have named its labels.

        Stock keeps one flag for a system's sample, and would fit the bias to an unlabelled set's zeros.
        """
        source = copy.copy(self)
        source.pools = []
        for i in self._by_path:
            data = self._systems[i]
            sets = data.dirs
            if len(sets) > 1:
                kinds = [_labels(data, folder, but=("fparam", "force", "virial")) for folder in sets]
                sets = [
                    folder for folder, kind in zip(sets, kinds, strict=True) if kind == max(kinds, key=sum)
                ]
            source.pools.append(self._frame_pool(data, self._sizes[i], sets))
        return source

    def _frame_pool(self, data: Any, size: int, folders: Sequence[Any]) -> FramePool:
        """Build a system's pool. Sets that differ in their labels share no batch, which flags each once."""
        kinds: dict[tuple[bool, ...], list[range | Numbers]] = {}
        for folder, start, stop in zip(data.dirs, [0, *data.prefix_sum], data.prefix_sum, strict=False):
            if folder in folders:
                kind = _labels(data, folder) if len(data.dirs) > 1 else ()
                kinds.setdefault(kind, []).append(self._frame_numbers(folder, range(start, stop)))
        runs = [
            sets[0]
            if len(sets) == 1
            else np.concatenate([np.asarray(numbers, np.uint32) for numbers in sets])
            for sets in kinds.values()
        ]
        return FramePool(runs, [(len(run), size) for run in runs])

    def _frame_numbers(self, folder: Any, numbers: range) -> range | Numbers:
        return numbers

    def describe(self, pool: int, numbers: list[int]) -> list[Frame]:
        system = self._by_path[pool]
        path, atoms = self._paths[system], self._systems[system].natoms
        return [Frame(system, path, number, atoms) for number in numbers]

    def mean_frames(self, frame: Frame | None, atoms: int, stock_ranks: int = 0) -> float | None:
        if frame is None:  # only pt_expt's loader names no frames, and it ends no pass on a short batch
            return None
        if stock_ranks:  # each rank batches a shard of the system
            shard = math.ceil(self._systems[frame.system].nframes / stock_ranks)
            return shard / math.ceil(shard / self._sizes[frame.system])
        pool = self._pool_of[frame.system]
        return self.draws * pool.frames / pool.batches

    def _read_each(self, frames: Sequence[Frame]) -> list[dict[str, Any]]:
        with patches.LOAD_HDF5.replace(_lazily):
            return [self._read_one(frame) for frame in frames]

    def _read_one(self, frame: Frame) -> dict[str, Any]:
        try:
            return self._systems[frame.system].get_single_frame(frame.number, 1)
        except (EOFError, IndexError, OSError, RuntimeError, ValueError) as error:
            cause = next(arrays.faults(Path(frame.path), counting=True), error)
            raise AccumError(f"Frame {frame.number} of {frame.path} cannot be read: {cause}") from error

    def read(self, frames: Sequence[Frame]) -> dict[str, Any]:
        each, data = self._read_each(frames), self._systems[frames[0].system]
        batch = {
            name: first
            if first is None or name.startswith("find_")
            else np.stack([one[name] for one in each])
            for name, first in each[0].items()
            if name not in ("type", "fid")
        }
        natoms = np.tile(data.get_natoms_vec(data.get_ntypes()), (len(frames), 1))
        return {**batch, "natoms": natoms, "sid": frames[0].system, "fid": [frame.number for frame in frames]}


class FlatSystems(Systems):
    """The systems of `pt_expt`, which has a row for each frame. `stock` is its `DeepmdDataSystem`."""

    def __init__(self, stock: Any, section: Mapping[str, Any]) -> None:
        self._stock = stock
        sizes = [1] * stock.nsystems if stock.mixed_systems else stock.batch_size
        super().__init__(stock.data_systems, stock.system_dirs, sizes, section)
        if stock.mixed_systems:  # "mixed:N": each frame draws its own system
            if len({data.pbc for data in stock.data_systems}) > 1:
                raise ConfigError(
                    'batch_size "mixed:N" cannot join periodic frames with others. Give a number instead.'
                )
            self.draws = int(stock.batch_size[0])
            self.epoch = math.ceil(self.epoch / self.draws)

    def _frame_numbers(self, folder: Any, numbers: range) -> range | Numbers:
        copies = folder / "numb_copy.npy"
        return np.repeat(numbers, copies.load_numpy().ravel().astype(int)) if copies.is_file() else numbers

    def _row(self, system: int, values: dict[str, Any]) -> dict[str, Any]:
        row = {name: flag for name, flag in values.items() if name.startswith("find_")}
        for name, value in values.items():
            if name not in (*row, "atype", "fid") and value is not None:
                repeat = self._systems[system].data_dict.get(name, {}).get("repeat", 1)
                row[name] = np.repeat(value, repeat)[None]
        stock = self._stock
        return {**row, "natoms_vec": stock.natoms_vec[system], "default_mesh": stock.default_mesh[system]}

    def read(self, frames: Sequence[Frame]) -> dict[str, Any]:
        each = zip(frames, self._read_each(frames), strict=True)
        rows = [self._row(frame.system, values) for frame, values in each]
        if self._stock.mixed_systems:
            return {"box": None, **self._stock._merge_batch_data(rows)}
        joined = {
            name: np.concatenate([row[name] for row in rows]) if np.ndim(first) == 2 else first
            for name, first in rows[0].items()
        }
        return {"box": None, **joined}
