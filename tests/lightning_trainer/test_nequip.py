"""A real NequIP model, the example, and the snippets in the docs."""

import re
import runpy
import sys

import launch
import pytest
from nequip.train import EMALightningModule

from accum.lightning import Accumulate

from . import real_model

EXAMPLE = launch.ROOT / "examples" / "nequip_exact.py"


@pytest.fixture
def frames(real_data, tmp_path):
    return real_model.write_frames(real_data, tmp_path / "frames.extxyz", water=3)


def test_weights_and_ema_are_the_large_batchs(frames):
    large = real_model.train(frames, EMALightningModule, 12, 1)
    # Validation swaps the EMA's weights in, here in the middle of a window.
    ours = real_model.train(frames, real_model.Exact, 3, 4, Accumulate(), val_check_interval=3)
    own = real_model.train(frames, EMALightningModule, 3, 4)
    assert max(real_model.errors(ours, large)) < 1e-10
    assert min(real_model.errors(own, large)) > 1e-3


def test_the_example_learns_under_lightnings_defaults(frames, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, str(frames), str(frames)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"update \d+: loss ([\d.]+)", capsys.readouterr().out)]
    assert len(losses) == 9 and sum(losses[-3:]) < sum(losses[:3])


def test_the_snippets_run_and_the_docs_show_the_examples_lines():
    snippets = re.findall(r"```py\n(.*?)```", (launch.ROOT / "docs" / "lightning.md").read_text(), re.S)
    names = {"EMALightningModule": EMALightningModule}
    for snippet in snippets:
        exec(compile(snippet, "lightning.md", "exec"), names)
    assert names["trainer"].global_step == 3
    assert snippets[-1] in EXAMPLE.read_text() and len(snippets[-1].splitlines()) <= 9  # and the callback
