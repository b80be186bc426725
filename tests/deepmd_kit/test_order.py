"""The sequence of batches: its laws, and its shares against those of stock's own samplers."""

import collections
import itertools
import warnings
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accum.deepmd.data import sampler
from accum.deepmd.data.batch import Frame
from accum.deepmd.data.sampler import FramePool, Sampler, Source
from accum.deepmd.input.settings import Settings
from accum.deepmd.run.feeds import in_turn
from accum.deepmd.run.schedule import Schedule
from accum.deepmd.trainers.pd import PD
from accum.deepmd.trainers.pt import PT
from accum.deepmd.trainers.pt_expt import PT_EXPT

from . import systems


class Made(Source):
    """Systems given as `(frames, batch size, share)`."""

    def __init__(self, rows):
        self.pools = [FramePool([range(frames)], [(frames, size)]) for frames, size, _ in rows]
        self.shares = [share for *_, share in rows]

    def describe(self, pool, numbers):
        return [Frame(pool, "", number, 1) for number in numbers]

    def mean_frames(self, system, atoms):
        raise NotImplementedError

    def read(self, frames):
        raise AssertionError("choosing a batch must read nothing")


rows = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=4)
tasks = st.lists(rows.filter(lambda rows: any(share for *_, share in rows)), min_size=1, max_size=3)
small_blocks = mock.patch.object(sampler, "_BLOCK", 16)


def sequence(tasks, seed):
    return Sampler({str(i): Made(rows) for i, rows in enumerate(tasks)}, seed, "training", [1] * len(tasks))


@given(tasks, st.integers(0, 2**32 - 1), st.lists(st.integers(0, 99), min_size=1, max_size=8))
def test_a_batch_does_not_depend_on_which_were_asked_for_before(tasks, seed, numbers):
    with small_blocks:
        in_turn, jumping = list(map(sequence(tasks, seed).spec, range(100))), sequence(tasks, seed)
        assert [jumping.spec(number) for number in numbers] == [in_turn[number] for number in numbers]


@given(tasks, st.integers(0, 2**32 - 1))
def test_every_frame_of_a_system_comes_before_any_comes_again(tasks, seed):
    seen = collections.defaultdict(list)
    with small_blocks:
        for spec in map(sequence(tasks, seed).spec, range(150)):
            (system,) = {frame.system for frame in spec.frames}
            frames, size, share = tasks[int(spec.task)][system]
            assert share and len(spec.frames) == min(size, frames - len(seen[spec.task, system]) % frames)
            seen[spec.task, system] += [frame.number for frame in spec.frames]
    for (task, system), numbers in seen.items():
        frames = tasks[int(task)][system][0]
        for one_pass in (numbers[at : at + frames] for at in range(0, len(numbers), frames)):
            assert len(set(one_pass)) == len(one_pass) and max(one_pass) < frames


def test_the_draws_are_independent():
    drawn = [spec.frames[0].system for spec in map(sequence([[(1, 1, 1), (1, 1, 3)]], 1).spec, range(8000))]
    pairs = np.bincount(2 * np.array(drawn[:-1]) + drawn[1:]) / len(drawn)
    np.testing.assert_allclose(pairs, np.array([1, 3, 3, 9]) / 16, atol=0.02)


def test_each_pass_and_each_seed_has_its_own_shuffle_and_a_release_keeps_them():
    orders = [sequence([[(20, 20, 1)]], seed) for seed in (1, 2)]
    assert len({each.spec(number).frames for each in orders for number in range(10)}) == 20
    # A checkpoint holds only the seed and the number, so these are a stored format.
    pinned = sequence([[(5, 2, 1), (7, 3, 2)], [(9, 1, 1)]], 10)
    specs = map(pinned.spec, (0, 1, 2, 10**7))
    assert [(p.task, p.frames[0].system, [f.number for f in p.frames]) for p in specs] == [
        ("1", 0, [5]),
        ("0", 1, [4, 2, 3]),
        ("1", 0, [6]),
        ("0", 1, [1, 3, 5]),
    ]


@given(
    st.integers(1, 4),
    st.dictionaries(st.integers(0, 9), st.integers(1, 6)),
    st.sampled_from(["micro_batch", "update"]),
    st.integers(1, 30),
    st.integers(1, 3),
)
def test_the_ranks_take_each_batch_once_and_in_order(acc_freq, ramp, unit, end, ranks):
    plan = Schedule(Settings.parse(acc_freq, None, {"ramp": ramp, "step_unit": unit}), end, 0, ranks)
    taken = []
    for window in plan.numbers(0, 0, 0):
        taken += sorted(number for rank in range(ranks) for number in in_turn(window, rank, ranks))
    assert taken == list(range(plan.batches_before(end)))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Of 24, 48 and 96 frames, with 6, 4 and 2 atoms. The last has two sets."""
    root, paths = tmp_path_factory.mktemp("systems"), []
    for atoms, count in ((6, 24), (4, 48), (2, 48)):
        values = systems.frames(count)
        values = {"coord": values["coord"][:, : 3 * atoms], "box": values["box"]}
        paths.append(systems.write(root / str(atoms), values, systems.TYPES[:atoms]))
    systems.add_set(paths[-1], values)
    return paths


def stocks_draws(backend, folders, section):
    """Stock's data, the chance that its sampler gives each system, and the frames of a batch from each."""
    if backend is PT_EXPT:
        data = backend.module("entrypoints.main")._build_data_system(
            {**section, "systems": folders}, ["A", "B"]
        )
        return data, data.sys_probs, [len(data.get_batch(i)["coord"]) for i in range(data.nsystems)]
    loaders = backend.module("utils.dataloader")
    data = loaders.DpLoaderSet(folders, section["batch_size"], ["A", "B"])
    return data, loaders.get_sampler_from_params(data, section).weights, data.batch_sizes


