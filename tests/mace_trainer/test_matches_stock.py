"""Each run through accum against `mace_run_train` on the same data."""

import ase
import ase.io
import numpy as np
import pytest
import torch
from mace import tools

from .runs import accum_mace, arguments, assert_cut, assert_same, pair, run, stock

CUT = {"max_atoms": 20}  # two molecules, or a tenth of a frame of water
VECTORS = {"hidden_irreps": "2x0e+2x1o", "dipole_key": "REF_dipole"}
LOSSES = {
    "ef": {},
    "weighted": {},
    "forces_only": {},
    "virials": {},
    "stress": {"stress_weight": 100},
    "huber": {"stress_weight": 100, "huber_delta": 0.5},
    "universal": {"stress_weight": 100, "huber_delta": 0.5},
    "l1l2energyforces": {},
    "dipole": {**VECTORS, "model": "AtomicDipolesMACE", "error_table": "DipoleRMSE"},
    "energy_forces_dipole": {**VECTORS, "model": "EnergyDipolesMACE", "error_table": "EnergyDipoleRMSE"},
    "dipole_polar": {
        **VECTORS,
        "model": "AtomicDielectricMACE",
        "error_table": "DipolePolarRMSE",
        "max_ell": 2,
        "hidden_irreps": "2x0e+2x1o+2x2e",
        "MLP_irreps": "2x0e+2x1o+2x2e",
    },
}
(EVERY_LOSS,) = (
    action.choices for action in tools.build_default_arg_parser()._actions if action.dest == "loss"
)


def frames_trained(result):
    return sum(frames for learning, frames, _ in result.passes if learning)


@pytest.mark.parametrize("loss", EVERY_LOSS)
def test_every_loss(loss, data, tmp_path):
    ours, reference = pair(tmp_path, data, CUT, loss=loss, **LOSSES[loss])
    assert_same(ours, reference)
    assert_cut(ours, reference, 20)
    # The first batch may be run twice, to learn what the model returns.
    assert frames_trained(ours) <= frames_trained(reference) + 6, "each frame should need one pass"


@pytest.mark.parametrize(
    "flags",
    [
        {"swa": True, "start_swa": 2, "max_num_epochs": 4, "loss": "stress"},
        {"optimizer": "schedulefree"},
        {"optimizer": "adamw", "scheduler": "ExponentialLR", "lr_scheduler_gamma": 0.5, "ema": None},
        {"freeze": 5, "model": "ScaleShiftMACE", "pair_repulsion": True},
        {"interaction": "RealAgnosticResidualNonLinearInteractionBlock", "apply_cutoff": "False"},
        {"interaction": "RealAgnosticAttResidualInteractionBlock", "distance_transform": "Agnesi"},
        {"interaction": "RealAgnosticDensityResidualInteractionBlock", "num_interactions": 3},
    ],
    ids=[
        "stage two",
        "schedule-free",
        "a schedule and no EMA",
        "frozen layers",
        "gate",
        "attention",
        "density",
    ],
)
def test_ways_of_training(flags, data, tmp_path):
    assert_same(*pair(tmp_path, data, CUT, **flags))


def test_polar_mace_whose_molecules_depend_on_the_batch(data, tmp_path):
    flags = {
        "model": "PolarMACE",
        "kspace_cutoff_factor": 0.5,
        "hidden_irreps": "2x0e+2x1o",
        "max_num_epochs": 1,
    }
    assert_same(*pair(tmp_path, data, CUT, **flags))


def test_magnetic_forces(data, tmp_path):
    block = "MagneticRealAgnosticSpinOrbitCoupledDensityInteractionBlock"
    flags = {
        "model": "MagneticScaleShiftMACE",
        "interaction": block,
        "interaction_first": block,
        "max_m_ell": 1,
    }
    flags |= {"loss": "universal", "compute_magforces": "True", "m_max": "{1: 2.0, 6: 2.0, 8: 2.0}"}
    ours, reference = pair(tmp_path, data, CUT, **flags)
    assert "rmse_magf" in reference.records[0] and ours.widest <= 20
    assert_same(ours, reference)


def test_clipping(data, tmp_path):
    ours, reference = pair(tmp_path, data, CUT, clip_grad=0.1)
    assert_same(ours, reference)
    unclipped = run(stock, tmp_path / "unclipped", arguments(data))
    assert (unclipped.weights - reference.weights).abs().max() > 1e-4


def test_several_heads_from_a_config_file(data, tmp_path):
    heads = "heads:\n" + "".join(
        f"  {name}: {{train_file: {data / name}.xyz, valid_file: {data / 'valid.xyz'}}}\n"
        for name in ("train", "other")
    )
    results = []
    for command, text in ((accum_mace, heads + "max_atoms: 20\n"), (stock, heads)):
        config = tmp_path / f"{len(results)}.yaml"
        config.write_text(text)
        argv = arguments(data, config=config, train_file=None, valid_file=None)
        results.append(run(command, config.with_suffix(""), argv))
    assert {record.get("head") for record in results[0].records} >= {"train", "other"}
    assert_same(*results)
    assert_cut(*results, 20)


def test_a_restart_from_each_others_checkpoint(data, tmp_path):
    first, _ = pair(tmp_path, data, CUT)
    more = {"restart_latest": True, "max_num_epochs": 3}
    ours = run(accum_mace, tmp_path / "stock", arguments(data, **more, **CUT))
    reference = run(stock, tmp_path / "accum", arguments(data, **more))
    assert not torch.equal(ours.start, first.start), "the run began anew"
    assert_same(ours, reference)


