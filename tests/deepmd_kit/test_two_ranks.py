"""DeePMD-kit on two ranks, against stock in one process. Each backend's jobs share a launch."""

import functools
import json
import re
from pathlib import Path
from typing import NamedTuple

import launch
import numpy as np
import pytest

from . import systems
from .jobs import DPA1, SE_A, Bench, Job, by_micro_batches, by_updates, call, descriptor, multi_task, training
from .test_matches_stock import SUMMING
from .test_packing import APART, PACK, ROOT
from .test_packing import mixed as mixed_sizes

AS_STOCK = [
    "micro-batches",
    "updates",
    "restart",
    "stock-order",
    "global",
    "max_atoms",
    "auto",
    "uneven",
    "frames",
    "shared",
    "shared-cut",
    "shared-auto",
    "shared-packed",
    "shared-root",
    "one-frame",
    "one-frame-cut",
    "no-mean",
]
SHARDED = [f"zero-{stage}{again}" for stage in (1, 2, 3) for again in ("", "-restart")]
OTHERS = ["sigterm", "multi-task", "neighbours"]


class Case(NamedTuple):
    job: Job
    expected: Job | None
    tolerance: float


def queue_jobs(bench):
    """The cases by name, and what the ranks are to run."""
    own = 2  # of the four frames
    bench.change(training(validation_data={"systems": bench.data, "batch_size": 1}, gradient_max_norm=0.5))
    stock, one_rank = bench.stock(), bench.accum(by_updates(), training(save_freq=2))
    cases, entries = {}, []

    def add(name, job, flags=bench.start, fault=None, expected=stock):
        cases[name] = Case(job, expected, 1e-8 if expected is stock else 1e-10)  # stock's clip adds 1e-6
        entry = {"backend": job.backend, "arguments": job.arguments(*flags), "folder": str(job.folder)}
        # Stock restores a sharded optimizer by a step outside its device scope.
        entries.append({**entry, "fault": fault, "false_device": not name.startswith(("zero-2", "zero-3"))})
        return job

    add("micro-batches", bench.job(by_micro_batches(own)))
    add("updates", bench.job(by_updates(own), training(save_freq=2)))
    add("restart", bench.job(by_updates(own)), ("--restart", one_rank.checkpoint(2)))
    # Stock's pt and pd deal two of the frames to each rank, and its pt_expt gives each rank all four.
    add("stock-order", bench.job(by_updates(4 if bench.backend == "pt-expt" else own, data_order="stock")))
    add("global", bench.job(by_updates(1, global_acc_freq=2 * own)))
    add("max_atoms", bench.job(training(own, accum={"max_atoms": 6})))
    add("auto", bench.job(by_updates(2, own, max_atoms="auto", pack=False)), fault="memory")
    add("sigterm", bench.job(by_micro_batches(own)), fault="sigterm", expected=None)
    add("multi-task", bench.job(by_updates(2), transform=multi_task), (), expected=None)
    for stage in (1, 2, 3) if bench.backend != "pd" else ():
        sharded = add(f"zero-{stage}", bench.job(by_updates(own), training(zero_stage=stage, save_freq=2)))
        flags = "--restart", sharded.checkpoint(2)
        add(f"zero-{stage}-restart", bench.job(by_updates(own), training(zero_stage=stage)), flags)
    add("neighbours", bench.job(by_updates(own), descriptor({**SE_A, "sel": "auto"})), (), expected=None)
    entries[-1]["arguments"].remove("--skip-neighbor-stat")

    # With four like frames, three batches are the same batch as four, however they are dealt.
    alike = Bench(bench.backend, bench.folder / "alike")
    alike.use(systems.write(alike.folder / "like", {k: v[[0] * 4] for k, v in systems.frames().items()}))
    alike.change(descriptor(DPA1))
    add(
        "uneven", alike.job(by_updates(1, global_acc_freq=3, pack=False)), alike.start, expected=alike.stock()
    )
    mixed = Bench(bench.backend, bench.folder / "mixed").change(descriptor(DPA1))
    mixed.use(systems.padded(mixed.folder / "padded"))
    add("frames", mixed.job(by_updates(own, weight="frames")), mixed.start, expected=mixed.stock())
    add("shared", bench.job(by_updates(1, 4, global_acc_freq=1)))
    add("shared-cut", bench.job(by_updates(1, 4, global_acc_freq=1, max_atoms=6, noise_scale=True)))
    add("shared-auto", bench.job(by_updates(1, 4, global_acc_freq=1, max_atoms="auto")), fault="memory")
    add(
        "one-frame",
        alike.job(by_updates(1, global_acc_freq=1)),
        alike.start,
        expected=cases["uneven"].expected,
    )
    cut = alike.job(by_updates(1, global_acc_freq=1, max_atoms=2))
    add("one-frame-cut", cut, alike.start, expected=cases["uneven"].expected)
    # A loss that is no sum, where the backend has one.
    root = Bench(bench.backend, bench.folder / "root").change(
        SUMMING["mae"][1] if bench.backend == "pd" else ROOT
    )
    add(
        "shared-root",
        root.job(by_updates(1, global_acc_freq=4, weight="frames")),
        root.start,
        expected=root.stock(),
    )
    add("no-mean", root.job(by_updates(own)), root.start, expected=cases["shared-root"].expected)
    # One large batch among small ones, of which one has a label that is not finite.
    sizes = mixed_sizes(Bench(bench.backend, bench.folder / "sizes"), spoil="force")
    large = {name: np.tile(value, (20, 1)) for name, value in systems.frames().items()}
    data = {"batch_size": [1, 1, 1, 1, 80], "sys_probs": [0.2] * 5}
    data["systems"] = [
        *sizes.config["training"]["training_data"]["systems"],
        systems.write(sizes.folder / "large", large),
    ]
    sizes.change(training(training_data=data))
    keys = {"step_unit": "update", "global_acc_freq": 5, "nonfinite": "drop"}
    job = sizes.job(training(accum={**keys, **PACK}))
    add("shared-packed", job, sizes.start, expected=sizes.accum(training(accum={**keys, **APART})))
    add("verify", bench.job(by_updates(1, 4, global_acc_freq=1)), (), expected=None)
    entries[-1]["arguments"][0] = "verify"
    return cases, entries


