"""The contract across ranks, under each framework's own launcher."""

import functools
import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import kits
import launch
import pytest

from .worker import scenarios

HERE = Path(__file__).parent
LAUNCHES = [(name, ranks, f"common,{name}_only") for name in kits.INSTALLED for ranks in (2, 3)]
LAUNCHES += [("paddle", 2, "with_fleet")] * ("paddle" in kits.INSTALLED)
# The pretend device needs a PyTorch that lets Python register one.
if "torch" in kits.INSTALLED and tuple(map(int, version("torch").split(".")[:2])) >= (2, 10):
    LAUNCHES.append(("torch", 2, "on_pretend"))


@functools.cache
def outcome(backend, ranks, suites):
    with tempfile.TemporaryDirectory() as folder:
        try:
            launch.run([*launch.launcher(backend, ranks), HERE / "worker.py", backend, suites], folder)
            failure = None
        except AssertionError as error:
            failure = str(error)
        results = [json.loads(p.read_text()) for p in sorted(Path(folder).glob("results-*.json"))]
    return results, failure


@pytest.mark.parametrize(
    ("backend", "ranks", "suites", "scenario"),
    [
        pytest.param(
            backend, ranks, suites, name,
            id=f"{backend}-{ranks}-{name}", marks=pytest.mark.xdist_group(f"{backend}{ranks}{suites}"),
        )
        for backend, ranks, suites in LAUNCHES
        for suite in suites.split(",")
        for name in scenarios(suite)
    ],
)  # fmt: skip
def test_scenario(backend, ranks, suites, scenario):
    results, failure = outcome(backend, ranks, suites)
    assert len(results) == ranks, failure
    for rank, result in enumerate(results):
        if result.get(scenario, "").startswith("skipped"):
            pytest.skip(result[scenario])
        assert result.get(scenario) == "ok", f"rank {rank}: {result.get(scenario, failure)}"


@pytest.mark.parametrize("backend", kits.INSTALLED)
def test_a_killed_rank_ends_the_others_with_no_partial_update(backend, tmp_path):
    command = [*launch.launcher(backend, 2), HERE / "dying.py", backend]
    status, output = launch.run(command, tmp_path, limit=120, check=False)
    assert status != 0
    assert (tmp_path / "survivor").read_text() == "1.0 1", output


@pytest.mark.skipif("torch" not in kits.INSTALLED, reason="only PyTorch runs collectives in other threads")
@pytest.mark.parametrize("last", ["update", "gather"])
def test_a_rank_leaves_gloos_threads_time_before_it_exits(last, tmp_path):
    launch.run([*launch.launcher("torch", 2), HERE / "exiting.py", last], tmp_path)
    assert all(float((tmp_path / f"pause-{rank}").read_text()) >= 0.2 for rank in range(2))


@pytest.mark.parametrize("backend", kits.INSTALLED)
def test_two_hosts(backend, tmp_path):
    status, output = launch.run(
        ["bash", HERE / "two_hosts.sh", backend, sys.executable], tmp_path, check=False
    )
    if status == 77:
        pytest.skip("needs root and iproute2, to make network namespaces")
    assert status == 0 and "Both hosts match" in output, output[-4000:]
