"""The order of frames in whole runs on one rank: kinds of data, seeds, restarts, and the readers."""

import os
import re
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

import launch
import numpy as np
import pytest

import accum
from accum.deepmd.run.loop import TrainingLoop
from accum.deepmd.trainers.compute import Compute

from . import systems
from .jobs import DPA1, STOCK_ORDER, build, by_updates, descriptor, inside, load, multi_task, only, training


def part(values, rows):
    return {name: value[rows] for name, value in values.items()}


def several(bench):
    data = [systems.write(bench.folder / f"s{n}", systems.frames(n, seed=n)) for n in (5, 7)]
    return bench.use(data).change(training(validation_data={"systems": data, "batch_size": 2}))


@pytest.mark.parametrize("kind", ["sets", "hdf5", "nopbc"])
def test_other_forms_of_the_four_frames_give_stocks_batch(bench, workers, kind):
    values = systems.frames()
    if (
        kind == "nopbc"
    ):  # which stock's pt_expt cannot read, so the reference has a box that is too wide to matter
        bench.use(systems.write(bench.folder / "wide", {**values, "box": 10 * values["box"]}))
    stock = bench.stock()
    if kind == "nopbc":
        (Path(bench.data) / "nopbc").touch()
        bench.use(bench.data)
    else:
        data = systems.add_set(
            systems.write(bench.folder / "two", part(values, [0])), part(values, [1, 2, 3])
        )
        bench.use(systems.hdf5(bench.folder / "two.hdf5", data) if kind == "hdf5" else data)
    workers(2)
    bench.accum(by_updates(2, 2)).assert_matches(stock)


@only("pt", "pt-expt")
def test_lmdb_is_read_by_workers_and_a_restart_replays_nothing(bench, workers, recorded):
    bench.change(descriptor(DPA1)).use(systems.lmdb(bench.folder / "mixed.lmdb", (6, 4, 5, 3) * 2))
    whole = bench.accum(by_updates(2), training(save_freq=2))
    workers(2)
    again = bench.job(by_updates(2)).run("accum", "--restart", whole.checkpoint(2))
    again.assert_matches(whole)
    assert again.frames() == whole.frames()[4:] and sorted(f for _, (f,) in whole.frames()) == list(range(8))


@only("pt")
def test_sets_with_different_labels_share_no_batch(bench, recorded):
    """Stock would take a batch's flags from its first frame, and train on zeros."""
    unlabelled = {name: value for name, value in systems.frames(seed=1).items() if name != "force"}
    systems.add_set(bench.data, unlabelled)
    batches = [sorted(frames) for _, frames in bench.accum().frames()]
    assert sorted(batches) == [[0, 1, 2, 3]] * 2 + [[4, 5, 6, 7]] * 2


@only("pt-expt")
def test_numb_copy_and_mixed_batches(bench, recorded):
    bench.change(descriptor(DPA1))
    bench.accum(training("mixed:4")).assert_matches(bench.stock(training("mixed:4")))
    np.save(Path(bench.data) / "set.000" / "numb_copy.npy", np.array([[2], [0], [1], [3]]))
    ours = bench.accum(by_updates(6))
    copied = systems.write(bench.folder / "copied", part(systems.frames(), [0, 0, 2, 3, 3, 3]))
    ours.assert_matches(bench.use(copied).stock(training(6)))
    assert sorted(frame for _, (frame,) in ours.frames()[:6]) == [0, 0, 2, 3, 3, 3]
    small = {"coord": systems.frames()["coord"][:, :9], "box": systems.frames()["box"], "energy": np.ones(4)}
    bench.use([bench.data, systems.write(bench.folder / "small", small, systems.TYPES[:3])])
    drawn = bench.accum(training("mixed:8", numb_steps=1)).frames()
    assert {system for system, _ in drawn} == {0, 1} and sum(len(frames) for _, frames in drawn) == 8


@only("pt")
@pytest.mark.parametrize("cached", [True, False])
def test_a_data_modifier_is_applied(bench, workers, monkeypatch, cached):
    class Doubling:
        use_cache = cached

        def to(self, device):
            return self

        def modify_data(self, frame, system):
            frame["force"] *= 2

    start, values = bench.start, systems.frames()
    job = bench.job(by_updates(), {"model": {"modifier": {"type": "dipole_charge", **DIPOLE_CHARGE}}})
    monkeypatch.setattr("deepmd.pt.entrypoints.main.get_data_modifier", lambda _: Doubling())
    workers(2)
    job.run("accum", *start)
    bench.use(systems.write(bench.folder / "doubled", {**values, "force": 2 * values["force"]}))
    job.assert_matches(bench.stock())


