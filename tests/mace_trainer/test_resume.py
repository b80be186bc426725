"""Stopping and going on, the folder, the journal and `plot`."""

import errno
import itertools
import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import ase.io
import launch
import pytest
import torch
from filelock import FileLock, Timeout

from accum import AccumError, ConfigError, cli
from accum.mace import curves, loop, potential, run_files, step
from accum.runs import files, plot

from .runs import accum_mace, arguments, assert_same, run, stock

FIXTURES = Path(__file__).parent.parent / "fixtures"
# The rate is too high, so that the plateau scheduler and the patience both act.
EVENTFUL = {"lr": 0.3, "scheduler_patience": 0, "patience": 2, "start_swa": 7, "max_num_epochs": 10}


class Killed(BaseException):
    pass


def kill():
    raise Killed


def terminate(count=1):
    for _ in range(count):
        signal.raise_signal(signal.SIGTERM)


def interrupted(folder, argv, owner, name, call, action, stop=(SystemExit, Killed)):
    """A run in which `action` comes before that call of `owner.name`."""
    real, calls = getattr(owner, name), itertools.count(1)

    def stand_in(*given, **named):
        if next(calls) == call:
            action()
        return real(*given, **named)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(stop) as raised:
        patch.setattr(owner, name, stand_in)
        run(accum_mace, folder, argv)
    return raised.value


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def journal(folder, key):
    return [json.loads(line)[key] for line in (folder / "results" / "accum.jsonl").read_text().splitlines()]


def assert_same_files(ours, reference):
    names = sorted(path.name for path in (reference / "checkpoints").glob("*.pt"))
    assert sorted(path.name for path in (ours / "checkpoints").glob("*.pt")) == names
    for name in names:
        mine, theirs = (torch.load(folder / "checkpoints" / name)["model"] for folder in (ours, reference))
        torch.testing.assert_close(mine, theirs, rtol=0, atol=1e-10)


def test_stopped_and_killed_anywhere_it_ends_as_stock_does(small, tmp_path):
    flags = {**EVENTFUL, "batch_size": 3}
    reference, folder = run(stock, tmp_path / "stock", arguments(small, **flags)), tmp_path / "accum"
    log = "".join(path.read_text() for path in (tmp_path / "stock" / "logs").glob("*123.log"))
    assert "and starting Stage Two" in log, "the patience should act"
    argv, update = arguments(small, **flags, resume=True), (step.Step, "take")
    assert interrupted(folder, argv, *update, 2, terminate).code == 143  # inside an epoch
    assert (
        interrupted(folder, argv, *update, 1, lambda: signal.raise_signal(signal.SIGUSR1)).code == 138
    )  # its end
    assert (
        interrupted(folder, argv, potential.MaceTraining, "predict", 3, lambda: terminate(2)).code == 143
    )  # inside an update
    assert not list(folder.rglob("earlier-run-*"))
    interrupted(folder, argv, *update, 5, kill)
    interrupted(folder, argv, run_files.MaceFiles, "save", 2, kill)
    interrupted(folder, argv, loop, "save_checkpoint", 2, kill)
    interrupted(folder, argv, sys.modules["mace.cli.run_train"], "create_error_table", 1, kill)
    assert_same(run(accum_mace, folder, argv), reference)
    assert_same_files(folder, tmp_path / "stock")
    updates = sum(record["mode"] == "opt" for record in reference.records)
    assert journal(folder, "position") == list(range(3, updates + 1, 3))
    assert journal(folder, "frames") == list(range(9, 3 * updates + 1, 9))
    assert journal(folder, "seconds") == sorted(set(journal(folder, "seconds")))
    assert min(journal(folder, "lr")[:-2]) < 0.3, "the plateau scheduler should act"
    log = (folder / "logs" / "tiny_run-123.log").read_text()
    assert "stopped by SIGTERM at update 2, in epoch 0." in log and "was abandoned" in log
    assert "effective batch 3 frames over 1 rank, 30 updates (3 an epoch), going on after update 2" in log


def several_heads(small):
    heads = {
        name: {"train_file": str(small / f"{name}.xyz"), "valid_file": str(small / "valid.xyz")}
        for name in ("train", "other")
    }
    return {"heads": repr(heads), "train_file": None, "valid_file": None}


