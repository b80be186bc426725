"""The benchmarks share one harness, which measures a process rightly."""

import ast
import importlib
import sys

import launch
import psutil
import pytest

BENCHMARKS = launch.ROOT / "benchmarks"
SCRIPTS = {path.stem for path in BENCHMARKS.glob("*.py")}
HOLDS_AND_FORKS = """
import os, time
child = os.fork()
held = b"x" * 100_000_000
time.sleep(1)
if child:
    os.wait()
"""


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


@pytest.fixture
def processes(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("harness.processes")


def test_no_benchmark_imports_another_or_starts_a_command_itself():
    for path in BENCHMARKS.rglob("*.py"):
        forbidden = SCRIPTS if path.parent.name == "harness" else SCRIPTS | {"subprocess"}
        assert not forbidden.intersection(imported_by(path)), path
    assert all("harness" in imported_by(BENCHMARKS / f"{name}.py") for name in SCRIPTS) and "run" in SCRIPTS


def test_the_peak_counts_the_children(processes, tmp_path):
    finished = processes.run([sys.executable, "-c", HOLDS_AND_FORKS], tmp_path, with_children=True)
    assert finished.peak_with_children > 200e6 and finished.peak > 100e6
    assert 0 < finished.cpu_seconds < 2 * finished.seconds


def test_a_failure_shows_the_output(processes, tmp_path):
    command = [
        sys.executable,
        "-c",
        "import os; exit('threads: ' + os.environ['DP_INTRA_OP_PARALLELISM_THREADS'])",
    ]
    with pytest.raises(processes.Failed, match="threads: 1"):
        processes.run(command, tmp_path)
    assert processes.run(command, tmp_path, check=False).status == 1


def test_the_time_limit_ends_the_children_too(processes, tmp_path):
    with pytest.raises(processes.Failed, match="did not end in 1 s"):
        processes.run(["sh", "-c", "sleep 60 & echo $!; wait"], tmp_path, limit=1)
    with pytest.raises(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "output.txt").read_text()))
        child.wait(5)
        child.status()
