"""Signals, on one rank and two, and the Slurm script of docs/launching.md."""

import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import launch
import pytest

from accum.deepmd.trainers.compute import Compute
from accum.deepmd.trainers.data import Data
from accum.runs import signals

from .jobs import STOCK_ORDER, Bench, by_updates, call, load, only, training


def in_pass(monkeypatch, number, action):
    """Returns the passes that have ended."""
    ended = []

    def forward(*arguments, real=Compute.forward, **keys):
        if len(ended) + 1 == number:
            action()
        result = real(*arguments, **keys)
        ended.append(None)
        return result

    monkeypatch.setattr(Compute, "forward", forward)
    return ended


@pytest.mark.parametrize(
    ("backend", "number"), [("pt", signal.SIGINT), ("pd", signal.SIGUSR1), ("pt-expt", signal.SIGINT)]
)
def test_one_signal_to_every_process_finishes_the_window(bench, number, monkeypatch, workers, children):
    def to_all():
        assert children()
        for pid in (os.getpid(), *(child.pid for child in children())):
            os.kill(pid, number)

    job, start, handler = bench.job(by_updates(pack=False)), bench.start, signal.getsignal(number)
    workers(None)
    monkeypatch.setattr(signals, "PATIENCE", 300)
    in_pass(monkeypatch, 6, to_all)
    with pytest.raises(SystemExit, match=str(128 + number)):
        job.run("accum", *start)
    assert job.saved() == [2] and f"stopped by {number.name} at 2 of 4." in job.log()
    assert signal.getsignal(number) == handler


@pytest.mark.parametrize(("backend", "order"), [("pt", STOCK_ORDER), ("pd", {}), ("pt-expt", {})])
def test_a_worker_outlives_a_sigterm_that_comes_as_it_starts(bench, order, monkeypatch, workers):
    def run(worker, real=multiprocessing.process.BaseProcess.run):
        (bench.folder / "signalled").touch()
        os.kill(os.getpid(), signal.SIGTERM)
        real(worker)

    expected = bench.stock()
    workers(1)
    monkeypatch.setattr("deepmd.pt.train.training.NUM_WORKERS", 1)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "run", run)
    bench.accum(by_updates(), order).assert_matches(expected)
    assert (bench.folder / "signalled").exists()
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, ())


@pytest.mark.parametrize("sender", ["parent", "anyone, once the parent is gone"])
def test_a_worker_can_still_be_ended(sender, monkeypatch):
    def work():
        if sender != "parent":
            monkeypatch.setattr(os, "getppid", lambda: 1)
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(30)
        sys.exit(1)

    with signals.handled(print):
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
    if sender == "parent":
        worker.terminate()
    worker.join()
    assert worker.exitcode == 0


@pytest.mark.parametrize(("count", "patience", "number"), [(2, 300, 7), (1, 0.01, 3)])
def test_a_window_that_hangs_is_abandoned_and_redone(bench, monkeypatch, count, patience, number):
    def hang():
        for _ in range(count):
            signal.raise_signal(signal.SIGTERM)
        threading.Event().wait(100)

    job, start = bench.job(by_updates(pack=False)), bench.start
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(signals, "PATIENCE", patience)
        ended = in_pass(patch, number, hang)
        job.run("accum", *start)
    assert len(ended) == number - 1 and job.saved() == [number // 4] and "was abandoned" in job.log()
    job.run("accum", "--restart", "model.ckpt").assert_matches(bench.stock())
    assert load(job.checkpoint())["accum"]["counters"]["local_micro_steps"] == 16


@only("pd")
def test_a_packed_pass_is_broken_off_too(bench, monkeypatch):
    def predicting(_):
        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)
        pytest.fail("the pass went on")

    monkeypatch.setattr(Compute, "predicting", predicting)
    job = bench.job(by_updates(pack=True, max_atoms=12))
    with pytest.raises(SystemExit, match="143"):
        job.run("accum")
    assert job.saved() == [0]