@pytest.mark.parametrize("name", ["heads", "schedulefree", "workers"])
def test_other_ways_of_training_go_on_exactly(name, small, tmp_path, monkeypatch):
    flags = {
        "heads": {**several_heads(small), "scheduler": "ExponentialLR", "lr_scheduler_gamma": 0.5},
        "schedulefree": {"optimizer": "schedulefree", "eval_interval": 2, "ema": None},
        "workers": {"num_workers": 2, "acc_freq": 2, "batch_size": 2, "max_atoms": 12},
    }[name]
    argv = arguments(small, **{"batch_size": 3, "max_num_epochs": 3, "resume": True, **flags})
    whole = run(accum_mace, tmp_path / "whole", argv)
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    interrupted(tmp_path / "cut", argv, step.Step, "take", 6, kill)
    again = run(accum_mace, tmp_path / "cut", argv)
    assert_same(again, whole)
    assert sum(learning for learning, _, _ in again.passes) < sum(learning for learning, _, _ in whole.passes)


def test_a_finished_run_other_flags_damage_and_a_fresh_start(small, tmp_path, capsys):
    argv, folder = arguments(small, batch_size=3, resume=True), tmp_path / "run"
    run(accum_mace, folder, argv)
    before = contents(folder)
    assert not run(accum_mace, folder, argv).passes and "already finished" in capsys.readouterr().out
    for flag in ("--r_max=3.0", "--lr=0.5", "--acc_freq=2", f"--train_file={small / 'other.xyz'}"):
        with pytest.raises(ConfigError, match=f"{flag.split('=')[0]} is .* was trained with"):
            run(accum_mace, folder, [*argv, flag])
    assert contents(folder) == before

    os.truncate(folder / "checkpoints" / "tiny_run-123_update-6.accum", 500)
    longer = run(stock, tmp_path / "stock", arguments(small, batch_size=3, max_num_epochs=3))
    assert_same(run(accum_mace, folder, [*argv, "--max_num_epochs=3"]), longer)
    assert (folder / "checkpoints" / "earlier-run-1" / "tiny_run-123_update-6.accum").stat().st_size == 500

    before = {name: data for name, data in contents(folder).items() if not name.startswith("logs")}
    run(accum_mace, folder, arguments(small, batch_size=3, max_num_epochs=1))
    assert set(before.values()) <= set(contents(folder).values()) and journal(folder, "position") == [3]


def test_resume_takes_over_a_run_of_maces_own(small, tmp_path):
    run(stock, tmp_path / "stock", arguments(small, batch_size=3))
    shutil.copytree(tmp_path / "stock", tmp_path / "accum")
    with pytest.raises(ConfigError, match="do not load into this model"):
        run(accum_mace, tmp_path / "accum", arguments(small, hidden_irreps="2x0e", resume=True))
    more = {"batch_size": 3, "max_num_epochs": 3}
    reference = run(stock, tmp_path / "stock", arguments(small, **more, restart_latest=True))
    assert_same(run(accum_mace, tmp_path / "accum", arguments(small, **more, resume=True)), reference)


def test_a_run_that_was_taken_over_keeps_its_plateau_scheduler_through_a_requeue(small, tmp_path):
    flags = {"batch_size": 3, "lr": 0.3, "scheduler_patience": 1}
    run(stock, tmp_path / "stock", arguments(small, **flags, max_num_epochs=1))
    shutil.copytree(tmp_path / "stock", folder := tmp_path / "accum")
    reference = run(
        stock, tmp_path / "stock", arguments(small, **flags, max_num_epochs=6, restart_latest=True)
    )
    argv = arguments(small, **flags, max_num_epochs=6, resume=True)
    interrupted(folder, argv, step.Step, "take", 5, terminate)
    assert_same(run(accum_mace, folder, argv), reference)
    assert min(journal(folder, "lr")) < 0.3, "the plateau scheduler should act"


def test_on_changed_data_the_log_shows_the_e0s_in_use(small, tmp_path):
    data, folder = shutil.copytree(small, tmp_path / "data"), tmp_path / "run"
    argv = arguments(data, batch_size=3, resume=True, E0s="average")
    interrupted(folder, argv, step.Step, "take", 4, terminate)
    frames = ase.io.read(data / "train.xyz", ":")
    for atoms in frames:
        atoms.info["REF_energy"] += 4.8 * len(atoms)
    ase.io.write(data / "train.xyz", frames)
    run(accum_mace, folder, argv)
    log = (folder / "logs" / "tiny_run-123.log").read_text()
    in_use = torch.load(folder / "tiny.model", weights_only=False).atomic_energies_fn.atomic_energies
    shown = re.findall(
        r"\d+: (-?\d+\.\d+)", [line for line in log.splitlines() if "Atomic Energies used" in line][-1]
    )
    assert "train.xyz has changed" in log
    assert list(map(float, shown)) == pytest.approx(in_use.ravel().tolist(), abs=1e-5)


