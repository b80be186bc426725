"""`accum verify`."""

import os

import pytest

from accum.deepmd.run import cutting, packing
from accum.deepmd.trainers.compute import Compute

from .jobs import SE_A, by_micro_batches, by_updates, call, descriptor, only, training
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


def off_by(monkeypatch, module, factor):
    def predict(*arguments, real=module.predict):
        outputs = real(*arguments)
        return {**outputs, "force": outputs["force"] * factor}

    monkeypatch.setattr(module, "predict", predict)


def test_it_passes_writes_nothing_and_catches_a_mismatch(verify, monkeypatch):
    changes = by_micro_batches(stat_file="stats", save_dir="saved", accum={"max_atoms": 6}), training(2)
    out = verify(*changes)
    assert "8 frames of 6 atoms" in out and "8 micro-steps" in out and out.count("peak memory") == 2
    off_by(monkeypatch, cutting, 1.001)
    assert "(limit 1e-10): MISMATCH" in verify(*changes, status=1)


@only("pt", "pd")
def test_it_checks_packed_passes_on_frames_of_mixed_size(bench, verify, monkeypatch):
    mixed(bench)
    out = verify(by_updates(9, **PACK))
    assert "9 frames of 3 to 6 atoms" in out and "1 micro-step:" in out and "with pack" in out
    assert ": OK" in verify(by_updates(9, weight="frames", **PACK))
    off_by(monkeypatch, packing, 1.001)
    assert "MISMATCH" in verify(by_updates(9, **PACK), status=1)


@only("pt")
def test_it_takes_frames_that_have_labels_as_the_seed_says(bench, verify):
    unlabelled = molecule(bench.folder / "bare", 5, without=("dos", "atom_dos"))
    bench.change(LOSSES["dos"][1]).use([unlabelled, bench.data, molecule(bench.folder / "small", 3)])
    firsts = [verify(by_updates(2), training(seed=seed)).splitlines()[0] for seed in (1, 2, 3, 1)]
    assert len(set(firsts)) > 1 and firsts[0] == firsts[-1] and not any("5" in line for line in firsts)


@only("pt")
def test_it_says_when_a_loss_is_no_mean_and_when_the_reference_does_not_fit(bench, verify, monkeypatch):
    def forward(self, batch, *rest, real=Compute.forward, **keys):
        if batch.frames > 2 and keys.get("learning", True):
            raise MemoryError
        return real(self, batch, *rest, **keys)

    assert 'set "weight": "frames"' in verify(
        SUMMING["property"][1], {"model": {"data_stat_nbatch": 4}}, by_updates()
    )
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
