"""What DeePMD-kit's entry points do to a process, each in a new one."""

import json
import re
import sys
from pathlib import Path

import launch
import pytest

import accum

from .jobs import build, by_updates, inside, only, training

UNTOUCHED = """
import atexit, json, sys
@atexit.register
def report():
    training, entry = (sys.modules[f"deepmd.pt.{name}"] for name in ("train.training", "entrypoints.main"))
    functions = [training.Trainer.__init__, training.Trainer.run, entry.train, entry.main]
    hooks = [f.__code__.co_filename for f in functions] + [type(each).__module__ for each in sys.meta_path]
    json.dump({
        "modules": sorted(name for name in sys.modules if name.split(".")[0] == "accum"),
        "hooks": [hook for hook in hooks if "accum/deepmd" in hook or hook.startswith("accum.")],
    }, open("report.json", "w"))
from deepmd.main import main
main()
"""
SCRIPT = """
import json
from deepmd.pt.entrypoints.main import get_trainer
from deepmd.utils.argcheck import normalize
from deepmd.utils.compat import update_deepmd_input
get_trainer(normalize(update_deepmd_input(json.load(open("input.json")), warning=False))).run()
"""


@pytest.fixture
def declared(tmp_path):
    """An environment with the entry points that pyproject.toml has now, whenever accum was installed."""
    info = tmp_path / "site" / "accum-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: accum\nVersion: 0\n")
    points = re.findall(
        r'entry-points\."(.*)"\]\naccum = "(.*)"', (launch.ROOT / "pyproject.toml").read_text()
    )
    (info / "entry_points.txt").write_text("".join(f"[{group}]\naccum = {to}\n" for group, to in points))
    return {"PYTHONPATH": f"{info.parent}:{launch.ROOT}"}


@only("pt")
def test_an_input_that_does_not_ask_gets_the_key_and_nothing_else(bench, declared):
    job = bench.job(training(acc_freq=1))
    launch.run([sys.executable, "-c", UNTOUCHED, "--pt", *job.arguments()], job.folder, **declared)
    report = json.loads((job.folder / "report.json").read_text())
    assert report == {"modules": ["accum", "accum.entry", "accum.errors"], "hooks": []} and job.saved() == [4]


def test_plain_dp_uses_accum_with_the_key(bench, declared):
    stock, job = bench.stock(), bench.job(by_updates(resume=True))
    (job.folder / "input.json").write_text((job.folder / "input.json").read_text(), encoding="utf-16")
    dp = Path(sys.executable).with_name("dp")
    launch.run([dp, f"--{bench.backend}", *job.arguments(*bench.start)], job.folder, **declared)
    job.assert_matches(stock)
    with pytest.raises(SystemExit, match="2"):
        bench.job(by_updates(0)).run("dp")
    assert not (stock.folder / "accum.jsonl").exists()


@only("pt")
def test_a_script_that_never_names_accum_gets_it_with_the_key(bench, declared):
    job = bench.job(by_updates())
    launch.run([sys.executable, "-c", SCRIPT], job.folder, **declared)
    assert job.journal("weight")[-1] == 16


@only("pt")
def test_wrap_refuses_a_trainer_whose_building_it_has_not_seen(bench):
    job = bench.job()
    with inside(job.folder):
        trainer = build(job)
    del trainer._accum
    with pytest.raises(accum.ConfigError, match=r"import accum\.deepmd"):
        accum.deepmd.wrap(trainer)
