"""DDP on two ranks, against one process that trains on both ranks' batches joined."""

import sys

import launch
import pytest
import torch

from accum import ConfigError

from . import real_model
from .conftest import DATA
from .problem import Net, Replacing, accumulated, large, shard

pytestmark = pytest.mark.xdist_group("lightning ranks")

SPAWNED = """
import torch
from lightning_trainer.problem import Net, accumulated

if __name__ == "__main__":
    torch.save(accumulated(Net(), devices=2, strategy="ddp_spawn").weights(), "weights.pt")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    if DATA.is_dir():
        real_model.write_frames(DATA, folder / "frames.extxyz", water=3)
    launch.run(
        [*launch.launcher("torch", 2), "-m", "lightning_trainer.ranks_worker", "frames.extxyz"], folder
    )
    return folder


def results(folder, job):
    return [torch.load(folder / f"rank{rank}.pt")[job] for rank in (0, 1)]


@pytest.mark.parametrize(
    "job",
    [
        "plain",
        "no weight",
        "replaced",
        "terms",
        "clipped",
        "overlap",
        "validated",
        "unused parameters",
        "NequIP's strategy",
        "resumed",
    ],
)
def test_the_update_is_that_of_both_ranks_batches(job, folder):
    both = [torch.cat(pair) for pair in zip(shard(0), shard(1), strict=True)]
    module = Net("their sum" if job == "terms" else "loss")
    flags = {"clipped": {"gradient_clip_val": 0.1}, "replaced": {"callbacks": [Replacing(1)]}}
    reference = large(module, both, **flags.get(job, {}))
    first, second = results(folder, job)
    torch.testing.assert_close(first, reference.weights(), rtol=0, atol=1e-13)
    assert torch.equal(first, second)


def test_a_requeue_saves_the_open_window_of_both(folder):
    assert (folder / "requeued.txt").read_text() == "requeue 7\n"
    for (weights, first), whole in zip(results(folder, "requeued"), results(folder, "plain"), strict=True):
        assert first == 4
        torch.testing.assert_close(weights, whole, rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("job", "name"),
    [
        ("static graph", "static_graph"),
        ("local SGD", "post-local SGD"),
        ("unclear", "[7, 3], and those of another [7, 4]"),
    ],
)
def test_both_ranks_refuse(job, name, folder):
    assert all(name in message for message in results(folder, job))


def test_an_open_window_does_not_load_on_one_rank(folder):
    with pytest.raises(ConfigError, match="open window of world size 2"):
        accumulated(Net(), ckpt_path=folder / "saved.ckpt")


def test_nequip(folder, real_data):
    errors = torch.tensor(results(folder, "NequIP"))
    assert errors.shape == (2, 2, 3) and errors.max() < 1e-10  # ranks, strategies, quantities


def test_on_a_device_that_is_not_the_cpu(tmp_path):
    launch.run([*launch.launcher("torch", 2), "-m", "lightning_trainer.pretend_worker"], tmp_path)
    both = [torch.cat(pair) for pair in zip(shard(0), shard(1), strict=True)]
    for job, plain in (("loss", "loss"), ("terms", "their sum")):
        for weights in results(tmp_path, job):
            torch.testing.assert_close(weights, large(Net(plain), both).weights(), rtol=0, atol=1e-13)
    assert [set(devices) for devices in results(tmp_path, "gathered")] == [{"cpu"}] * 2


def test_lightnings_own_launcher(tmp_path):
    (tmp_path / "spawned.py").write_text(SPAWNED)
    launch.run([sys.executable, "spawned.py"], tmp_path, MASTER_ADDR="127.0.0.1")
    # Both ranks have the same batches, so their mean is one rank's.
    torch.testing.assert_close(
        torch.load(tmp_path / "weights.pt"), large(Net()).weights(), rtol=0, atol=1e-13
    )
