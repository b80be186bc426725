"""NequIP's own modules with the callback alone, against NequIP alone on the joined batches."""

import functools
import logging
import math
from unittest import mock

import ase.io
import pytest
import torch
from hydra.utils import instantiate
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from nequip.data import AtomicDataDict
from nequip.train import EMALightningModule
from nequip.train.callbacks import LossCoefficientScheduler, SoftAdapt
from nequip.train.callbacks import TestTimeXYZFileWriter as XYZWriter
from nequip.utils.global_state import set_global_state
from torchmetrics import Metric

from accum import AccumError, ConfigError, UsageError
from accum.lightning import Accumulate
from accum.nequip.batches import NequipBatch
from accum.plan import memory

from . import potentials
from .potentials import (
    ATOMS,
    BATCH,
    K,
    accumulated,
    assert_same,
    failing_above,
    module_config,
    outcome,
    train,
)
from .problem import Loader, Net, SaveAfter
from .problem import accumulated as accumulated_net


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return potentials.write_frames(tmp_path_factory.mktemp("frames") / "frames.extxyz")


@pytest.fixture(scope="module")
def frames(path):
    set_global_state()
    data = instantiate(potentials.data_config(path, 1), _recursive_=False)
    data.setup("fit")
    return list(data.train_dataloader())


def batches_of(frames, size):
    return [AtomicDataDict.batched_from_list(frames[i : i + size]) for i in range(0, len(frames), size)]


@functools.cache
def large(path, model="nequip", loss="default"):
    return train(path, BATCH * K, module_config(model, loss))


def test_the_default_is_exact_in_one_pass_a_window_and_lightnings_own_is_not(path):
    ours, reference = accumulated(path, module_config()), large(path)
    assert_same(outcome(ours), outcome(reference))
    assert ours.record.passes[True][-6:] == reference.record.passes[True]
    own = train(path, BATCH, module_config(), accumulate_grad_batches=K)
    assert (outcome(own)["moved"] - outcome(reference)["moved"]).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("model", "loss"), [("nequip", "means"), ("nequip", "no means"), ("allegro", "means")]
)
def test_every_loss_in_pieces_of_batches_and_of_frames(path, model, loss):
    reference = large(path, model, loss)
    ours = accumulated(path, module_config(model, loss), settings={"max_atoms": 7})
    assert_same(outcome(ours), outcome(reference))
    for training in (True, False):  # the frame of 24 atoms has over half of its batch's edges
        assert max(ours.record.passes[training]) < max(reference.record.passes[training]) / 3


def test_a_window_that_is_cut_after_one_that_ran_whole(path, frames):
    data = sorted(frames, key=lambda each: len(each["pos"]))
    ours = accumulated(
        Loader(batches_of(data, BATCH)), module_config(), batch_size=None, settings={"max_atoms": 20}
    )
    reference = train(Loader(batches_of(data, BATCH * K)), None, module_config())
    assert_same(outcome(ours), outcome(reference), lambda step, name: "loss_step" in name)
    assert reference.record.passes[True][0] in ours.record.passes[True]


def test_a_mean_runs_each_piece_once(path):
    ours = accumulated(path, module_config(loss="means"), settings={"max_atoms": 24})
    assert_same(outcome(ours), outcome(large(path, loss="means")))
    whole, pieces = large(path, loss="means").record.passes[True], ours.record.passes[True]
    assert sum(pieces) < 1.4 * sum(whole) and len(pieces) > 2 * len(whole)  # a window shows what rows follow


class Spread(Metric):
    """A user's metric of no field, over the edges' energies."""

    def __init__(self):
        super().__init__()
        self.add_state("values", [], dist_reduce_fx="cat")

    def update(self, preds, target):
        self.values.append(preds["edge_energy"])

    def compute(self):
        return torch.cat(self.values).std()


def test_a_metric_of_the_users_may_read_any_field(path):
    own = {"name": "spread", "metric": {"_target_": f"{__name__}.Spread"}, "coeff": 1.0}
    config = module_config("allegro", potentials.manager(potentials.term("forces", "MeanSquaredError"), own))
    ours = accumulated(path, config, settings={"max_atoms": 12}, max_epochs=1)
    assert_same(outcome(ours), outcome(train(path, BATCH * K, config, max_epochs=1)))


