"""What a start takes from a checkpoint, and when it refuses one or its folder."""

import errno
import json
import os
import shutil
import time
from pathlib import Path

import launch
import numpy as np
import psutil
import pytest

import accum
from accum.deepmd.run.loop import TrainingLoop

from . import systems
from .jobs import (
    DPA1,
    DPA2,
    DPA3,
    FLOAT64,
    build,
    by_updates,
    call,
    descriptor,
    inside,
    load,
    multi_task,
    only,
    training,
)
from .test_requeue import EVERY, contents, stopped

SMALL = {"sel": 8, "rcut": 3.5, "channels": 4, "n_radial": 3, "n_blocks": 1, "lmax": 1, **FLOAT64}
DPA4 = {
    "type": "dpa4",
    "type_map": ["A", "B"],
    "descriptor": SMALL,
    "fitting_net": {"neuron": [4], **FLOAT64},
}


def rewritten(bench, job, *changes, **keys):
    shutil.copy(bench.job(*changes, **keys).folder / "input.json", job.folder)
    return job


def assert_starts_from(job, path, *flags):
    """The model's tensors at the moment when training would begin."""
    expected, seen = load(path)["model"], {}

    def run(self):
        state = self.trainer.inner.state_dict()
        seen.update({name: value.numpy().copy() for name, value in state.items() if hasattr(value, "shape")})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingLoop, "run", run)
        job.run("accum", *flags)
    assert seen.keys() == {name for name, value in expected.items() if hasattr(value, "shape")}
    for name, value in seen.items():
        np.testing.assert_array_equal(value, np.asarray(expected[name]), name)


def assert_every_start_is_exact(job):
    path = job.checkpoint(2)
    for flags in (["--resume"], ["--restart", path], ["--init-model", path]):
        assert_starts_from(job, path, *flags)


@pytest.mark.parametrize("tasks", [1, 2])
def test_every_start_has_exactly_the_checkpoints_tensors(bench, tasks):
    job = bench.job(by_updates(), **({"transform": multi_task} if tasks == 2 else {}))
    assert_every_start_is_exact(stopped(job, "accum"))


@only("pt")
def test_a_lora_fine_tune_keeps_its_adapters(bench):
    flags = "--finetune", bench.change({"model": DPA4}).start[1], "--resume"
    bench.change({"model": {"lora": {"rank": 2}}}, training(numb_steps=3, enable_ema=True, accum={}))
    whole, job = bench.job().run("accum", *flags), stopped(bench.job(), "accum", *flags)
    assert_every_start_is_exact(job)
    job.run("accum", *flags).assert_matches(whole)
    np.testing.assert_allclose(
        *(each.weights(None, "model_ema") for each in (job, whole)), rtol=0, atol=1e-10
    )
    plain = bench.job(training(accum=None))
    with inside(plain.folder), pytest.raises(accum.ConfigError, match="LoRA"):
        accum.deepmd.wrap(restarted(plain, job.checkpoint(2)))


def restarted(job, path):
    from deepmd.pt.entrypoints.main import get_trainer
    from deepmd.utils.argcheck import normalize
    from deepmd.utils.compat import update_deepmd_input

    config = update_deepmd_input(json.loads((job.folder / "input.json").read_text()), warning=False)
    return get_trainer(normalize(config), restart_model=str(path))


OTHER_MODELS = {
    "model.type_map is ['B', 'A'] in the input": {"type_map": ["B", "A"]},
    "model.descriptor.rcut is 3.0 in the input": {"descriptor": {"rcut": 3.0}},
    "model.fitting_net.neuron is [6] in the input": {"fitting_net": {"neuron": [6]}},
}


