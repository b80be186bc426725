"""One recipe on mixed sizes gives one result on 1, 2 and 3 ranks, with any workers and through restarts."""

import functools
import json
import os
from pathlib import Path
from unittest import mock

import launch
import numpy as np
import pytest
import substances

from .jobs import Bench, Job, by_updates, merged, multi_task, training

pytestmark = pytest.mark.xdist_group("order-on-ranks")
FRAMEWORKS = {"pt": "torch", "pt-expt": "torch", "pd": "paddle"}
END, STOP = 6, 4  # the ranks' worker sends SIGTERM in the window that ends at 4


class Recipes:
    """The inputs of one backend, and their runs on one rank."""

    def __init__(self, backend, folder, generated):
        self.backend, self.folder, self.data = backend, folder, generated / "molecules"
        config = substances.molecules_input(self.data)
        systems = sorted(map(str, self.data.iterdir()))  # a folder's would meet sys_probs in any order
        data = {"systems": systems, "batch_size": "auto:16", "sys_probs": [0.4, 0.3, 0.3]}
        keys = {"numb_steps": END, "save_freq": STOP, "disp_freq": 2, "acc_freq": 1}
        self.config = merged(
            config, training(training_data=data, validation_data={**data, "numb_btch": 2}, **keys)
        )
        self.whole = {name: self.job(name, 1).run("accum") for name in ("plain", "multi-task", "ramp")}

    def job(self, name, ranks, tag=""):
        keys = by_updates(1, None, global_acc_freq=6)
        if name == "ramp":
            keys = by_updates(6 // ranks, None, ramp={"2": 12 // ranks, "5": 6 // ranks})
        config = merged(self.config, keys)
        if name == "multi-task":  # whose length and shares come from epochs: 35 batches
            epochs = {"numb_steps": None, "model_prob": None, "num_epoch_dict": {"one": 0.012, "two": 0.008}}
            config = merged(multi_task(config), {"training": epochs})
        return Job(self.backend, self.folder / f"{name}-{ranks}{tag}", config)

    def eight_frames(self):
        """Stock's run at batch 8, and the job for two ranks."""
        bench, source = Bench(self.backend, self.folder / "eight"), self.data / "CH4O2"
        system = bench.folder / "first"
        (system / "set.000").mkdir(parents=True)
        for path in source.glob("*.raw"):
            (system / path.name).write_bytes(path.read_bytes())
        for path in source.glob("set.000/*.npy"):
            np.save(system / "set.000" / path.name, np.load(path)[:8])
        np.save(
            system / "set.000" / "box.npy", np.tile(50 * np.eye(3).ravel(), (8, 1))
        )  # stock's pt_expt needs one
        bench.config = merged(self.config, training(8, validation_data=None))
        bench.use(str(system)).change(training(training_data={"sys_probs": None}))
        return bench.stock(), bench.job(by_updates(4)), bench.start


@pytest.fixture(scope="module")
def recipes(generated, tmp_path_factory):
    from deepmd.pd.utils import env as _pd  # noqa: F401 - stock reads the environment once
    from deepmd.pt.utils import env as _pt  # noqa: F401
    from deepmd.pt_expt.utils import env as _pt_expt  # noqa: F401

    with mock.patch.dict(os.environ, SAMPLER_RECORD="1"):
        yield functools.cache(lambda backend: Recipes(backend, tmp_path_factory.mktemp(backend), generated))


@pytest.fixture(scope="module")
def on_ranks(recipes, tmp_path_factory):
    """A function from a backend, a number of ranks and a case to its job and to what that should equal."""

    @functools.cache
    def launched(framework, ranks):
        cases, entries = {}, []

        def add(name, job, expected, *flags, fault=None):
            cases[job.backend, name] = job, expected
            entry = {"backend": job.backend, "arguments": job.arguments(*flags), "folder": str(job.folder)}
            entries.append({**entry, "fault": fault, "workers": (4, 1, 0)[len(entries) % 3]})

        for made in (recipes(backend) for backend, its in FRAMEWORKS.items() if its == framework):
            add("plain", made.job("plain", ranks), made.whole["plain"])
            for name, whole in made.whole.items():
                if ranks == 2:
                    add(f"{name} stopped", made.job(name, 2, "-stopped"), whole, fault="sigterm")
                else:
                    stopped = launched(framework, 2)[0][made.backend, f"{name} stopped"][0]
                    add(
                        f"{name} restarted",
                        made.job(name, 3, "-again"),
                        whole,
                        "--restart",
                        stopped.checkpoint(),
                    )
            if ranks == 2:
                stock, job, start = made.eight_frames()
                add("eight frames", job, stock, *start)
        folder = tmp_path_factory.mktemp(f"{framework}{ranks}")
        (folder / "jobs.json").write_text(json.dumps(entries))
        command = [*launch.launcher(framework, ranks), Path(__file__).with_name("ranks_worker.py"), framework]
        return cases, launch.run(command, folder, check=False)[1][-6000:]

    def case(backend, ranks, name):
        cases, output = launched(FRAMEWORKS[backend], ranks)
        assert (cases[backend, name][0].folder / "rank-1.npz").exists(), output
        return cases[backend, name]

    return case


@pytest.mark.parametrize("count", [None, 1, 4])
def test_workers_change_nothing(recipes, workers, backend, count):
    whole = recipes(backend).whole["plain"]
    workers(count)
    job = recipes(backend).job("plain", 1, f"-{count}").run("accum")
    job.assert_matches(whole, 0)
    assert job.lcurve().tolist() == whole.lcurve().tolist()


@pytest.mark.parametrize("name", ["plain", "multi-task", "ramp"])
def test_every_backend_sees_the_same_frames(recipes, name):
    pt, pt_expt, pd = (recipes(backend).whole[name].frames() for backend in FRAMEWORKS)
    assert pt == pt_expt == pd and len(pt) == (54 if name == "ramp" else 36)
    assert {system for system, _ in pt} == {0, 1, 2}


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_run_from_scratch_is_the_same_on_any_ranks(on_ranks, backend, ranks):
    job, whole = on_ranks(backend, ranks, "plain")
    job.assert_matches(whole)
    # Each line names its window. Ranks are dealt the batches by their sizes.
    ours, theirs = (
        {line for path in run.folder.glob("Sample_rank_*") for line in path.read_text().splitlines()}
        for run in (job, whole)
    )
    assert ours == theirs and len(ours) == 36
    np.testing.assert_allclose(job.lcurve(), whole.lcurve(), rtol=0.011)  # the validation batches too


@pytest.mark.parametrize("name", ["plain", "multi-task", "ramp"])
def test_stopped_on_two_ranks_and_restarted_on_three(on_ranks, backend, name):
    assert on_ranks(backend, 2, f"{name} stopped")[0].saved() == [STOP]
    job, whole = on_ranks(backend, 3, f"{name} restarted")
    job.assert_matches(whole)
    assert job.saved() == [END]


def test_eight_frames_on_two_ranks_are_stocks_batch_of_eight(on_ranks, backend):
    job, stock = on_ranks(backend, 2, "eight frames")
    job.assert_matches(stock)