DIPOLE_CHARGE = {"model_name": "", "model_charge_map": [], "sys_charge_map": []}


@only("pt")
def test_a_batch_that_min_pair_dist_empties_is_replaced(bench, recorded, capsys):
    start, values = bench.start, systems.frames()
    values["coord"][1, :3] = values["coord"][1, 3:6] + 0.01
    bench.use(systems.write(bench.folder / "close", values))
    unfiltered = bench.accum(by_updates()).frames()
    bench.change(training(training_data={"min_pair_dist": 0.1}))
    bench.accum().assert_matches(bench.stock())
    whole = bench.accum(by_updates(), training(save_freq=2))
    assert all(
        ours == plain if plain != (0, [1]) else ours != plain
        for ours, plain in zip(whole.frames(), unfiltered, strict=True)
    )
    bench.job(by_updates()).run("accum", "--restart", whole.checkpoint(2)).assert_matches(whole)
    bench.job(training(training_data={"min_pair_dist": 3.0})).run("accum", *start, status=1)
    assert "min_pair_dist left no frame" in capsys.readouterr().err


def test_validating_more_often_changes_no_weight_even_if_the_loss_draws_noise(bench, monkeypatch):
    def noisy(self, batch, *rest, real=Compute.forward, **keys):
        loss, errors = real(self, batch, *rest, **keys)
        noise = self.view.framework.lib.rand([], **({} if bench.backend == "pd" else {"device": "cpu"}))
        return loss * (1 + float(noise)), errors

    monkeypatch.setattr(Compute, "forward", noisy)
    several(bench).change(by_updates(2), training(save_freq=2))
    seldom, often = (bench.job(training(disp_freq=n), transform=multi_task).run("accum") for n in (100, 1))
    often.assert_matches(seldom, 0)
    bench.job(transform=multi_task).run("accum", "--restart", often.checkpoint(2)).assert_matches(seldom)


@only("pt")
def test_tasks_come_as_often_as_model_prob_and_num_epoch_dict_say(bench, monkeypatch):
    def shares(**keys):
        def transform(config):
            config = multi_task(config)
            data = config["training"]["data_dict"]
            data["two"] = {"training_data": {**data["two"]["training_data"], "batch_size": 2}}
            config["training"] = {k: v for k, v in {**config["training"], **keys}.items() if v is not None}
            return config

        tasks = []

        def note(self, span, local, _):
            tasks.extend(batch.task for batch in local.batches for _ in range(batch.merged))

        monkeypatch.setattr(TrainingLoop, "train", note)
        bench.job(by_updates(50), training(disp_training=False), transform=transform).run("accum")
        return len(tasks), tasks.count("one") / len(tasks)

    assert shares(numb_steps=12, model_prob={"one": 4, "two": 1}) == (600, pytest.approx(0.8, abs=0.05))
    epochs = {"one": 50, "two": 200}  # of four batches and of two
    by_epochs = shares(numb_steps=None, model_prob=None, num_epoch_dict=epochs)
    assert by_epochs == (600, pytest.approx(1 / 3, abs=0.05))


@only("pd")
def test_without_a_seed_one_is_drawn_logged_and_saved(bench, recorded):
    several(bench).change(by_updates(), training(seed=None, save_freq=2))
    first, second = bench.job().run("accum"), bench.job().run("accum")
    seed = int(re.search(r"has seed (\d+) \(drawn", first.log())[1])
    assert first.frames() != second.frames() and load(first.checkpoint())["accum"]["seed"] == seed
    bench.job().run("accum", "--restart", first.checkpoint(2)).assert_matches(first)
    bench.job(training(seed=seed)).run("accum").assert_matches(first, 0)


