"""A model with its layers in pieces against the same model alone."""

import contextlib
import copy
import ctypes
import gc
import importlib

import numpy as np
import pytest

from accum import ConfigError
from accum.deepmd.passes.layers import layers_of
from accum.deepmd.trainers.pd import true_masked_fill
from accum.passes import cut_layers, recompute

from .jobs import DPA1, DPA2, DPA3, FLOAT64, SE_A, call, descriptor, merged, multi_task, only, training
from .test_matches_stock import EVERY_TERM, LOSSES, SPIN, TORCH, cases, with_validation

DEEP = merged(DPA3, {"repflow": {"nlayers": 3, "e_sel": 9}})
DYNAMIC = merged(DEEP, {"repflow": {"use_dynamic_sel": True, "smooth_edge_update": True}})
OTHERWISE = {
    "use_loc_mapping": False,
    "exclude_types": [[0, 0]],
    "repflow": {"nlayers": 4, "optim_update": False, "a_compress_rate": 1, "n_multi_edge_message": 2},
}
THREE_BODY = {"use_three_body": True, "three_body_sel": 4, "three_body_rcut": 2.5, "tebd_input_mode": "strip"}
DESCRIPTORS = {
    "DPA-3": DEEP,
    "DPA-3, dynamic": DYNAMIC,
    "DPA-3, otherwise": merged(DEEP, OTHERWISE),
    "DPA-3, dynamic and otherwise": merged(DYNAMIC, OTHERWISE),
    "DPA-3, no angles": merged(DEEP, {"repflow": {"update_angle": False}}),
    "DPA-3, sequential": merged(DEEP, {"repflow": {"sequential_update": True}}),
    "DPA-2": merged(DPA2, {"repformer": {"nlayers": 2}}),
    "DPA-2, three-body": merged(
        DPA2, {"repinit": THREE_BODY, "repformer": {"nlayers": 2, "update_h2": True}}
    ),
}
DPA4 = {"type": "dpa4", "sel": 12, "rcut": 3.5, "channels": 4, "n_radial": 4, "lmax": 1, "n_blocks": 2}


@pytest.fixture(autouse=True)
def as_under_the_command():
    with true_masked_fill():
        yield


def build(backend, kind, **more):
    from deepmd.utils.argcheck import model_args

    config = {"type_map": ["A", "B"], "descriptor": {**kind, **FLOAT64}, **more}
    config = model_args().normalize_value({**config, "fitting_net": {"neuron": [5], **FLOAT64}})
    if backend == "pd":  # as its trainer does
        importlib.import_module("deepmd.pd.utils.env").enable_prim(True)
    home = {"pt": "pt.model.model", "pd": "pd.model.model", "pt-expt": "pt_expt.model"}[backend]
    return importlib.import_module(f"deepmd.{home}").get_model(copy.deepcopy(config))


def results(backend, model, size=None, keep=0):
    """The outputs on two frames, whose last three atoms hear none, and the gradient of a loss on them."""
    lib = importlib.import_module("paddle" if backend == "pd" else "torch")
    tensor, rng = lib.to_tensor if backend == "pd" else lib.tensor, np.random.default_rng(0)
    coord = rng.uniform(-2, 2, (2, 12, 3))
    coord[:, 9:] = [[6, 0, 0], [0, 6, 0], [0, 0, 6]]
    inputs = (
        tensor(coord),
        tensor(rng.integers(0, 2, (2, 12))),
        tensor(np.tile(np.eye(3).ravel() * 12, (2, 1))),
    )
    if backend == "pt-expt":  # as its trainer does
        inputs[0].requires_grad_()
    (lib.seed if backend == "pd" else lib.manual_seed)(0)
    model.clear_gradients(False) if backend == "pd" else model.zero_grad()
    with cut_layers.cutting(layers_of(model), size, keep) if size else contextlib.nullcontext():
        outputs = model(*inputs)
    found = {name: outputs[name] for name in ("energy", "force", "virial")}
    sum((value * value).sum() for value in found.values()).backward()
    found |= {name: param.grad for name, param in model.named_parameters() if param.grad is not None}
    return {name: value.detach().numpy().copy() for name, value in found.items()}


@pytest.fixture
def counts(monkeypatch):
    """The numbers of pieces in which layers have run."""
    found, recomputed = set(), cut_layers.recomputed

    def counted(layer, state, arguments, pieces, *rest):
        found.add(len(pieces))
        return recomputed(layer, state, arguments, pieces, *rest)

    monkeypatch.setattr(cut_layers, "recomputed", counted)
    return found


