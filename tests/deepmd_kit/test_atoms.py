"""Frames that are joined, and frames that are cut into pieces of atoms, against stock."""

import importlib
import re

import numpy as np
import pytest

from accum.deepmd.trainers.pd import true_masked_fill

from . import systems
from .jobs import (
    DPA1,
    DPA3,
    FLOAT64,
    SE_A,
    UPDATES,
    by_updates,
    call,
    descriptor,
    merged,
    only,
    passes,
    training,
)
from .test_matches_stock import EVERY_TERM, LOSSES, SPIN, SUMMING, TORCH, cases, with_validation
from .test_packing import DENS, PACK, ROOT, mixed, molecule

ALL = (*TORCH, "pd")
CUT = training(accum={"max_atoms": 4})
RADIAL = {"type": "se_e2_r", "sel": [4, 5], "rcut_smth": 0.5, "rcut": 3.2, "neuron": [3, 6], **FLOAT64}
RADIAL["type_one_side"] = True
ANGULAR = {"type": "se_e3", "sel": [2, 3], "rcut_smth": 0.5, "rcut": 3.0, "neuron": [2, 4], **FLOAT64}
EXCLUDING = {"model": {"atom_exclude_types": [0], "pair_exclude_types": [[0, 1]]}}
PARAMETERS = {"model": {"fitting_net": {"numb_fparam": 2, "numb_aparam": 1}}}
LOCAL = {
    "every-term": (ALL, {"loss": EVERY_TERM}),
    "se_e2_r": (TORCH, descriptor(RADIAL)),
    "se_e3": (TORCH, descriptor(ANGULAR)),
    "dpa1": (ALL, merged(descriptor(DPA1), {"loss": EVERY_TERM})),
    "hybrid": (TORCH, {"model": {"descriptor": {"type": "hybrid", "list": [{**DPA1, **FLOAT64}, RADIAL]}}}),
    "excluded": (ALL, EXCLUDING),
    "excluded-dpa1": (("pt-expt",), merged(descriptor(DPA1), EXCLUDING)),
    "parameters": (ALL, PARAMETERS),
    "parameters-dpa1": (
        ("pt-expt",),
        merged(descriptor(DPA1), {"model": {"fitting_net": {"numb_fparam": 2}}}),
    ),
    "dipole": LOSSES["dipole"],
    "dos": LOSSES["dos"],
    "property": SUMMING["property"],
    "root": (TORCH, merged(ROOT, {"model": {"fitting_net": {"intensive": True}}})),
}


def without_limit(config):
    config["training"]["accum"]["max_atoms"] = None
    return config


def skewed(folder, count=4, **more):
    """Thin, skewed cells, with the atoms far outside them, and inputs for each frame and each atom."""
    rng, values = np.random.default_rng(1), systems.frames(count)
    values["box"] = np.tile([3.1, 0, 0, 1.4, 4.6, 0, -0.9, 2.2, 7.5], (count, 1)) + rng.normal(
        0, 0.1, (count, 9)
    )
    values["coord"] += rng.uniform(-9, 9)
    extra = {"fparam": rng.normal(size=(count, 2)), "aparam": rng.normal(size=(count, 6))}
    return systems.write(folder, {**values, **extra, **more})


@cases(LOCAL)
def test_a_frame_in_pieces_of_atoms_trains_as_stock_does(bench, name, monkeypatch):
    stock = bench.change(LOCAL[name][1]).use(skewed(bench.folder / "skewed")).stock()
    atoms = passes(monkeypatch)
    ours = bench.accum(CUT)
    ours.assert_matches(stock)
    assert max(atoms) == 4 and ours.journal("micro_steps")[-1] == 6 * UPDATES
    assert ours.log().count("pieces run twice") == 1 and "at most 4 atoms in a pass" in ours.log()
    bench.accum(by_updates(**PACK)).assert_matches(stock)


def test_validation_and_all_the_statistics_are_cut_too(bench, monkeypatch):
    monkeypatch.setattr("accum.deepmd.passes.statistics._MOST_PAIRS", 0)
    bench.change(descriptor({**SE_A, "sel": "auto"}), EXCLUDING, training(change_bias_after_training=True))
    bench.data = skewed(bench.folder / "skewed")
    stock, ours = with_validation(bench.use(bench.data)).job(), bench.job(CUT)
    call("dp", bench.backend, ["train", "input.json", "-l", "log.txt"], stock.folder)
    searches = [f"{package}.utils.nlist" for package in ("pt", "pd", "dpmodel")]
    searches += [f"{package}.utils.neighbor_stat" for package in ("pd", "dpmodel")]
    for module in [importlib.import_module(f"deepmd.{name}") for name in searches]:
        monkeypatch.setattr(module, "extend_coord_with_ghosts", None)
    assert call("accum", bench.backend, ["train", "input.json", "-l", "log.txt"], ours.folder) == 0
    ours.assert_matches(stock)
    np.testing.assert_allclose(ours.lcurve(), stock.lcurve(), rtol=0.011)
    counted = [re.findall(r"Neighbor statistics.*", job.log()) for job in (ours, stock)]
    assert counted[0] == counted[1] != []