@only("pt")
def test_a_restart_says_what_has_changed_and_goes_on(bench, recorded):
    flags = "--restart", bench.accum(by_updates(), training(save_freq=2)).checkpoint(2)
    assert "changed" not in bench.job(by_updates()).run("accum", *flags).log()
    assert "the seed has changed" in bench.job(by_updates(), training(seed=2)).run("accum", *flags).log()
    assert "begins anew" in bench.job(by_updates(data_order="stock")).run("accum", *flags).log()
    more = several(bench).job(by_updates()).run("accum", *flags)
    assert "the data or their sampling have changed" in more.log() and more.saved() == [4]
    assert 1 in {system for system, _ in more.frames()}


@only("pt")
def test_a_late_restart_reads_only_the_frames_that_it_trains_on(bench, monkeypatch):
    import torch
    from deepmd.utils.data import DeepmdData

    late, reads, read = (
        several(bench).accum(by_updates(), training(save_freq=2)),
        [],
        DeepmdData.get_single_frame,
    )
    checkpoint = load(late.checkpoint(2))
    checkpoint["accum"]["batches"] = 10**7
    torch.save(checkpoint, late.checkpoint(2))
    monkeypatch.setattr(DeepmdData, "get_single_frame", lambda *a: reads.append(a) or read(*a))
    job = bench.job(by_updates(), training(validation_data=None)).run(
        "accum", "--restart", late.checkpoint(2)
    )
    assert len(reads) == 8 and load(job.checkpoint())["accum"]["batches"] == 10**7 + 8


@only("pt", "pd")
def test_sys_probs_of_another_length_are_refused(bench, capsys):
    bench.job(training(training_data={"sys_probs": [0.5, 0.5]})).run("accum", status=2)
    assert "2 entries for 1 systems" in capsys.readouterr().err


@only("pt")
def test_stocks_order_warns_of_its_workers(bench, monkeypatch):
    assert "repeats frames" not in bench.accum(STOCK_ORDER).log()
    monkeypatch.setattr("deepmd.pt.train.training.NUM_WORKERS", 2)
    assert "each loader worker walks the frames by itself" in bench.accum(STOCK_ORDER).log()


@only("pd")
def test_stocks_order_on_paddle_does_without_the_workers_that_would_hang(bench):
    job = bench.job(by_updates(), STOCK_ORDER)
    command = [sys.executable, "-m", "accum", "--pd", *job.arguments(*bench.start)]
    launch.run(command, job.folder, limit=120, NUM_WORKERS="2")
    job.assert_matches(bench.stock())
    assert "NUM_WORKERS is not used" in job.log() and "repeats frames" not in job.log()


def test_wrap_takes_the_commands_order(bench, workers, children, recorded):
    workers(None)
    several(bench)
    command, job = bench.accum(by_updates(2)), bench.job(training(1))
    with inside(job.folder):
        trainer = build(job, bench.start[1])
        accum.deepmd.wrap(trainer, 2, step_unit="update")
        trainer.run()
    job.assert_matches(command)
    assert job.frames() == command.frames() and not children()


@only("pd")
def test_wrap_forks_no_reader_beside_the_threads_of_stocks_loaders(bench, workers, monkeypatch):
    def reading():
        """What this trainer's threads are reading. Earlier trainers have left threads of their own."""
        sets = [trainer.training_dataloader.dataset, trainer.validation_dataloader.dataset]
        ours = [*sets, *(system for each in sets for system in each.systems)]
        loops = [getattr(thread, "_target", None) for thread in threading.enumerate()]
        read = [getattr(getattr(loop, "__self__", None), "_dataset", None) for loop in loops]
        return [data for data in read if any(data is each for each in ours)]

    def fork(real=os.fork):
        beside.append(reading())
        return real()

    workers(2)
    job, beside = several(bench).job(training(1)), []
    with inside(job.folder):
        trainer = build(job, bench.start[1])
        assert reading()
        accum.deepmd.wrap(trainer, 2)
        monkeypatch.setattr(os, "fork", fork)
        trainer.run()
        assert beside and not any(beside)
        assert all(trainer.get_data()[0]["coord"].shape[0] == 1 for _ in range(30)), "they start again"


@only("pt")
def test_wrap_keeps_a_scripts_own_loader_and_refuses_an_order_that_it_was_not_built_for(bench, recorded):
    job, built_for_accum = bench.job(training(1)), bench.job(by_updates())
    with inside(job.folder):
        trainer = build(job, bench.start[1])
        batch = next(trainer.training_data)
        accum.deepmd.wrap(trainer)
        trainer.training_data = (dict(batch) for _ in range(4))
        trainer.run()
        assert job.frames() == [(0, batch["fid"])] * 4
        with pytest.raises(accum.ConfigError, match="before building it"):
            accum.deepmd.wrap(build(built_for_accum), data_order="stock")


