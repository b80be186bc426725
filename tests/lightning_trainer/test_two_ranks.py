"""DDP on two ranks, against one process that trains on both ranks' batches joined."""

import sys

import launch
import pytest
import torch

from accum import ConfigError

from . import potentials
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
    potentials.write_frames(folder / "frames.extxyz")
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


def test_a_shuffled_loader_goes_on_in_its_order(folder):
    for whole, resumed in results(folder, "shuffled"):
        torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-13)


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


def as_on_ranks(frames):
    """Lightning shuffles so, with the seed that NequIP sets."""
    return torch.utils.data.DistributedSampler(frames, 1, 0, seed=123)


def assert_as_one_process(job, folder, outcomes):
    config = potentials.module_config(*job.split(", "))
    reference = potentials.train(
        folder / "frames.extxyz", 2 * potentials.BATCH * potentials.K, config, order=as_on_ranks
    )
    first, second = outcomes
    for ours in (first, second):  # a step's other metrics are of each rank's own frames, as ever
        potentials.assert_same(ours, potentials.outcome(reference), lambda _, name: "metric_step" not in name)
    assert torch.equal(first["moved"], second["moved"])
    return reference


@pytest.mark.parametrize("job", ["nequip, default", "nequip, means", "nequip, no means", "allegro, no means"])
def test_nequip_trains_as_one_process_does_on_both_ranks_frames(job, folder):
    reference = assert_as_one_process(job, folder, outcomes := results(folder, job))
    if job == "nequip, means":  # from the second epoch on, each piece runs once
        ours = sum(sum(each["passes"]) for each in outcomes)
        assert ours < 1.5 * sum(reference.record.passes[True])


@pytest.mark.parametrize("job", ["nequip with ZBL, means", "allegro, no means"])
def test_ranks_that_share_the_frames_train_and_log_as_one_process_does(job, folder):
    assert_as_one_process(job, folder, results(folder, f"in regions: {job}"))


def test_on_a_device_that_is_not_the_cpu(tmp_path):
    path = potentials.write_frames(tmp_path / "frames.extxyz")
    launch.run([*launch.launcher("torch", 2), "-m", "lightning_trainer.pretend_worker", path], tmp_path)
    assert_as_one_process("allegro, no means", tmp_path, results(tmp_path, "allegro"))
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
