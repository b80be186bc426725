"""The manual's lines in a YAML, through NequIP's own commands."""

import re
import sys
from pathlib import Path

import launch
import pytest
import torch
import yaml

from . import potentials
from .potentials import BATCH, K, accumulated, assert_same, module_config, outcome, train

pytestmark = pytest.mark.xdist_group("nequip commands")

BIN = Path(sys.executable).parent
WITHOUT_ACCUM = """
import sys

sys.modules["accum"] = None
import torch
from nequip.model import ModelFromCheckpoint, ModelFromPackage
from nequip.model.saved_models.package import data_dict_from_package
from nequip.utils.global_state import set_global_state

set_global_state()
models = ModelFromPackage("model.nequip.zip"), ModelFromCheckpoint("stock/last.ckpt")
data = data_dict_from_package("model.nequip.zip")
torch.save([model["sole_model"](data.copy())["forces"].detach() for model in models], "forces.pt")
"""


def nequip_train(folder, name, batch_size, epochs, trainer=None, *more):
    trainer = {"callbacks": [], **(trainer or {})}
    saver = {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint", "dirpath": name, "save_last": True}
    config = {
        "run": ["train", "test"],
        "data": potentials.data_config(folder / "frames.extxyz", batch_size, shuffle=True),
        "trainer": {
            **trainer,
            "_target_": "lightning.Trainer",
            "max_epochs": epochs,
            "callbacks": [*trainer["callbacks"], saver],
            "logger": {"_target_": "lightning.pytorch.loggers.CSVLogger", "save_dir": name, "version": 0},
        },
        "training_module": module_config(optimizer={"_target_": "torch.optim.Adam", "lr": 0.01}),
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return launch.run([BIN / "nequip-train", "-cp", folder, "-cn", name, *more], folder)[1]


def state(folder, name):
    tensors = torch.load(folder / name / "last.ckpt", weights_only=False)["state_dict"]
    return {key: value for key, value in tensors.items() if torch.is_tensor(value) and key != "run_stage"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """NequIP alone on large batches; and the callback for an epoch, then restarted with a small limit."""
    folder = tmp_path_factory.mktemp("commands")
    # Both batch sizes leave a remainder, or PyTorch's sampler would draw a different number of orders.
    potentials.write_frames(folder / "frames.extxyz", (*potentials.ATOMS, 6))
    nequip_train(folder, "stock", BATCH * K, 3)
    (snippet,) = re.findall(r"```yaml\n(.*?)```", (launch.ROOT / "docs" / "nequip.md").read_text(), re.S)
    trainer = {**yaml.safe_load(snippet)["trainer"], "accumulate_grad_batches": K}
    assert "accum: training with at most" in nequip_train(folder, "first", BATCH, 1, trainer)
    trainer["callbacks"][0]["max_atoms"] = 10
    output = nequip_train(folder, "ours", BATCH, 3, trainer, "+ckpt_path=first/last.ckpt")
    assert "a frame of 24 atoms runs its layers on 10 at a time" in output
    launch.run([BIN / "nequip-package", "build", "ours/last.ckpt", "model.nequip.zip"], folder)
    return folder


def test_a_restarted_run_has_the_large_batchs_weights_and_test_errors(folder):
    torch.testing.assert_close(state(folder, "ours"), state(folder, "stock"), rtol=0, atol=1e-10)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(state(folder, "first"), state(folder, "stock"), rtol=0, atol=1e-3)
    errors = []
    for name in ("ours", "stock"):
        header, *_, last = (folder / name / "lightning_logs/version_0/metrics.csv").read_text().splitlines()
        row = zip(header.split(","), last.split(","), strict=True)
        errors.append({key: float(value) for key, value in row if key.startswith("test0_epoch")})
    assert errors[0] == pytest.approx(errors[1], rel=1e-9) and "test0_epoch/forces_rmse" in errors[0]


def test_the_package_loads_where_accum_is_absent(folder):
    launch.run([sys.executable, "-c", WITHOUT_ACCUM], folder)
    ours, stock = torch.load(folder / "forces.pt")
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-9)
    assert stock.abs().max() > 1e-3


def test_a_packaged_model_is_fine_tuned_in_pieces(folder):
    config, path = module_config(), folder / "frames.extxyz"
    config["model"] = {
        "_target_": "nequip.model.ModelFromPackage",
        "package_path": str(folder / "model.nequip.zip"),
    }
    reference = train(path, BATCH * K, config, max_epochs=1)
    ours = accumulated(path, config, settings={"max_atoms": 7}, max_epochs=1)
    assert_same(outcome(ours), outcome(reference))
    assert max(ours.record.passes[True]) < max(reference.record.passes[True]) / 3