@pytest.mark.parametrize(("backend", "order"), [("pt", {}), ("pd", {}), ("pd", STOCK_ORDER)])
def test_no_two_threads_parse_a_header_at_once(bench, monkeypatch, order):
    """Python's `ast`, which NumPy parses it with, can then raise SystemError."""
    parse, busy, overlaps = np.lib.format.read_array_header_1_0, threading.Lock(), []

    def slowly(*arguments):
        alone = busy.acquire(blocking=False)
        overlaps.append(not alone)
        time.sleep(0.003)
        if alone:
            busy.release()
        return parse(*arguments)

    monkeypatch.setattr(np.lib.format, "read_array_header_1_0", slowly)
    monkeypatch.setattr("deepmd.pt.utils.env.NUM_WORKERS", 4)  # the threads that open the systems
    several(bench).job(by_updates(), order).run("accum")
    assert overlaps and not any(overlaps)


def test_a_run_reads_on_without_readers_that_die(bench, workers, children, monkeypatch):
    def train(*arguments, real=TrainingLoop.train):
        for child in children()[:1]:
            child.kill()
        real(*arguments)

    whole = bench.change(by_updates(), training(numb_steps=10)).accum()
    workers(2)
    monkeypatch.setattr(TrainingLoop, "train", train)
    job = bench.accum()
    job.assert_matches(whole, 0)
    assert job.log().count("reads the data died") == 1 and not children()


@only("pd")
@pytest.mark.parametrize(("fault", "message"), [("killed", "data died"), ("stuck", "does not answer")])
def test_no_wait_on_a_reader_lasts(bench, workers, children, monkeypatch, capsys, fault, message):
    trainer = os.getpid()

    def send(pipe, data, *rest, real=Connection._send):
        if os.getpid() != trainer:
            real(pipe, data[: len(data) // 2], *rest)
            os.kill(*((os.getpid(), signal.SIGKILL) if fault == "killed" else (trainer, signal.SIGTERM)))
            time.sleep(600)
        real(pipe, data, *rest)

    start = bench.start
    workers(2)
    monkeypatch.setattr(Connection, "_send", send)
    monkeypatch.setattr("accum.deepmd.data.reader._PATIENCE", 2)
    job = bench.job(by_updates()).run("accum", *start, status=int(fault == "stuck"))
    assert message in capsys.readouterr().err + job.log() and not children()


@only("pd")
@pytest.mark.parametrize("hangs", [1, 1000])
def test_a_reader_that_hangs_as_it_starts_is_replaced(bench, workers, children, monkeypatch, hangs):
    def fork(real=os.fork):
        forks.append(pid := real())
        if not pid and len(forks) <= hangs:
            time.sleep(600)
        return pid

    whole, forks = bench.change(by_updates()).accum(), []
    workers(1)
    monkeypatch.setattr(os, "fork", fork)
    monkeypatch.setattr("accum.deepmd.data.reader._PATIENCE", 2)
    job = bench.accum()
    job.assert_matches(whole, 0)
    assert len(forks) > 1 and ("reads the data died" in job.log()) == (hangs > 1) and not children()


def running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rsplit(")")[-1].split()[0] != "Z"


@only("pd")
def test_a_killed_run_leaves_no_reader_and_its_restart_ends_on_the_same_weights(bench, workers):
    workers(None)
    several(bench).change(by_updates(2), training(numb_steps=40, save_freq=3, disp_freq=10, max_ckpt_keep=40))
    whole, job = bench.job().run("accum"), bench.job()
    with launch.started([sys.executable, "-m", "accum", "--pd", *job.arguments()], job.folder) as process:
        deadline = time.monotonic() + 200
        while not job.saved():
            assert process.poll() is None and time.monotonic() < deadline, launch.output(job.folder)
            time.sleep(0.01)
        readers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(process.pid, signal.SIGKILL)
        while any(map(running, readers)):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert readers and job.saved()[-1] < 40
    job.run("accum", "--restart", job.checkpoint(job.saved()[-1])).assert_matches(whole)
