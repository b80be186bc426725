"""The examples, the benchmarks and the snippets in the docs all run."""

import importlib.util
import json
import re
import runpy
import sys

import launch
import numpy as np
import pytest

EXAMPLES, BENCHMARKS = launch.ROOT / "examples", launch.ROOT / "benchmarks"
PAGES = [*sorted(launch.ROOT.glob("*.md")), *sorted((launch.ROOT / "docs").glob("*.md"))]
needs_deepmd = pytest.mark.skipif(not importlib.util.find_spec("deepmd"), reason="needs DeePMD-kit")


def test_the_plain_loop_on_two_ranks(kit, tmp_path):
    _, output = launch.run([*launch.launcher(kit.name, 2), EXAMPLES / f"{kit.name}_loop.py"], tmp_path)
    losses = [float(loss) for loss in re.findall(r"validation loss (\S+)", output)]
    assert "epoch 4: 65 updates" in output and losses[-1] < losses[0]


def test_the_resumed_log_is_the_uninterrupted_one(torch_kit, tmp_path, monkeypatch):
    def log_after(folder, *runs):
        folder.mkdir()
        monkeypatch.chdir(folder)
        for arguments in runs:
            monkeypatch.setattr(sys, "argv", ["resume.py", *arguments])
            bar = runpy.run_path(str(EXAMPLES / "resume.py"))["bar"]
        return (folder / "resume.csv").read_text(), bar.n

    whole, resumed = log_after(tmp_path / "a", []), log_after(tmp_path / "b", ["--stop-after", "150"], [])
    assert resumed[0] == whole[0] and whole[0].count("\n") == 100
    assert resumed[1] == 150 // 4  # where the bar, which is off without a terminal, began


@needs_deepmd
def test_the_demo_shows_a_frame_in_pieces_and_the_error_falling(tmp_path):
    _, output = launch.run([sys.executable, EXAMPLES / "demo.py"], tmp_path)
    rows = np.array(re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", output, re.M), float)
    assert (rows[-1] < rows[0] / 4).all() and output.count(": OK") == output.count("without pack") == 2
    whole, cut = map(int, re.findall(r"(\d+) MiB at its peak", output))
    assert cut < whole / 2 and float(re.search(r"differ by at most (\S+)\.", output)[1]) < 1e-10


def test_the_demos_forces_are_the_gradient_of_its_energy():
    potential = runpy.run_path(str(EXAMPLES / "demo.py"))["lennard_jones"]
    positions, nudge = np.array([[0, 0, 0], [0.3, 2.6, 2.7], [2.5, 0.1, 2.8]]), np.zeros((3, 3))
    nudge[1, 2] = 1e-6
    slope = (potential(positions + nudge, 5.3)[0] - potential(positions - nudge, 5.3)[0]) / 2e-6
    assert potential(positions, 5.3)[1][1, 2] == pytest.approx(-slope, rel=1e-6)


def test_the_benchmark_runs_and_memory_is_bounded(kit, tmp_path):
    options = ["--frameworks", kit.name, "--effort", "0", "--shapes", "tiny"]
    _, output = launch.run(
        [sys.executable, BENCHMARKS / "run.py", *options, "--only", "speed", "--ranks", 1], tmp_path
    )
    assert re.search(r"1 rank \| tiny \| [\d.]+ \| [\d.]+ \(", output)
    launch.run([sys.executable, BENCHMARKS / "run.py", *options, "--only", "memory"], tmp_path)
    alone, pair = (
        entry["result"] for entry in json.loads((tmp_path / "runs/bench.json").read_text())["results"]
    )
    # Weights, their gradient and Adam's two moments make 4. A layer's temporaries come on top.
    assert 3.5 < alone["10 x tensors"] < 4.6 and pair["10 x tensors"] < 5.6


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name)
def test_the_snippets(page, tmp_path, monkeypatch, torch_kit, paddle_kit):
    """A page's snippets run in order, and check their own claims."""
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {}
    if "deepmd.pt" in text:
        demo = runpy.run_path(str(EXAMPLES / "demo.py"))
        for name in ("train", "valid"):
            demo["write_system"](tmp_path / name, 4, 0)
        config = json.loads(json.dumps(demo["INPUT"]).replace("../", ""))
        config["training"] |= {"numb_steps": 8, "accum": {}}
        (tmp_path / "input.json").write_text(json.dumps(config))
    for snippet in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(compile(snippet, page.name, "exec"), names)
    assert names["acc"].counters.updates > 0


def test_the_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_table_of_deepmd_keys_is_current():
    table = runpy.run_path(str(launch.ROOT / "docs" / "keys.py"))["table"]()
    assert table in (launch.ROOT / "docs" / "deepmd.md").read_text(), "run: python docs/keys.py"
