"""A run goes on through any restart, holds its folder, knows its data, and keeps a log."""

import shutil
import signal
import time

from . import frames
from .bench import contents

HALVES = {"batches": 2, "updates": 4}  # two updates an epoch, so that the order of frames matters


def copy_of(bench, run):
    return shutil.copytree(run.folder, bench.new_folder(), symlinks=True, dirs_exist_ok=True)


def test_a_run_that_is_killed_goes_on_to_the_same_weights(bench):
    killed = bench.run(
        **HALVES, resume=True, status=-signal.SIGKILL, options={"signal": "SIGKILL", "update": 4}
    )
    again, whole = bench.run(killed.folder, **HALVES, resume=True), bench.once(**HALVES)
    again.assert_matches(whole)
    for key in ("position", "frames", "atoms"):
        assert again.journal(key) == whole.journal(key)
    assert "earlier-run" not in again.output and not list(again.folder.rglob("earlier-run-*"))


def test_a_signal_saves_the_run_at_once(bench):
    stopped = bench.run(**HALVES, resume=True, status=143, options={"signal": "SIGTERM", "update": 1})
    assert "stopped by SIGTERM at" in stopped.output and "Traceback" not in stopped.output
    # Had it not saved, this run would make the first update again, and be killed.
    again = bench.run(stopped.folder, **HALVES, resume=True, options={"signal": "SIGKILL", "update": 1})
    again.assert_matches(bench.once(**HALVES))


def test_data_is_known_by_its_contents(bench):
    folder, data = copy_of(bench, bench.once()), bench.new_folder()
    shutil.copytree(bench.recipe.data, data, dirs_exist_ok=True, copy_function=shutil.copyfile)
    before = contents(folder)
    assert "changed." not in bench.run(folder, data=data, resume=True).output.replace(
        "Nothing was changed.", ""
    )
    bench.data([*bench.frames[:3], {**bench.frames[3], "energy": bench.frames[3]["energy"] + 5}], folder=data)
    refused = bench.run(folder, data=data, resume=True, status=2)
    assert "has already finished" in refused.output and f"the training set {data}/train" in refused.output
    assert contents(folder) == before
    longer = bench.run(folder, data=data, resume=True, updates=6)
    assert f"the training set {data}/train" in longer.output and "Going on with the data" in longer.output
    assert longer.journal("position")[-1] == 6


def test_a_best_loss_is_forgotten_with_the_set_that_gave_it(bench):
    """No model comes near the old best on labels that are so far off."""
    data = bench.data(bench.frames)
    folder = bench.run(data=data, updates=2, resume=True, validates=True).folder
    far = [
        {**each, "energy": each["energy"] + 1000} for each in frames.small(bench.trainer.mixed_sizes, 10)[:2]
    ]
    run = bench.run(folder, data=bench.data(bench.frames, far, data), updates=3, resume=True, validates=True)
    assert "forgetting the best validation loss" in run.output and bench.trainer.best_update(folder) >= 2
    assert bench.trainer.best_update(folder) == 3 or bench.trainer.validates_again_at_a_resume


def test_a_second_run_in_the_folder_is_refused(bench):
    folder = bench.new_folder()
    first = bench.start(bench.trainer.command(folder, bench.recipe), folder, {"waits": True, "update": 3})
    deadline = time.monotonic() + 200
    while not (folder / "waiting").exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    try:
        before = contents(folder)
        assert "is in use by another run" in bench.run(folder, status=2).output and contents(folder) == before
    finally:
        (folder / "waiting").unlink()
    first().assert_matches(bench.once())


def test_a_fresh_start_keeps_the_earlier_run(bench):
    before = contents(folder := copy_of(bench, bench.once()))
    run = bench.run(folder, updates=2)
    assert "earlier-run-1" in run.output and run.journal("position")[-1] == 2
    after = set(contents(folder).values())
    assert [
        name for name, held in before.items() if held not in after and name not in bench.trainer.rewrites
    ] == []


def test_the_log_counts_what_was_trained_and_can_be_plotted(bench):
    run = bench.once()
    assert run.journal("position") == run.journal("updates") == [1, 2, 3, 4]
    assert run.journal("frames") == [4, 8, 12, 16] and run.journal("atoms") == [48, 96, 144, 192]
    assert run.journal("seconds") == sorted(run.journal("seconds"))
    assert 0.8 * run.peak < run.journal("peak_memory")[-1] <= run.peak
    assert all(0 <= share < 1 for share in run.journal("waiting_for_data"))
    assert all(loss > 0 for loss in run.journal("loss") + run.journal("grad_norm"))
    picture = bench.new_folder()
    assert not bench.start(["accum.cli:main", "plot", bench.trainer.plotted(run.folder)], picture)().status
    assert (picture / "accum.png").read_bytes().startswith(b"\x89PNG")