def test_a_final_model_that_cannot_be_written_is_named(small, tmp_path, monkeypatch):
    def save(content, *given, real=torch.save, **named):
        if isinstance(content, torch.nn.Module):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(content, *given, **named)

    argv = arguments(small, batch_size=3, max_num_epochs=1, resume=True)
    with monkeypatch.context() as patch, pytest.raises(AccumError, match=r"\.model.*No space left"):
        patch.setattr(torch, "save", save)
        run(accum_mace, tmp_path, argv)
    assert not list(tmp_path.rglob("*.model"))
    run(accum_mace, tmp_path, argv)
    assert (tmp_path / "tiny.model").exists()


@pytest.mark.parametrize("number", [1, 2])
def test_every_format_of_state_opens(number, small, tmp_path):
    """Each was written after update 2 of this command."""
    argv = arguments(small, batch_size=3, resume=True, hidden_irreps="2x0e")
    (tmp_path / "old" / "checkpoints").mkdir(parents=True)
    shutil.copy(
        FIXTURES / f"mace-state-format-{number}.accum",
        tmp_path / "old/checkpoints/tiny_run-123_update-2.accum",
    )
    again, whole = run(accum_mace, tmp_path / "old", argv), run(accum_mace, tmp_path / "whole", argv)
    assert sum(record["mode"] == "opt" for record in again.records) == 4
    assert (again.weights - whole.weights).abs().max() < 1e-8


def test_a_failed_save_leaves_the_best_checkpoint(small, tmp_path):
    argv = arguments(small, batch_size=3, lr=0.001)
    interrupted(tmp_path, argv, files, "replacing", 4, kill)  # a state, a checkpoint, a state, and this
    assert [path.name for path in tmp_path.glob("checkpoints/*.pt")] == ["tiny_run-123_epoch-0.pt"]


def test_a_second_run_is_refused_and_one_of_another_name_is_not(small, tmp_path):
    argv = arguments(small, batch_size=3, resume=True)

    lock = FileLock(tmp_path / "checkpoints" / ".tiny_run-123.lock", timeout=0)
    interrupted(tmp_path, argv, step.Step, "take", 5, lock.acquire, stop=Timeout)
    before = contents(tmp_path)
    with lock:
        for flags in (argv, argv[:-1]):
            with pytest.raises(ConfigError, match="in use by another run"):
                run(accum_mace, tmp_path, flags)
        assert contents(tmp_path) == before
        run(accum_mace, tmp_path, [*argv, "--name=other", "--max_num_epochs=1"])
    run(accum_mace, tmp_path, argv)
    records = (tmp_path / "results/tiny_run-123_train.txt").read_text()
    other, tiny = curves.runs_in(str(tmp_path))
    assert list(other.columns["loss"]) == [3] and list(tiny.columns["loss"]) == [3, 6]
    errors = [
        record["rmse_f"] for record in map(json.loads, records.splitlines()) if record["mode"] == "eval"
    ]
    assert tiny.columns["rmse_f_val"] == dict(zip([0, 3, 6], errors, strict=True))
    axes = {axis.get_title(): axis for axis in plot.draw([tiny]).axes}
    assert {"rmse_e_per_atom", "loss", "peak memory"} <= axes.keys()
    assert axes["rmse_f"].get_ylabel() == "eV/Å" and axes["peak memory"].get_ylabel() == "MB"
    assert 100 < axes["peak memory"].lines[0].get_ydata()[0] < 10_000
    assert axes["rmse_f"].lines[0].get_xdata().tolist() == [0, 9, 18]
    assert cli.main(["plot", str(tmp_path), "-o", str(tmp_path / "a.png")]) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"global_batch_size": 50}, r"fewer than --global_batch_size \(50\)"),
        ({"energy_key": "e", "forces_key": "f"}, "MACE cannot set this run up: .*'e'"),
        (
            {"valid_file": None, "valid_fraction": 0.5, "hidden_irreps": "4x0e", "MLP_irreps": "x"},
            "cannot set",
        ),
    ],
)
def test_bad_data_writes_nothing(flags, message, data, tmp_path):
    with pytest.raises(ConfigError, match=message):
        run(accum_mace, tmp_path, arguments(data, **flags))
    assert not list(tmp_path.iterdir())


def test_the_real_command_saves_at_a_sigterm_to_all_its_processes(small, tmp_path):
    argv = arguments(small, batch_size=3, max_num_epochs=10**5, num_workers=2, resume=True)
    with launch.started([sys.executable, "-m", "accum", "mace", *argv], tmp_path) as process:
        deadline = time.monotonic() + 200
        while not list(tmp_path.glob("checkpoints/*.pt")):
            assert process.poll() is None and time.monotonic() < deadline, launch.output(tmp_path)
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(60) == 143, launch.output(tmp_path)
    assert "accum: stopped by SIGTERM" in launch.output(tmp_path) and "Traceback" not in launch.output(
        tmp_path
    )