@pytest.fixture(scope="session")
def launched(tmp_path_factory):
    """A function from a backend to its bench, its cases, and the launch's output if that failed."""

    @functools.cache
    def run(backend):
        bench = Bench(backend, tmp_path_factory.mktemp(backend))
        cases, entries = queue_jobs(bench)
        (bench.folder / "jobs.json").write_text(json.dumps(entries))
        framework = "paddle" if backend == "pd" else "torch"
        command = [*launch.launcher(framework, 2), Path(__file__).with_name("ranks_worker.py"), framework]
        status, output = launch.run(command, bench.folder, check=False)
        return bench, cases, output[-6000:] if status else None

    return run


def each(names, backends=("pt", "pd", "pt-expt")):
    rows = [
        pytest.param(backend, name, marks=pytest.mark.xdist_group(f"two-{backend}"))
        for backend in backends
        for name in names
        if not (backend == "pd" and name in SHARDED)
    ]
    return pytest.mark.parametrize(("backend", "name"), rows)


@pytest.fixture
def case(launched, backend, name):
    _, cases, failure = launched(backend)
    assert (cases[name].job.folder / "rank-1.npz").exists(), failure
    return cases[name]


@each(AS_STOCK + SHARDED + OTHERS)
def test_the_replicas_agree_with_each_other_and_with_stock(case, name):
    first, second = (np.load(case.job.folder / f"rank-{rank}.npz") for rank in (0, 1))
    assert first["status"] == second["status"] == (143 if name == "sigterm" else 0)
    assert (first["replica"] == second["replica"]).all()
    if name in OTHERS:
        assert case.job.saved() == [4]
    else:
        case.job.assert_matches(case.expected, case.tolerance)


@each(["micro-batches"])
def test_training_errors_are_pooled_over_the_ranks(case):
    np.testing.assert_allclose(case.job.lcurve()[:, 2::2], case.expected.lcurve()[:, 2::2], rtol=0.011)


@each(["stock-order"])
def test_stocks_order_warns_that_it_repeats_frames(case):
    assert "in stock's order of frames" in case.job.log()


@each(["uneven", "auto"])
def test_the_micro_steps_of_uneven_ranks_are_counted(case, name):
    counted = case.job.journal("micro_steps")[-1]
    assert counted == 12 if name == "uneven" else counted > 16


@each(["updates"])
def test_one_rank_goes_on_from_two(launched, backend, case):
    job = launched(backend)[0].job(by_updates()).run("accum", "--restart", case.job.checkpoint(2))
    job.assert_matches(case.expected, case.tolerance)


@each(["shared", "one-frame"])
def test_ranks_that_share_a_batch_or_a_frame_each_run_half_of_it_once(case, name):
    atoms = {"shared": 12, "one-frame": 3}[name]
    for rank in (0, 1):
        assert np.load(case.job.folder / f"rank-{rank}.npz")["atoms"].tolist() == [atoms] * 4
    np.testing.assert_allclose(case.job.lcurve()[:, 2::2], case.expected.lcurve()[:, 2::2], rtol=0.011)
    last = case.job.journal()[-1]
    assert (last["weight"], last["atoms"], last["frames"]) == (4, 4 * 2 * atoms, 4 * 2 * atoms // 6)


@each(["shared-packed"])
def test_a_large_batch_is_shared_and_the_log_keeps_its_meaning(case):
    assert all(240 in np.load(case.job.folder / f"rank-{rank}.npz")["atoms"] for rank in (0, 1))
    for key in ("weight", "frames", "atoms", "loss", "grad_norm"):
        assert case.job.journal(key) == pytest.approx(case.expected.journal(key), rel=1e-9)


@each(["neighbours"])
def test_ranks_that_share_the_neighbour_statistics_find_what_stock_does(launched, backend, case):
    stock = launched(backend)[0].job(descriptor({**SE_A, "sel": "auto"}))
    call("dp", backend, ["train", "input.json", "-l", "log.txt"], stock.folder)
    counted = [set(re.findall(r"Neighbor statistics.*", job.log())) for job in (case.job, stock)]
    assert counted[0] == counted[1] != set() and "no neighbors" not in case.job.log()


@each(["verify"])
def test_verify_runs_under_a_launcher(case):
    results = [np.load(case.job.folder / f"rank-{rank}.npz") for rank in (0, 1)]
    assert all(result["status"] == 0 for result in results)