@pytest.mark.parametrize("backend", [PT, PD, PT_EXPT])
@pytest.mark.parametrize(
    "section",
    [
        {"batch_size": 2},
        {"batch_size": [1, 8, 3]},
        {"batch_size": "auto"},
        {"batch_size": "auto:7"},
        {"batch_size": "max:7"},
        {"batch_size": "filter:5"},
        {"batch_size": 1, "auto_prob": "prob_uniform"},
        {"batch_size": 1, "auto_prob": "prob_sys_size;0:1:0.7;1:3:0.3"},
        {"batch_size": 1, "sys_probs": [0.6, -1, -1]},
        {"batch_size": 1, "sys_probs": [0.5, 0.5, 0], "auto_prob": "prob_uniform"},
    ],
    ids=str,
)
def test_the_shares_and_batch_sizes_are_stocks(backend, folders, section):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that `filter` leaves a system out
        data, chances, sizes = stocks_draws(backend, folders, section)
    specs = map(Sampler({"": backend.setup.source(data, section)}, 1, "training").spec, range(4000))
    drawn = [(spec.frames[0].system, len(spec.frames)) for spec in specs]
    shares = np.bincount([system for system, _ in drawn], minlength=len(sizes)) / len(drawn)
    np.testing.assert_allclose(shares, np.asarray(chances), atol=0.025)
    assert (shares == 0).tolist() == (np.asarray(chances) == 0).tolist()
    assert all(max(n for s, n in drawn if s == system) == sizes[system] for system in np.flatnonzero(shares))


def test_the_order_in_which_systems_are_listed_does_not_matter(folders):
    def frames(listed):
        section = {"batch_size": 2}
        specs = Sampler(
            {"": PT.setup.source(stocks_draws(PT, listed, section)[0], section)}, 1, "training"
        ).spec
        return [(frame.path, frame.number) for number in range(50) for frame in specs(number).frames]

    assert frames(folders) == frames(folders[::-1])


SIZES = [6, 3, 4, 6, 2, 6, 3, 3, 5, 4] * 4


def database(tmp_path, batch_size, auto_prob=None):
    from deepmd.pt_expt.utils.lmdb_dataset import LmdbDataSystem
    from deepmd.utils.data import DataRequirementItem

    ids = [0] * 10 + [1] * 20 + [2] * 10
    path = systems.lmdb(tmp_path / "data.lmdb", SIZES, without_forces=range(0, 40, 3), frame_system_ids=ids)
    data = LmdbDataSystem(path, ["A", "B"], batch_size, auto_prob, seed=1)
    data.add_data_requirements([DataRequirementItem("force", 3, atomic=True)])
    return data, Sampler({"": PT_EXPT.setup.source(data, {"auto_prob": auto_prob})}, 1, "training")


@pytest.mark.parametrize("batch_size", [3, "auto:9", "max:9", "filter:4", "mix:13", "mix:5", "mix:40"])
def test_a_pass_over_lmdb_has_the_batches_of_stocks(tmp_path, batch_size):
    data, ours = database(tmp_path, batch_size)
    reader, theirs = data._reader, data._sampler.batches()

    def kinds(batches):
        flags = [float(reader.decode_batch(batch)["find_force"]) for batch in batches]
        return sorted(zip(flags, (sorted(reader.frame_nlocs[batch]) for batch in batches), strict=True))

    batches = [[frame.number for frame in ours.spec(n).frames] for n in range(2 * len(theirs))]
    first, second = batches[: len(theirs)], batches[len(theirs) :]
    assert kinds(first) == kinds(second) == kinds(theirs) and first != second
    assert sorted(itertools.chain(*first)) == sorted(itertools.chain(*second)) == list(range(len(reader)))


def test_auto_prob_on_lmdb_gives_stocks_shares(tmp_path):
    data, ours = database(tmp_path, 2, "prob_sys_size;0:1:0.8;1:2:0.2")
    draws = data._sampler.batches(), ([frame.number for frame in ours.spec(n).frames] for n in range(4000))
    counts = [np.bincount(data._reader.frame_system_ids[list(itertools.chain(*each))]) for each in draws]
    np.testing.assert_allclose(*(count / count.sum() for count in counts), atol=0.025)