@cases({"se_e2_a": (ALL, {}), "dpa1": (("pt-expt",), descriptor(DPA1)), "dpa3": (("pt",), descriptor(DPA3))})
def test_finetuning_fits_its_bias_in_pieces(bench, name):
    bench.change(
        {"loss": EVERY_TERM}, {"se_e2_a": {}, "dpa1": descriptor(DPA1), "dpa3": descriptor(DPA3)}[name]
    )
    flags = "--finetune", bench.stock().checkpoint()
    bench.job(CUT).run("accum", *flags).assert_matches(bench.job().run("dp", *flags))


def crystal(bench):
    """A perfect lattice, in which neighbours tie for the last place of `sel` and others lie on the cutoff."""
    values = systems.frames()
    values["coord"] = np.tile([[x, y, 0] for x in (0, 1.75, 3.5) for y in (0, 1.75)], (4, 1)).reshape(4, -1)
    values["box"] = np.tile(np.diag([5.25, 3.5, 1.75]).ravel(), (4, 1))
    data = systems.write(bench.folder / "crystal", values)
    return bench.use(data).change(training(validation_data={"systems": data, "batch_size": 4}))


def test_a_crystal_never_takes_the_quadratic_search_and_trains_alike_in_any_piece(bench, monkeypatch, capsys):
    def quadratic(*_, **__):
        raise AssertionError("DeePMD-kit's own search ran")

    crystal(bench)
    for package in ("dpmodel", bench.backend.replace("pt-expt", "dpmodel")):
        monkeypatch.setattr(f"deepmd.{package}.utils.nlist.extend_coord_with_ghosts", quadratic)
    whole = bench.job(training(accum={}), transform=without_limit).run("accum")
    for way in (CUT, training(accum={"max_atoms": 12, **PACK})):
        bench.job(way).run("accum").assert_matches(whole)
    assert not call("accum", bench.backend, ["verify", "input.json", "--skip-neighbor-stat"], whole.folder)
    assert "both sides take accum's choice" in capsys.readouterr().out


def test_a_crystal_with_room_for_all_its_neighbours_is_stocks(bench):
    crystal(bench).change(descriptor({**SE_A, "sel": [32, 32]}))
    bench.job(CUT).run("accum").assert_matches(bench.job().run("dp"))


@cases({"se_e2_a": (ALL, {}), "whole frames": (("pt", "pd"), {}), "spin": (("pt",), SPIN)})
def test_a_left_handed_cell_trains_as_the_right_handed_one(bench, name, monkeypatch):
    def run(program, axes, *changes):
        values = {**systems.frames(), "box": np.tile(4.5 * np.eye(3)[axes].ravel(), (4, 1))}
        data = systems.write(bench.folder / f"{program}{len(changes)}", values)
        job = with_validation(bench.use(data)).job(training(validation_data={"systems": data}), *changes)
        assert not call(program, bench.backend, ["train", "input.json", "-l", "log.txt"], job.folder)
        return job

    bench.change(SPIN if name == "spin" else descriptor({**SE_A, "sel": "auto"}))
    if name == "whole frames":
        monkeypatch.setattr("accum.deepmd.passes.potential.lower_of", lambda *_: None)
    stock, ours = run("dp", [0, 1, 2]), run("accum", [1, 0, 2], CUT)
    ours.assert_matches(stock)
    np.testing.assert_allclose(ours.lcurve(), stock.lcurve(), rtol=0.011)
    counted = [re.findall(r"Neighbor statistics.*", job.log()) for job in (ours, stock)]
    assert counted[0] == counted[1] != []


@only("pt")
def test_dpa4_with_use_compile_trains_whole_or_cut(bench, monkeypatch):
    """The model is traced, and the traced graph runs without Inductor."""
    monkeypatch.setattr("torch.compile", lambda traced, **_: traced)
    bench.change({"model": DENS["model"]}, training(numb_steps=2))
    stock = bench.job().run("dp")
    for size in ("auto", 4):
        job = bench.job({"model": {"use_compile": True}}, training(accum={"max_atoms": size}))
        assert not call("accum", "pt", job.arguments(), job.folder, false_device=False)
        job.assert_matches(stock)
        assert ("start tracing" in job.log().lower()) == (size == "auto")


