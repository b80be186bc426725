"""Files that cannot be read or written, and logs that `plot` must take."""

import json
import os
import resource
import signal

import numpy as np
import pytest
import yaml

from accum.deepmd import curves
from accum.deepmd.run.progress import RunProgress

from . import systems
from .jobs import by_updates, call, multi_task, only, training


def refused(job, capsys, *flags):
    before = sorted(os.listdir(job.folder))
    job.run("accum", *flags, status=2)
    assert sorted(os.listdir(job.folder)) == before
    return capsys.readouterr().err.split("accum: error:")[1]


def test_a_checkpoint_that_is_cut_short(bench, capsys):
    job, whole = bench.job(), bench.start[1].read_bytes()
    for flag, size in [("--restart", 0), ("--init-model", 300), ("--finetune", len(whole) - 30)]:
        job.checkpoint(9).write_bytes(whole[:size])
        error = refused(job, capsys, flag, job.checkpoint(9).name)
        assert f"{job.checkpoint(9).name} does not load: it is cut short" in error


@only("pt")
@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (
            training(disp_file="logs/lcurve.out"),
            [],
            "disp_file: logs/lcurve.out cannot be written, since the folder",
        ),
        (training(disp_file="."), [], "it is a folder"),
        (training(save_ckpt="input.json/model"), [], "input.json is not a folder"),
        ({}, ["-o", "logs/out.json"], "--output: logs/out.json"),
        (training(training_data={"sys_probs": [0.5, 0.5]}), [], "sys_probs has 2 entries for 1 systems"),
        (training(training_data={"sys_probs": [0.5]}), [], "sys_probs adds up to 0.5"),
    ],
)
def test_bad_input_writes_nothing(bench, capsys, change, flags, message):
    assert message in refused(bench.job(change), capsys, *flags)


@only("pt")
@pytest.mark.parametrize("blank", ["\t", "\xa0\xa0"])
def test_yaml_with_an_odd_blank(bench, capsys, blank):
    text = yaml.safe_dump(bench.config).replace("\n  seed: 1", f"\n{blank}seed: 1")
    (bench.folder / "input.yaml").write_text(text, encoding="utf-8")
    assert call("accum", "pt", ["train", "input.yaml"], bench.folder) == 2
    error = capsys.readouterr().err
    assert "at line" in error and "plain spaces" in error


def test_a_save_that_fails_names_the_file_and_the_cause(bench, capsys, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def save(self, *rest, real=RunProgress.save):
        handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]) if self.position == 2 else limits)
        try:
            real(self, *rest)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)

    monkeypatch.setattr(RunProgress, "save", save)
    job = bench.job(training(save_freq=1)).run("accum", status=1)
    assert f"{job.checkpoint(2).name} cannot be written: File too large" in capsys.readouterr().err
    assert job.saved() == [1] and job.checkpoint().is_file() and not list(job.folder.glob(".*.partial"))


def test_two_runs_in_one_folder_and_a_task_with_a_space(bench):
    def spaced(config):
        return json.loads(json.dumps(multi_task(config)).replace('"two"', '"ice 2"'))

    job = bench.job(by_updates()).run("accum")
    other = bench.job(training(numb_steps=2, disp_file="b.out", save_ckpt="b.ckpt"), transform=spaced)
    (other.folder / "input.json").replace(job.folder / "input.json")
    job.run("accum")
    first, second = (curves.read_run(run) for run in curves.runs_in(str(job.folder)))
    assert list(first.columns["loss"]) == [1, 2, 4] and job.saved() == [4]
    assert list(second.columns["loss"]) == list(second.columns["rmse_e_trn_ice 2"]) == [1, 2]
    # As 0.1.0 left it: one name for every journal.
    (job.folder / "b.out.accum.jsonl").rename(job.folder / "accum.jsonl")
    assert "loss" not in curves.read_run(str(job.folder / "b.out")).columns  # it may be lcurve.out's
    (job.folder / "lcurve.out").unlink()
    assert curves.read_run(str(job.folder / "b.out")).columns["loss"] == second.columns["loss"]


def test_plot_reads_a_header_that_was_glued_onto_a_row(tmp_path):
    header = "# step rmse_trn lr\n"
    (tmp_path / "lcurve.out").write_text(f"{header} 1 5.0 0.1\n 2 4.{header} 2 3.0 0.1\n")
    assert curves.read_run(str(tmp_path)).columns["rmse_trn"] == {1: 5.0, 2: 3.0}


def test_plot_takes_a_name_as_text(tmp_path):
    (folder := tmp_path / r"$\nonsense$").mkdir()
    (folder / "lcurve.out").write_text("# step rmse_trn_$\\x$ lr\n 1 5.0 0.1\n 2 4.0 0.1\n")
    assert call("accum", "pt", ["plot", folder], tmp_path) == 0 and (tmp_path / "accum.png").exists()


@pytest.mark.parametrize("cut", range(12))
def test_plot_takes_a_last_row_without_a_newline_if_it_is_whole(tmp_path, cut):
    curve = "# step rmse_trn lr\n 1 5.00e+00 1.0e-02\n 2 3.00e+00 1.0e-03"
    journal = "\n".join(
        json.dumps({"format": 1, "position": n, "step_unit": "update", "loss": n}) for n in (1, 2)
    )
    for name, text in (("lcurve.out", curve), ("accum.jsonl", journal)):
        (tmp_path / name).write_text(text[: len(text) - cut])
    columns = curves.read_run(str(tmp_path)).columns
    assert list(columns["rmse_trn"]) == list(columns["loss"]) == ([1] if cut else [1, 2])


def test_an_array_that_is_cut_short_is_named(bench, capsys, workers):
    folder = bench.folder / "data" / "set.000"
    for name, size in [("force", 200), ("coord", 60), ("energy", 0)]:
        whole = (folder / f"{name}.npy").read_bytes()
        os.truncate(folder / f"{name}.npy", size)
        assert f"{folder / name}.npy is cut short" in refused(bench.job(), capsys)
        (folder / f"{name}.npy").write_bytes(whole)
    start = bench.start
    workers(1)
    np.save(folder / "force.npy", np.load(folder / "force.npy")[:3])
    bench.job().run("accum", *start, status=1)
    assert f"{folder / 'force.npy'} has the shape (3, 18), but coord.npy has 4" in capsys.readouterr().err


@only("pt")
def test_an_hdf5_file_that_is_cut_short_is_named(bench, capsys):
    os.truncate(path := systems.hdf5(bench.folder / "all.hdf5", bench.data), 900)
    assert "all.hdf5 is cut short" in refused(bench.use(path).job(), capsys)


@only("pd")
def test_cinn_is_refused_by_name(bench, capsys, monkeypatch):
    monkeypatch.setenv("CINN", "1")
    assert "CINN=1 is not supported" in refused(bench.job(), capsys)