@pytest.mark.parametrize("program", ["accum", "dp"])
def test_another_model_is_refused_by_its_first_key(bench, capsys, program):
    job = bench.job(training(save_freq=2)).run(program)
    for message, model in OTHER_MODELS.items():
        for steps, flags in [(4, ["--resume"]), (8, ["--resume"]), (8, ["--restart", "model.ckpt"])]:
            before = contents(rewritten(bench, job, {"model": model}, training(numb_steps=steps)).folder)
            job.run("accum", *flags, status=2)
            assert message in capsys.readouterr().err and contents(job.folder) == before
    rewritten(bench, job, transform=multi_task).run("accum", "--resume", status=2)
    assert "model.model_dict is ['one', 'two']" in capsys.readouterr().err
    bench.job({"model": {"type_map": ["B", "A"]}}).run("accum", "--init-model", job.checkpoint(), status=2)
    assert "use --finetune" in capsys.readouterr().err
    same = {"model": {"_comment": "a", "descriptor": {"seed": 5, "activation_function": "tanh"}}}
    assert rewritten(bench, job, same, training(numb_steps=6)).run("accum", "--resume").saved()[-1] == 6


MODELS = {
    "dpa1": descriptor({**DPA1, "sel": [3, 3]}),
    "dpa2": descriptor(DPA2),
    "dpa3": descriptor(DPA3),
    "dos": {
        "model": {"fitting_net": {"type": "dos", "numb_dos": 3, "neuron": [3]}},
        "loss": {"type": "dos", "start_pref_dos": 1},
    },
}


@pytest.mark.parametrize(
    ("backend", "name"), [("pt", "dpa1"), ("pt", "dos"), ("pd", "dpa2"), ("pt-expt", "dpa3")]
)
def test_a_model_is_its_own_after_the_neighbour_statistics(bench, name, capsys):
    job = bench.job(MODELS[name], training(numb_steps=1))
    for _ in range(2):
        assert call("accum", bench.backend, ["train", "input.json", "--resume"], job.folder, False) == 0
    assert "already finished" in capsys.readouterr().out


def test_a_run_from_other_weights_is_resumed_with_its_own_model_and_sel(bench, capsys):
    other = {"model": {"descriptor": {"rcut_smth": 0.6}}}
    job = bench.accum(other).run("accum", "--resume")
    assert "already finished" in capsys.readouterr().out
    rewritten(bench, job, other, {"model": {"descriptor": {"sel": "auto"}}}, training(numb_steps=5))
    assert job.run("accum", "--resume").saved()[-1] == 5


def test_resume_passes_over_nothing_but_damage(bench, capsys, monkeypatch):
    job = stopped(bench.job(by_updates(), EVERY), "accum")
    before = contents(job.folder)
    for method, name, number in [
        ("read_bytes", job.checkpoint(2).name, errno.EIO),
        ("read_bytes", job.checkpoint(2).name, errno.EACCES),
        ("iterdir", "", errno.EACCES),
    ]:

        def failing(path, real=getattr(Path, method), name=name, number=number):  # noqa: B008
            if path.name == name:
                raise OSError(number, os.strerror(number))
            return real(path)

        with monkeypatch.context() as patch:
            patch.setattr(Path, method, failing)
            job.run("accum", "--resume", status=2)
        assert f"cannot be read: {os.strerror(number)}" in capsys.readouterr().err
        assert contents(job.folder) == before


@pytest.mark.parametrize("other", [{}, training(save_ckpt="elsewhere/model.ckpt")], ids=["folder", "curve"])
def test_a_second_run_in_a_folder_that_is_in_use_changes_nothing(bench, capsys, monkeypatch, other):
    job = bench.job(by_updates(), EVERY)

    def train(self, span, *rest, real=TrainingLoop.train):
        if span.start == 2:
            monkeypatch.undo()
            before = contents(rewritten(bench, job, by_updates(), other).folder)
            for flags in ([], ["--resume"]):
                job.run("accum", *flags, status=2)
                assert "in use by another run" in capsys.readouterr().err
            assert contents(job.folder) == before
        real(self, span, *rest)

    monkeypatch.setattr(TrainingLoop, "train", train)
    assert job.run("accum").saved() == [1, 2, 3, 4] and TrainingLoop.train is not train