def test_frames_of_any_size_and_periodicity_share_one_pass_without_padding(bench, monkeypatch):
    far = {**systems.frames(), "coord": 9 * systems.frames()["coord"]}  # atoms that see nothing
    mixed(bench.change({"loss": EVERY_TERM}), periodic=False, without=("virial", "box"))
    isolated = systems.write(bench.folder / "isolated", far)
    (bench.folder / "isolated" / "nopbc").touch()
    bench.use([*bench.config["training"]["training_data"]["systems"], isolated])
    with monkeypatch.context() as patch:  # stock's own forward pass, for each batch
        patch.setattr("accum.deepmd.passes.potential.lower_of", lambda *_: None)
        plain = bench.accum(by_updates(10))
    atoms = passes(monkeypatch)
    ours = bench.accum(by_updates(10, **PACK))
    ours.assert_matches(plain)
    assert ours.journal("micro_steps")[-1] == len(atoms) == UPDATES and max(atoms) < 60


@only("pt", "pd", "pt-expt")
def test_each_frames_charge_reaches_its_own_atoms(bench):
    charges = np.array([[0, 1], [1, 2], [0, 1], [-1, 2]], float)
    bench.change(descriptor({**DPA3, "add_chg_spin_ebd": True}))
    stock = bench.use(skewed(bench.folder / "charged", charge_spin=charges)).stock()
    ours = bench.accum(by_updates(**PACK))
    ours.assert_matches(stock)
    assert ours.journal("micro_steps")[-1] == UPDATES


def test_a_model_that_passes_messages_is_cut_by_its_layers(bench):
    deep = merged(DPA3, {"repflow": {"nlayers": 2}})
    with true_masked_fill():
        stock = with_validation(bench.change(descriptor(deep), {"loss": EVERY_TERM})).job().run("dp")
    ours = bench.job(CUT).run("accum")
    ours.assert_matches(stock)
    assert ours.journal("micro_steps")[-1] == 4 * UPDATES and "run twice" not in ours.log()


@only("pt-expt")
def test_ragged_batches_stay_ragged(bench, monkeypatch):
    from deepmd.pt_expt.loss.ener import EnergyLoss

    def loss(self, rate, atoms, outputs, *rest, real=EnergyLoss.call, **keys):
        shapes.add(tuple(outputs["force"].shape))
        return real(self, rate, atoms, outputs, *rest, **keys)

    bench.change(descriptor(DPA1), training("mix:24")).use(
        systems.lmdb(bench.folder / "m.lmdb", (6, 4, 5, 3))
    )
    stock, shapes = bench.stock(), set()
    monkeypatch.setattr(EnergyLoss, "call", loss)
    for size in ("auto", 10, 4):
        bench.accum(training(accum={"max_atoms": size})).assert_matches(stock)
    assert shapes == {(18, 3)}


@only("pt-expt")
def test_a_compiled_model_is_traced_once_for_all_sizes_and_cut_where_it_must_be(bench, monkeypatch):
    """Inductor's part takes minutes and is not accum's concern, so the traced graph runs as it is."""
    monkeypatch.setattr("torch.compile", lambda traced, **_: traced)
    plain = mixed(bench.change(descriptor(DPA1))).accum(by_updates(6))
    for keys in ({"pack": True}, {"max_atoms": 4}):
        job = bench.job(by_updates(6, **keys), training(enable_compile=True))
        call("accum", "pt-expt", job.arguments(*bench.start), job.folder)
        job.assert_matches(plain)
        assert job.log().count("Tracing and compiling") == 1
    tied = crystal(bench).job(training(enable_compile=True))
    call("accum", "pt-expt", tied.arguments(*bench.start), tied.folder)
    tied.assert_matches(bench.accum(CUT))


@only("pt")
def test_a_frame_that_cannot_be_cut_and_does_not_fit_is_named(bench, monkeypatch, capsys):
    from deepmd.pt.model.model.spin_model import SpinEnergyModel

    def forward(self, coord, atype, *rest, real=SpinEnergyModel.forward, **keys):
        if atype.shape[1] > 4:
            raise MemoryError
        return real(self, coord, atype, *rest, **keys)

    monkeypatch.setattr(SpinEnergyModel, "forward", forward)
    bench.change(SPIN).use([molecule(bench.folder / f"m{atoms}", atoms) for atoms in (3, 5)])
    bench.job(by_updates()).run("accum", status=1)
    assert re.search(r"Frame \d of \S+m5, of 5 atoms, does not fit .* cannot be cut", capsys.readouterr().err)


@only("pt", "pd")
@pytest.mark.parametrize("most", [13, 2])
def test_running_out_of_memory_halves_the_passes_down_to_pieces_of_a_frame(bench, most, monkeypatch):
    def run_out(atoms, _):
        if atoms > most:
            raise RuntimeError("CUSOLVER_STATUS_INTERNAL_ERROR")

    plain = mixed(bench).accum(by_updates(8))
    passes(monkeypatch, run_out)
    ours = bench.accum(by_updates(8, pack=True))
    ours.assert_matches(plain)
    assert "ran out of memory; going on with max_atoms" in ours.log()
    with pytest.raises(RuntimeError, match="CUSOLVER"):
        job = bench.job(by_updates(8, pack=True), transform=without_limit)
        job.run("accum", *bench.start)
