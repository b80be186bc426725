"""DeePMD-kit on two ranks, against stock in one process. Each backend's jobs share a launch."""

import json
from pathlib import Path

import launch
import numpy as np

from . import systems
from .jobs import DPA1, SE_A, Bench, by_micro_batches, by_updates, descriptor, multi_task, training


def test_two_ranks(bench):
    torch = bench.backend != "pd"
    # pt and pd deal two of the four frames to each rank. pt_expt gives each rank all four.
    own = 4 if bench.backend == "pt-expt" else 2
    bench.change(training(validation_data={"systems": bench.data, "batch_size": 1}, gradient_max_norm=0.5))
    stock, one_rank = bench.stock(), bench.accum(by_updates(), training(save_freq=2))
    queue = {}

    def add(name, job, flags=bench.start, fault=None, expected=stock):
        entry = {"backend": job.backend, "arguments": job.arguments(*flags), "folder": str(job.folder)}
        queue[name] = job, {**entry, "fault": fault}, expected
        return job

    plain = add("micro-batches", bench.job(by_micro_batches(own)))
    two_ranks = add("updates", bench.job(by_updates(own), training(save_freq=2)))
    add("restart", bench.job(by_updates(own)), ("--restart", one_rank.checkpoint(2)))
    add("global", bench.job(by_updates(1, global_acc_freq=2 * own)))
    add("max_atoms", bench.job(training(own, accum={"max_atoms": 6})))
    short = add("auto", bench.job(by_updates(2, own, max_atoms="auto")), fault="memory")
    stopped = add("sigterm", bench.job(by_micro_batches(own)), fault="sigterm", expected=None)
    add("multi-task", bench.job(by_updates(2), transform=multi_task), (), expected=None)
    for stage in (1, 2, 3) if torch else ():
        sharded = add(f"zero-{stage}", bench.job(by_updates(own), training(zero_stage=stage, save_freq=2)))
        flags = "--restart", sharded.checkpoint(2)
        add(f"zero-{stage}-restart", bench.job(by_updates(own), training(zero_stage=stage)), flags)
    counted = add(
        "neighbours", bench.job(by_updates(own), descriptor({**SE_A, "sel": "auto"})), (), None, None
    )
    queue["neighbours"][1]["arguments"].remove("--skip-neighbor-stat")

    # With four like frames, three batches are the same batch as four, however they are dealt.
    alike = Bench(bench.backend, bench.folder / "alike")
    alike.use(systems.write(alike.folder / "like", {k: v[[0] * 4] for k, v in systems.frames().items()}))
    alike.change(descriptor(DPA1))
    uneven = add("uneven", alike.job(by_updates(1, global_acc_freq=3)), alike.start, expected=alike.stock())
    mixed = Bench(bench.backend, bench.folder / "mixed").change(descriptor(DPA1))
    mixed.use(systems.padded(mixed.folder / "padded"))
    add("frames", mixed.job(by_updates(own, weight="frames")), mixed.start, expected=mixed.stock())

    (bench.folder / "jobs.json").write_text(json.dumps([entry for _, entry, _ in queue.values()]))
    framework = "torch" if torch else "paddle"
    launch.run(
        [*launch.launcher(framework, 2), Path(__file__).with_name("ranks_worker.py"), framework], bench.folder
    )

    for name, (job, _, expected) in queue.items():
        first, second = (np.load(job.folder / f"rank-{rank}.npz") for rank in (0, 1))
        assert first["status"] == second["status"] == (143 if name == "sigterm" else 0), name
        assert (first["replica"] == second["replica"]).all(), name
        if expected is not None:
            assert abs(job.weights() - expected.weights()).max() < (1e-8 if expected is stock else 1e-10), (
                name
            )
    np.testing.assert_allclose(
        plain.lcurve()[:, 2::2], stock.lcurve()[:, 2::2], rtol=0.011
    )  # both ranks' errors
    assert uneven.journal("micro_steps")[-1] == 12
    assert short.journal("micro_steps")[-1] > 16
    assert stopped.saved() == counted.saved() == [4]
    bench.job(by_updates()).run("accum", "--restart", two_ranks.checkpoint(2)).assert_matches(stock, 1e-8)