def test_auto_cuts_what_does_not_fit(path, caplog):
    little = mock.patch.object(memory, "host_room", lambda readers: memory.Room(2e6, "the test's memory"))
    with little, caplog.at_level(logging.INFO, "accum"):
        ours = accumulated(path, module_config(), max_epochs=1)
    assert_same(outcome(ours), outcome(train(path, BATCH * K, module_config(), max_epochs=1)))
    assert (
        "a frame of 24 atoms runs its layers on" in caplog.text and "evaluating with at most" in caplog.text
    )


def test_a_pass_that_runs_out_of_memory_is_redone_in_smaller_ones(path):
    ours = accumulated(path, module_config(), [failing_above(200)], settings={"max_atoms": 100})
    assert_same(outcome(ours), outcome(large(path)))
    with pytest.raises(AccumError, match="does not fit in memory, even in pieces"):
        accumulated(path, module_config(), [failing_above(3)], settings={"max_atoms": 100})


def test_clipping_coefficients_that_move_and_validation_inside_a_window(path):
    def callbacks():
        changed = {1: {"per_atom_energy_mse": 5.0, "forces_mse": 1.0}}
        return [SoftAdapt(beta=1.0, interval="batch", frequency=2), LossCoefficientScheduler(changed)]

    flags = {"gradient_clip_val": 0.5}
    reference = outcome(train(path, BATCH * K, module_config(), callbacks(), **flags))
    ours = outcome(accumulated(path, module_config(), callbacks(), val_check_interval=4, **flags))
    assert_same(ours, reference, lambda step, name: name.startswith("train"))
    assert (reference["moved"] - outcome(large(path))["moved"]).abs().max() > 1e-3


def test_a_checkpoint_holds_the_windows_batches(path, frames):
    def run(callbacks=(), **flags):
        return accumulated(Loader(batches_of(frames, BATCH)), module_config(), callbacks, None, **flags)

    run([SaveAfter(5)], max_epochs=1)
    assert_same(outcome(run(ckpt_path="saved.ckpt")), outcome(large(path)), of_later_updates)


def test_an_interrupt_inside_a_pass_loses_nothing(path):
    def interrupt(trainer, module):
        def hook(*_):
            if trainer.global_step == 1:
                raise KeyError("interrupted")

        module.model["sole_model"].register_forward_hook(hook)

    callbacks = [LambdaCallback(on_train_start=interrupt), OnExceptionCheckpoint(".", "saved")]
    with pytest.raises(KeyError, match="interrupted"):
        accumulated(path, module_config(), callbacks, enable_checkpointing=True)
    ours = accumulated(path, module_config(), ckpt_path="saved.ckpt")
    assert_same(outcome(ours), outcome(large(path)), of_later_updates)


