"""`accum verify`."""

import os
import re

import pytest

from accum.deepmd.trainers.compute import Compute

from .jobs import SE_A, by_micro_batches, by_updates, call, descriptor, only, passes, training
from .test_matches_stock import LOSSES, SUMMING
from .test_packing import PACK, mixed, molecule


@pytest.fixture
def verify(bench, capsys):
    def run(*changes, status=0):
        job = bench.job(*changes)
        assert (
            call("accum", bench.backend, ["verify", "input.json", "--skip-neighbor-stat"], job.folder)
            == status
        )
        assert os.listdir(job.folder) == ["input.json"]
        return capsys.readouterr().out

    return run


def spoil(monkeypatch, when):
    def off(atoms, outputs):
        if when(atoms):
            outputs["energy_derv_r"] = outputs["energy_derv_r"] * 1.001

    passes(monkeypatch, off)


def test_it_passes_and_writes_nothing(verify):
    out = verify(by_micro_batches(stat_file="stats", save_dir="saved", accum={"max_atoms": 6}), training(2))
    assert "8 frames of 6 atoms" in out and "as in the input, 8 micro-steps" in out
    assert "gradient of one batch of all 8 frames" in out and out.count("peak memory") == 4


@only("pt")
@pytest.mark.parametrize(
    ("atoms", "way"), [(24, "as in the input"), (6, "without pack"), (3, "with frames cut")]
)
def test_it_checks_every_way_that_it_times(verify, atoms, way, monkeypatch):
    spoil(monkeypatch, atoms.__eq__)
    out = verify(by_updates(), status=1)
    wrong = [line.split(",")[0].strip() for line in out.splitlines() if re.search(r", error .*e-0", line)]
    assert wrong == [way] and "(limit 1e-10): MISMATCH" in out


def test_on_mixed_sizes_it_says_that_it_did_not_compare_with_one_batch(bench, verify):
    mixed(bench)
    out = verify(by_updates(9, **PACK))
    assert "9 frames of 3 to 6 atoms" in out and "as in the input, 1 micro-step:" in out
    assert "the 9 batches, each by itself" in out and "not the gradient of one batch" in out
    out = verify(by_updates(9, weight="frames", **PACK))
    assert "one batch of all 9 frames" in out and "not the gradient" not in out


@only("pt")
def test_it_takes_frames_that_have_labels_as_the_seed_says(bench, verify):
    unlabelled = molecule(bench.folder / "bare", 5, without=("dos", "atom_dos"))
    bench.change(LOSSES["dos"][1]).use([unlabelled, bench.data, molecule(bench.folder / "small", 3)])
    firsts = [verify(by_updates(2), training(seed=seed)).splitlines()[0] for seed in (1, 2, 3, 1)]
    assert len(set(firsts)) > 1 and firsts[0] == firsts[-1] and not any("5" in line for line in firsts)


@only("pt")
def test_it_says_when_a_loss_is_no_mean_and_when_the_reference_does_not_fit(bench, verify, monkeypatch):
    def forward(self, batch, *rest, real=Compute.forward, **keys):
        if batch.frames > 2 and keys.get("learning", True) and not rest[1:]:
            raise MemoryError
        return real(self, batch, *rest, **keys)

    summing = SUMMING["property"][1], {"model": {"data_stat_nbatch": 4}}
    assert "one batch of all 4 frames" in verify(*summing, by_updates())
    assert 'set "weight": "frames"' in verify(*summing, by_updates(weight="equal"))
    monkeypatch.setattr(Compute, "forward", forward)
    out = verify(training(accum={"max_atoms": 6}))
    assert "4 frames do not fit" in out and "2 frames of 6 atoms" in out


@only("pt")
def test_its_tolerance_follows_the_precision_that_the_model_computes_in(verify, monkeypatch):
    import torch
    from deepmd.pt.model.network.mlp import FittingNet

    def forward(self, x, real=FittingNet.forward):
        with torch.autocast("cpu"):
            return real(self, x).to(x.dtype)

    single = {"model": {"fitting_net": {"precision": "float32"}}}, descriptor(SE_A), by_updates()
    assert "(limit 1e-04): OK" in verify(*single)
    monkeypatch.setattr(FittingNet, "forward", forward)
    assert "(limit 5e-02): OK" in verify(*single)