def test_fine_tuning_with_pseudolabels(data, tmp_path):
    run(stock, tmp_path / "base", arguments(data, model="ScaleShiftMACE", max_num_epochs=1))
    flags = {
        "foundation_model": tmp_path / "base" / "tiny.model",
        "pt_train_file": data / "other.xyz",
        "pt_valid_file": data / "valid.xyz",
        "pseudolabel_replay": "True",
        "force_mh_ft_lr": "True",
    }
    ours, reference = pair(tmp_path, data, CUT, **flags)
    assert_same(ours, reference)
    assert_cut(ours, reference, 20)


def test_lora_with_estimated_e0s(data, tmp_path):
    run(stock, tmp_path / "base", arguments(data, model="ScaleShiftMACE", max_num_epochs=1))
    flags = {"foundation_model": tmp_path / "base" / "tiny.model", "multiheads_finetuning": "False"}
    ours, reference = pair(tmp_path, data, CUT, lora="True", E0s="estimated", **flags)
    assert_same(ours, reference)
    assert_cut(ours, reference, 20)


def test_lbfgs_in_pieces(data, tmp_path):
    ours, reference = pair(tmp_path, data, {"max_atoms": 20}, lbfgs=True, ema=None, max_num_epochs=1)
    assert_same(ours, reference, 1e-8)  # its line search amplifies rounding
    assert ours.widest <= 20 < reference.widest


def test_a_piece_without_edges(data, tmp_path):
    apart = ase.Atoms("HO", [(0, 0, 0), (0, 0, 9)], info={"REF_energy": 1.0})
    apart.arrays["REF_forces"] = np.zeros((2, 3))
    ase.io.write(tmp_path / "apart.xyz", [*ase.io.read(data / "other.xyz", ":3"), apart])
    flags = {"train_file": tmp_path / "apart.xyz", "valid_file": tmp_path / "apart.xyz"}
    flags |= {"batch_size": 4, "loss": "virials"}
    ours, reference = pair(tmp_path, data, {"max_atoms": 1}, **flags)
    assert (True, 1, 2) in ours.passes
    assert_same(ours, reference)


def first_frames(data, folder, count):
    ase.io.write(folder / "first.xyz", ase.io.read(data / "train.xyz", ":")[-count:])
    return folder / "first.xyz"


@pytest.mark.parametrize("max_atoms", [None, "none", 20], ids=["auto", "none", "20"])
def test_acc_freq_is_k_times_the_batch_size(max_atoms, data, tmp_path):
    window = {"batch_size": 2, "acc_freq": 3, "max_atoms": max_atoms}
    ours, reference = pair(tmp_path, data, window, train_file=first_frames(data, tmp_path, 12))
    assert_same(ours, reference)
    if max_atoms == 20:
        assert_cut(ours, reference, 20)
    else:
        assert max(frames for learning, frames, _ in ours.passes if learning) == 2


def test_a_set_smaller_than_a_window_is_one_update(data, tmp_path):
    flags = {"train_file": first_frames(data, tmp_path, 14), "batch_size": 12}
    ours, reference = pair(tmp_path, data, {"batch_size": 4, "acc_freq": 8}, **flags)
    assert [record["epoch"] for record in ours.records if record["mode"] == "opt"] == [0, 1]
    assert_same(ours, reference)


def test_an_epochs_remainder_is_trained_at_its_true_size(data, tmp_path, monkeypatch):
    flags = {"train_file": first_frames(data, tmp_path, 12), "num_workers": 0}
    ours = run(accum_mace, tmp_path / "accum", arguments(data, batch_size=2, acc_freq=4, **flags))
    loaders = tools.torch_geometric.dataloader
    loader = loaders.DataLoader.__init__
    monkeypatch.setattr(
        loaders.DataLoader, "__init__", lambda *a, **k: loader(*a, **{**k, "drop_last": False})
    )
    reference = run(stock, tmp_path / "stock", arguments(data, batch_size=8, **flags))
    assert [frames for learning, frames, _ in reference.passes if learning] == [8, 4, 8, 4]
    assert_same(ours, reference)


def test_float32(data, tmp_path):
    ours, reference = pair(tmp_path, data, CUT, default_dtype="float32")
    assert ours.weights.dtype == torch.float32
    moved = (reference.weights - reference.start).norm()
    assert (ours.weights - reference.weights).norm() < 1e-3 * moved


@pytest.mark.parametrize("flags", [{}, {"lbfgs": True, "max_num_epochs": 1}], ids=["Adam", "L-BFGS"])
def test_switched_off_the_run_is_stocks(flags, data, tmp_path):
    ours, reference = pair(
        tmp_path, data, {"max_atoms": "none"}, train_file=data / "valid.xyz", batch_size=4, **flags
    )
    assert_same(ours, reference, tolerance=0)
    assert ours.passes == reference.passes


def test_by_default_a_batch_that_fits_runs_whole(data, tmp_path):
    ours, reference = pair(tmp_path, data, {})
    assert_same(ours, reference)
    assert ours.widest == reference.widest
    rest = iter(ours.passes)
    assert all(each in rest for each in reference.passes), "beside the trials, the passes should be stock's"
    assert len(ours.passes) <= len(reference.passes) + 6
