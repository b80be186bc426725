"""The same promise on a pretended GPU, which fails on mixed devices and counts what a real one costs."""

import json

import numpy as np
import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def on_device(bench):
    if bench.trainer.framework != "torch":
        pytest.skip("the pretended GPU is PyTorch's")

    def run(memory="12G", **changes):
        through = ("-m", "gpu.pretended_cuda", "--memory", memory, "--report", "counts.json")
        done = bench.once(device="cuda", through=through, environment={"DEVICE": "cuda"}, **changes)
        return done, json.loads((done.folder / "counts.json").read_text())

    return run


def each_update(report, name):
    """The least, since a trainer also validates and saves between some of them."""
    return np.min([step[name] for step in report["steps"][1:]])


def test_what_just_fits_runs_whole_within_a_budget_of_kernels_and_waits(bench, on_device):
    recipe = {"batch": 4, "batches": 1, "quiet": True}
    _, alone = on_device(alone=True, **recipe)
    run, ours = on_device(int(alone["peak_memory"] / 0.85), **recipe)
    run.assert_matches(bench.large_batch())
    assert each_update(ours, "kernels") <= bench.trainer.kernels * each_update(alone, "kernels")
    assert each_update(ours, "waits") <= each_update(alone, "waits") + 1, ours["steps"][-1]["places"]


def test_a_frame_that_needs_four_times_the_device_is_cut_after_the_failure(bench, on_device):
    recipe, free, added = bench.dense
    run, _ = on_device(added // 4, **recipe)
    assert "ran out of memory" in run.output
    run.assert_matches(free)
