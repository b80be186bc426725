"""Water: the main job, from each kind of installation, and memory."""

import sys
from pathlib import Path

import launch
import numpy as np
import pytest
import substances

from . import systems
from .jobs import Job, call, load, merged, only, training

SCRIPTS = Path(sys.executable).parent
# Keeps malloc from handing memory back between frames, which otherwise takes a third of the time.
FAST_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**31)}


def force_error(job, model, system):
    """That of `dp test`, as a share of what a prediction of zero scores."""
    command = [SCRIPTS / "dp", f"--{job.backend}", "test", "-m", model, "-s", system, "-n", 4]
    line = next(line for line in launch.run(command, job.folder)[1].splitlines() if "Force  RMSE" in line)
    return float(line.split(":")[-1].split()[0]) / np.load(system / "set.000/force.npy")[:4].std()


@pytest.mark.parametrize(
    ("backend", "ranks", "source"), [("pd", 2, None), ("pd", 1, "git"), ("pt", 1, "wheel"), ("pt", 2, None)]
)
def test_water_trains_and_stock_accepts_the_result(
    generated, install, workers, backend, ranks, source, tmp_path
):
    workers(None)
    job = Job(backend, tmp_path / "run", substances.water_input(generated / "water"))
    script, env = SCRIPTS / "accum", dict(FAST_MALLOC)
    if source:
        env["PYTHONPATH"] = str(site := install(source))
        script = site / "bin" / "accum"
        assert launch.run([sys.executable, "-c", "import accum; print(accum)"], tmp_path, **env)[1].count(
            str(site)
        )
    launcher = launch.launcher("paddle" if backend == "pd" else "torch", ranks) if ranks > 1 else []
    command = [*launcher, script, f"--{backend}", "train", "input.json", "--skip-neighbor-stat"]
    _, output = launch.run(command, job.folder, limit=400, **env)
    assert f"effective batch {4 * ranks} frames" in output and "51 updates, final rate 1.06e-05" in output
    assert job.saved() == [100, 200, 202] and job.lcurve()[-1, -1] < 2e-5
    assert load(job.checkpoint())["accum"]["state"]["counters"]["updates"] == 51
    dp, frozen = [SCRIPTS / "dp", f"--{backend}"], "frozen.json" if backend == "pd" else "frozen.pth"
    launch.run([*dp, "freeze", "-o", frozen], job.folder)
    error = force_error(job, frozen, generated / "water/data_3")
    assert error < 0.7


@only("pt")
def test_real_water_is_learned(real_data, backend, tmp_path):
    config = merged(substances.water_input(real_data / "water"), training(numb_steps=800, disp_freq=400))
    job = Job(backend, tmp_path, merged(config, {"learning_rate": {"start_lr": 0.01, "stop_lr": 0.001}}))
    error = force_error(job.run("accum"), job.checkpoint(), real_data / "water/data_3")
    assert error < 0.5


@only("pt")
def test_verify_on_molecules_of_mixed_size(generated, backend, tmp_path, capsys):
    job = Job(backend, tmp_path, substances.molecules_input(generated / "molecules"))
    assert call("accum", backend, ["verify", "input.json", "--skip-neighbor-stat"], job.folder) == 0
    assert "OK" in capsys.readouterr().out


# A child's peak of memory starts at its parent's size, so this small process stands between.
MEASURED = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
sys.exit(status)
"""
# Gives each forward and backward pass only so many MB more than the process holds before the first.
CAPPED = """
import re, resource, sys, accum.cli
from accum.deepmd.passes.updates import Updates
room, run, limit = float(sys.argv.pop(1)) * 1e6, Updates.run, []
def capped(*arguments):
    if not limit:
        held = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        limit.append(held + int(room))
        resource.setrlimit(resource.RLIMIT_DATA, (limit[0], resource.RLIM_INFINITY))
    return run(*arguments)
Updates.run = capped
sys.exit(accum.cli.main())
"""


@only("pt", "pd")
def test_16_frames_in_the_memory_of_one(generated, backend, tmp_path):
    source = generated / "water" / "data_0"
    frames = {
        name: np.load(source / "set.000" / f"{name}.npy")[:16] for name in ("coord", "box", "energy", "force")
    }
    types = np.loadtxt(source / "type.raw", int)
    base = substances.water_input(generated / "water")
    base = merged(base, training(numb_steps=2, acc_freq=1, validation_data=None, gradient_max_norm=None))
    base = merged(base, {"model": {"type_map": ["A", "B"], "data_stat_nbatch": 1}})

    def run(name, command, batch_size, env=None, **keys):
        # One batch is all the data, so no loader is still reading ahead when the cap on memory comes down.
        data = systems.write(tmp_path / name / "data", {k: v[:batch_size] for k, v in frames.items()}, types)
        keys["training_data"] = {"systems": data, "batch_size": batch_size}
        job = Job(backend, tmp_path / name, merged(base, {"training": keys}))
        words = [sys.executable, "-c", MEASURED, *command, f"--{backend}", *job.arguments()]
        env = env or {"MALLOC_MMAP_THRESHOLD_": "65536"}
        job.status, job.output = launch.run(words, job.folder, check=False, **env)
        job.megabytes = float(job.output.split()[-1])
        return job

    one, stock = run("one", [SCRIPTS / "dp"], 1), run("stock", [SCRIPTS / "dp"], 16)
    split = run("split", [SCRIPTS / "accum"], 16, accum={"max_atoms": 192})
    split.assert_matches(stock)
    excess = stock.megabytes - one.megabytes
    print(f"peak MB: one frame {one.megabytes:.0f}, stock {stock.megabytes:.0f}, split {split.megabytes:.0f}")
    assert excess > 300 and split.megabytes - one.megabytes < excess / 8

    given = one.megabytes * 1e6 / 2**20 + 200
    unchanged = run("unchanged", [SCRIPTS / "accum"], 16, {"SLURM_MEM_PER_NODE": f"{given:.0f}"})
    unchanged.assert_matches(stock)
    assert unchanged.megabytes < one.megabytes + 200 and "ran out of memory" not in unchanged.output
    assert "left of SLURM_MEM_PER_NODE" in unchanged.output
    # A limit that comes down only after it has been measured.
    capped = run("capped", [sys.executable, "-c", CAPPED, excess / 8], 16)
    assert capped.status == 0 and "ran out of memory" in capped.output, capped.output[-3000:]
    capped.assert_matches(stock)