def test_a_restart_from_last_ckpt_keeps_every_step_of_the_plateau_scheduler(path):
    """The threshold lets no epoch count as better, so that each one halves the rate."""
    plateau = {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau", "patience": 0, "factor": 0.5}
    scheduler = {"scheduler": plateau | {"threshold": 0.99}, "monitor": "val0_epoch/forces_rmse"}
    config = module_config(lr_scheduler=scheduler | {"interval": "epoch", "frequency": 1})

    def run(**flags):
        saver = ModelCheckpoint("kept", save_last=True)
        return accumulated(path, config, [saver], enable_checkpointing=True, **flags)

    run(max_epochs=2)
    ours, reference = (
        run(max_epochs=4, ckpt_path="kept/last.ckpt"),
        train(path, BATCH * K, config, max_epochs=4),
    )
    assert ours.trainer.optimizers[0].param_groups[0]["lr"] == 0.1 / 8
    assert_same(outcome(ours), outcome(reference), lambda step, name: step > 6 and "loss_step" in name)


def test_a_set_in_which_only_some_frames_carry_a_stress(frames):
    data = [{k: v for k, v in each.items() if k != "stress" or v.isfinite().all()} for each in frames]
    assert 0 < sum("stress" in each for each in data) < len(data)
    ours = accumulated(Loader(data), module_config(), batch_size=None, accumulate_grad_batches=BATCH * K)
    reference = train(Loader(batches_of(frames, BATCH * K)), None, module_config())
    assert_same(outcome(ours), outcome(reference), lambda step, name: "loss_step" in name)


def test_the_test_writer_gets_its_extra_fields_from_cut_frames(path):
    written = {}
    for name, callbacks in {"alone": [], "cut": [Accumulate(max_atoms=7)]}.items():
        writer = XYZWriter(name, extra_fields=["node_features"], chemical_symbols=potentials.TYPES)
        module = train(path, BATCH, module_config(), [*callbacks, writer], max_epochs=1)
        module.trainer.test(module, module.trainer.datamodule, verbose=False)
        written[name] = ase.io.read(f"{name}_dataset0.xyz", ":")
    assert len(written["cut"]) == len(ATOMS)
    for ours, theirs in zip(written["cut"], written["alone"], strict=True):
        assert "node_features" in theirs.arrays
        torch.testing.assert_close(ours.arrays, theirs.arrays, rtol=0, atol=1e-7)


def of_later_updates(step, name):
    return step > 1 and name.startswith("train_loss_step")


def test_a_loader_that_ends_early_loses_no_batch(path, frames):
    class Short(Loader):
        def __len__(self):
            return len(self.items) + 1

    ours = accumulated(Short(batches_of(frames, BATCH)), module_config(), batch_size=None)
    assert_same(outcome(ours), outcome(large(path)), lambda step, name: step == 2 and "loss_step" in name)


def test_a_skipped_window_moves_neither_the_weights_nor_their_average(frames):
    data, config = batches_of(frames, BATCH), module_config()
    data[4]["forces"] = data[4]["forces"] * math.inf
    ours = accumulated(Loader(data), config, batch_size=None, settings={"nonfinite": "skip"}, max_epochs=1)
    kept = Loader([batches_of(frames, BATCH * K)[i] for i in (0, 2)])
    reference = train(kept, None, config, max_epochs=1)
    assert_same(outcome(ours), outcome(reference), lambda step, name: step == 2 and "loss_step" in name)


class HandingBack(EMALightningModule):
    """As with `compile_mode: compile`, which takes minutes to try."""

    def forward(self, inputs):
        return (inputs if AtomicDataDict.num_frames(inputs) > 1 else {}) | super().forward(inputs)


def test_a_model_may_hand_the_labels_back(path):
    ours = accumulated(path, module_config(_target_=f"{__name__}.HandingBack"), settings={"max_atoms": 24})
    assert_same(outcome(ours), outcome(large(path)))


class OwnStep(EMALightningModule):
    def training_step(self, batch, batch_idx):
        return 2 * super().training_step(batch, batch_idx)


def test_what_is_refused(path):
    own = module_config(_target_=f"{__name__}.OwnStep")
    with pytest.raises(UsageError, match="unclear how much each batch should count"):
        accumulated(path, own)
    with pytest.raises(ConfigError, match="max_atoms is 9, but only NequIP's own training_step"):
        accumulated_net(Net(), settings={"max_atoms": 9})
    with pytest.raises(ConfigError, match="noise_scale"):
        accumulated(path, module_config(), settings={"noise_scale": True})
    for bad in (0, 2.5, True, "all"):
        with pytest.raises(ConfigError, match=r"max_atoms is .* an integer >= 1"):
            Accumulate(max_atoms=bad)


@given(st.integers(0, len(ATOMS) - 1), st.integers(1, len(ATOMS)), st.integers(1, 5))
def test_a_piece_is_what_nequip_collates_of_its_frames(frames, start, count, size):
    where = slice(start, min(start + count, len(frames)))
    piece = NequipBatch.of(batches_of(frames, size)).take(where).data
    torch.testing.assert_close(piece, AtomicDataDict.batched_from_list(frames[where]), equal_nan=True)