@only("pt")
def test_a_script_respects_the_lock(bench):
    from filelock import FileLock

    job = bench.job()
    with inside(job.folder), FileLock(".accum.lock"), pytest.raises(accum.ConfigError, match="in use"):
        accum.deepmd.wrap(trainer := build(job))
        trainer.run()


RANK = """
import os, pathlib, time
from accum.runs import launcher, lock
launcher.follow()
rank = os.environ.get("PADDLE_TRAINER_ID") or os.environ["RANK"]
with lock.holding([pathlib.Path(rank)]):
    pathlib.Path(f"{rank}.pid").write_text(str(os.getpid()))
    time.sleep(200)
"""


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_ranks_end_with_a_launcher_that_is_killed(framework, tmp_path):
    from accum.runs import lock

    (tmp_path / "rank.py").write_text(RANK)
    deadline, pids = time.monotonic() + 150, [tmp_path / f"{rank}.pid" for rank in (0, 1)]
    with launch.started([*launch.launcher(framework, 2), "rank.py"], tmp_path) as process:
        while not all(path.exists() and path.read_text() for path in pids):
            assert process.poll() is None and time.monotonic() < deadline, launch.output(tmp_path)
            time.sleep(0.1)
        ranks = [psutil.Process(int(path.read_text())) for path in pids]
        with pytest.raises(accum.ConfigError, match="in use"), lock.holding([tmp_path / "0"]):
            pass
        process.kill()
        while any(map(is_alive, ranks)):
            assert time.monotonic() < deadline
            time.sleep(0.1)
    with lock.holding([tmp_path / "0", tmp_path / "1"]):
        pass


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def two_systems(bench, lacking, lacks_first):
    """`a` and `z`, of which one lacks some arrays."""
    paths = []
    for seed, name in enumerate("az" if lacks_first else "za"):
        values = {**systems.frames(seed=seed), "fparam": np.random.default_rng(seed).normal(size=(4, 2))}
        values = {key: value for key, value in values.items() if seed or key not in lacking}
        paths.append(systems.write(bench.folder / name, values))
    return paths


@only("pt", "pt-expt")
@pytest.mark.parametrize("lacks_first", [True, False])
def test_systems_with_and_without_fparam_in_any_order(bench, lacks_first):
    paths = two_systems(bench, ["fparam"], lacks_first)
    bench.change({"model": {"fitting_net": {"numb_fparam": 2, "default_fparam": [0.5, 2.0]}}})
    jobs = [bench.use(order).job(training(acc_freq=2)).run("accum") for order in (paths, paths[::-1])]
    np.save(Path(paths[0]) / "set.000" / "fparam.npy", np.tile([0.5, 2.0], (4, 1)))
    written_out = bench.job(training(acc_freq=2)).run("accum")
    for job in jobs:
        job.assert_matches(written_out)


def test_systems_that_differ_in_their_labels_in_any_order(bench):
    paths = two_systems(bench, ["energy", "virial", "atom_ener"], True)
    prefactors = {f"{end}_pref_{term}": 1 for end in ("start", "limit") for term in ("v", "ae")}
    bench.change({"loss": prefactors}, training(acc_freq=2))
    first, second = (bench.use(order).job().run("accum") for order in (paths, paths[::-1]))
    first.assert_matches(second)


def test_a_set_without_energies_does_not_reach_the_bias(bench):
    values = {**systems.frames(), "energy": np.full((4, 1), -60.0)}
    unlabelled = {name: value for name, value in values.items() if name != "energy"}
    path = systems.add_set(systems.write(bench.folder / "sets", unlabelled), values)
    job = bench.use(path).job({"model": {"data_stat_nbatch": 4}}, training(numb_steps=1)).run("accum")
    (bias,) = (value for name, value in load(job.checkpoint())["model"].items() if name.endswith("out_bias"))
    assert np.asarray(bias).ravel() @ [2, 4] == pytest.approx(-60)
