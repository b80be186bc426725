"""The pretended GPU behaves as a real one does, and counts rightly. All cases run in one process on it."""

import json
import sys

import launch
import pytest

pytest.importorskip("torch")
pytestmark = pytest.mark.xdist_group("pretended cuda")

from . import pretended_cases  # noqa: E402


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretended")
    flags = ["--memory", "8M", "--report", "counts.json", "-m", "gpu.pretended_cases", "--flag", "cases.json"]
    launch.run([sys.executable, "-m", "gpu.pretended_cuda", *flags], folder)
    return folder


@pytest.mark.parametrize("case", pretended_cases.CASES)
def test_the_case(folder, case):
    failure = json.loads((folder / "cases.json").read_text())[case]
    assert not failure, failure


def test_the_report_has_each_step(folder):
    report = json.loads((folder / "counts.json").read_text())
    first, second = report["steps"]
    # Multiplying and summing; the seed of the backward pass, and the product's derivative; the step.
    assert first == {"kernels": 5, "waits": 0, "uploads": 0, "overlapped_uploads": 0, "places": {}}
    ((place, waits),) = second["places"].items()
    assert place.startswith("tests/gpu/pretended_cases.py:") and waits == second["waits"] == 1
    assert report["before_first_step"]["kernels"] == report["setup"]["kernels"] + 5
    assert 6 << 20 <= report["peak_memory"] <= 8 << 20 and report["failed_allocations"] == 2


def test_a_script_gets_its_arguments_and_gives_its_status(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, torch; print(sys.argv[1:], torch.cuda.mem_get_info()); exit(3)"
    )
    command = [
        sys.executable,
        "-m",
        "gpu.pretended_cuda",
        "--memory",
        "1K",
        "script.py",
        "--memory",
        "-m",
        "x",
    ]
    status, output = launch.run(command, tmp_path, check=False)
    assert status == 3 and "['--memory', '-m', 'x'] (1024, 1024)" in output