@only("pt")
def test_ctrl_c_before_training_has_no_traceback(bench, monkeypatch):
    monkeypatch.setattr(Data, "sources", lambda _: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(SystemExit, match="130"):
        bench.job().run("accum")


@pytest.mark.parametrize(("framework", "backends"), [("torch", ["pt", "pt-expt"]), ("paddle", ["pd"])])
def test_one_rank_abandons_a_window_that_the_other_has_finished(framework, backends, tmp_path):
    cases = []
    for backend in backends:
        bench = Bench(backend, tmp_path / backend)
        stock = bench.stock()
        # A rank waits in the update's collective, or where they share a batch in an exchange before it.
        changes = [
            by_updates(2, weight="frames", pack=False),
            by_updates(1, 4, global_acc_freq=1, max_atoms=6),
        ]
        changes += [
            {"training": {**by_updates(2, pack=False)["training"], "zero_stage": n}}
            for n in (1, 3)
            if backend == "pt"
        ]
        cases += [(bench.job(change), bench.start, stock) for change in changes]
    entries = [
        {"backend": job.backend, "arguments": job.arguments(*start, "--resume"), "folder": str(job.folder)}
        for job, start, _ in cases
    ]
    (tmp_path / "jobs.json").write_text(json.dumps(entries))
    launch.run(
        [*launch.launcher(framework, 2), Path(__file__).with_name("stopping_worker.py"), framework], tmp_path
    )
    for job, _, stock in cases:
        assert [json.loads((job.folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)] == [
            [143, 0]
        ] * 2
        assert job.saved() == [2, 4] and "at 2 of 4, and the window after it was abandoned" in job.log()
        job.assert_matches(stock)
        assert load(job.checkpoint(2))["accum"]["counters"]["local_micro_steps"] == 4  # none of that window's


STAND_INS = {
    # As the real one does, it answers SIGTERM by killing the step, and passes SIGUSR1 on.
    "srun": """
        if [ "$1" = --help ]; then echo "      --ignore-signals=signal[,signal...]"; exit; fi
        shift; trap 'kill -KILL $step' TERM; trap 'kill -USR1 $step' USR1
        if [ "$1" = --ignore-signals=TERM ]; then shift; trap : TERM; fi
        "$@" & step=$!; echo $step > step.pid
        while kill -0 $step 2> /dev/null; do wait $step; status=$?; done; exit $status""",
    "scancel": 'test "$*" = "--signal=TERM 7" && kill -TERM $(cat step.pid)',
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$*" >> scontrol.txt; fi',
    "torchrun": f'exec "{sys.executable}" -m torch.distributed.run "$@"',
}
# The real command, which waits for its signal after one update so that the test need not race it.
ACCUM = """
import os, pathlib, sys, time
import accum.cli
from accum.deepmd.run.loop import TrainingLoop
def train(self, span, *rest, real=TrainingLoop.train):
    if span.start == int(os.environ["WAIT_AT"]):
        pathlib.Path("waiting").write_text(str(os.getpid()))
        while not self._stopper.vote():
            time.sleep(0.01)
    real(self, span, *rest)
TrainingLoop.train = train
sys.exit(accum.cli.main())
"""


@only("pt")
def test_the_slurm_script_through_two_preemptions(bench):
    bench.change({"model": {"data_stat_nbatch": 4}})  # so that batches of one give the same statistics
    page = (launch.ROOT / "docs" / "launching.md").read_text()
    script = page.split("## Slurm")[1].split("```sh\n")[1].split("```")[0]
    job, tools = bench.job(by_updates(), training(numb_steps=6, disp_freq=1)), bench.folder / "bin"
    tools.mkdir()
    for name, text in {**{k: f"#!/bin/bash\n{v}\n" for k, v in STAND_INS.items()}, "accum": ACCUM}.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    slurm = {
        "JOB_ID": 7,
        "JOB_NODELIST": "a",
        "NNODES": 1,
        "NODEID": 0,
        "GPUS_ON_NODE": 1,
        "CPUS_PER_TASK": 1,
    }
    env = {"PATH": f"{tools}:{os.environ['PATH']}", **{f"SLURM_{k}": str(v) for k, v in slurm.items()}}

    def submitted(wait_at):
        command = ["bash", "-c", script.replace("29500", str(launch.free_port()))]
        return launch.started(command, job.folder, WAIT_AT=str(wait_at), **env)

    waiting = job.folder / "waiting"
    for wait_at in (1, 3):
        with submitted(wait_at) as process:
            deadline = time.monotonic() + 200
            while not (waiting.exists() and waiting.read_text()):
                assert process.poll() is None and time.monotonic() < deadline, launch.output(job.folder)
                time.sleep(0.1)
            # Preempted, and then near the time limit. The script, srun and the launcher all get it.
            os.killpg(process.pid, signal.SIGTERM if wait_at == 1 else signal.SIGUSR1)
            assert process.wait(60) == 143
        assert "accum: stopped by SIGTERM" in launch.output(job.folder)
        assert job.saved()[-1] in (wait_at, wait_at + 1)
        waiting.unlink()
    assert (job.folder / "scontrol.txt").read_text() == "requeue 7\n"
    with submitted(-1) as process:
        assert process.wait(200) == 0, launch.output(job.folder)
    assert job.journal("position") == [1, 2, 3, 4, 5, 6] and not list(job.folder.glob("earlier*"))
    stock = bench.job(training(numb_steps=6))
    call("dp", "pt", ["train", "input.json"], stock.folder)
    job.assert_matches(stock)