def assert_cut_changes_nothing(backend, model, counts):
    reference, names = results(backend, model), list(model.state_dict())
    assert layers_of(model) and not counts
    # Pieces without edges, pieces across frames, one piece, and 14 atoms that keep their inner tensors.
    for size, keep in ((3, 0), (5, 0), (24, 0), (7, 0.6)):
        ours = results(backend, model, size, keep)
        assert ours.keys() == reference.keys()
        for name, value in reference.items():
            assert np.abs(ours[name] - value).max() <= 1e-11 * max(np.abs(value).max(), 1e-3), name
    assert counts == {8, 5, 2} and list(model.state_dict()) == names
    modules = recompute.adapter_for(model).modules(model)
    assert not any({"forward", "call"} & vars(module).keys() for module in modules)


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_energy_forces_virial_and_gradient(backend, name, counts):
    model = build(backend, DESCRIPTORS[name])
    if (backend, name) == ("pt-expt", "DPA-2"):  # it takes the route for graphs
        assert not layers_of(model)
    else:
        assert_cut_changes_nothing(backend, model, counts)


def test_paddles_dpa3_has_pytorchs_forces():
    on_torch, on_paddle = build("pt", DEEP), build("pd", DEEP)
    on_paddle = type(on_paddle).deserialize(on_torch.serialize())
    np.testing.assert_allclose(results("pd", on_paddle)["force"], results("pt", on_torch)["force"], atol=1e-8)


@pytest.mark.parametrize("backend", ["pt", "pt-expt"])
def test_dpa4(backend, counts):
    import torch

    model = build(backend, DPA4, type="dpa4")
    with torch.no_grad():  # its messages begin at zero
        for param in model.parameters():
            param += torch.randn(param.shape, generator=torch.Generator().manual_seed(1)) / 10
    assert_cut_changes_nothing(backend, model, counts)


def test_a_layer_that_deepmd_kit_has_changed_is_refused_at_start_up(backend, monkeypatch):
    model = build(backend, DEEP)
    layer = layers_of(model)[-1]
    monkeypatch.setattr(type(layer.module), layer.method, lambda self, node_ebd_ext, something_new: None)
    with pytest.raises(ConfigError, match=r"DeePMD-kit has changed `RepFlowLayer\."):
        layers_of(model)


@only("pd")
def test_updates_in_pieces_leave_no_memory_behind(backend):
    class Heap(ctypes.Structure):
        _fields_ = [
            ("before", ctypes.c_size_t * 7),
            ("in_use", ctypes.c_size_t),
            ("after", ctypes.c_size_t * 2),
        ]

    model, mallinfo, held = build(backend, DEEP), ctypes.CDLL(None).mallinfo2, []
    mallinfo.restype = Heap
    for _ in range(4):
        results(backend, model, 8)
        gc.collect()
        held.append(mallinfo().in_use)
    assert held[3] - held[1] < 100_000  # the graph of one update is ten times that


def test_what_has_no_such_layers_is_not_cuttable(backend):
    assert not layers_of(build(backend, SE_A)) and not layers_of(build(backend, DPA1))


def test_a_scripted_model_is_not_cuttable():
    import torch

    assert not layers_of(torch.jit.script(build("pt", DPA3)))


CUT = training(accum={"max_atoms": 4})
SMOOTH = descriptor(merged(DEEP, {"repflow": {"smooth_edge_update": True}}))
WHOLE_DPA4 = {"type": "dpa4", "type_map": ["A", "B"], "fitting_net": {"neuron": [4], **FLOAT64}}
WHOLE_DPA4["descriptor"] = {**DPA4, **FLOAT64, "n_blocks": 1, "random_gamma": False}
RUNS = {
    "fixed, with decay": (("pd",), merged(SMOOTH, {"optimizer": {"type": "AdamW", "weight_decay": 0.1}})),
    "dynamic": ((*TORCH, "pd"), merged(descriptor(DYNAMIC), {"loss": EVERY_TERM})),
    "DPA-2": ((*TORCH, "pd"), descriptor(DESCRIPTORS["DPA-2, three-body"])),
    "DPA-4": (TORCH, {"model": WHOLE_DPA4}),
    "spin": (("pt",), merged(SMOOTH, SPIN)),
    "dipole": (("pt",), merged(SMOOTH, LOSSES["dipole"][1])),
}


@cases(RUNS)
def test_training_and_validation_are_stocks(bench, name, counts):
    stock = with_validation(bench.change(RUNS[name][1], training(numb_steps=2))).stock()
    assert not counts
    ours = bench.accum(CUT)
    assert counts
    ours.assert_matches(stock)
    np.testing.assert_allclose(ours.lcurve()[0], stock.lcurve()[0], rtol=0.011)
    assert b"accum.passes" not in ours.checkpoint().read_bytes()


@only("pt", "pd")
def test_two_heads_on_one_descriptor(bench, counts):
    bench.change(SMOOTH)
    ours = bench.job(training(accum={"max_atoms": 4, "data_order": "stock"}), transform=multi_task).run(
        "accum"
    )
    assert counts
    ours.assert_matches(bench.job(transform=multi_task).run("dp"))


@only("pt", "pd")
def test_verify_cuts_the_layers(bench, counts, capsys):
    job = bench.job(descriptor(DEEP), training(1))
    assert call("accum", bench.backend, ["verify", "input.json", "--skip-neighbor-stat"], job.folder) == 0
    assert "with frames cut" in capsys.readouterr().out and counts
