"""Runs MACE in this process, stock or through accum, and records what each run did."""

import contextlib
import json
import logging
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import launch
import mace.cli.run_train
import pytest
import torch
from mace import modules, tools
from mace.modules.symmetric_contraction import SymmetricContraction

from accum.mace.command import main as accum_mace

MODELS = (modules.MACE, modules.AtomicDipolesMACE, modules.AtomicDielectricMACE, modules.EnergyDipolesMACE)
TINY = {
    "name": "tiny",
    "device": launch.DEVICE,
    "r_max": 2.5,
    "hidden_irreps": "4x0e",
    "MLP_irreps": "4x0e",
    "radial_MLP": "[8]",
    "num_radial_basis": 4,
    "max_ell": 1,
    "correlation": 2,
    "E0s": "{1: 0.0, 6: 0.0, 8: 0.0}",
    "batch_size": 6,
    "max_num_epochs": 2,
    "ema": True,
    "clip_grad": "None",
    "plot": "False",
    "pin_memory": "False",
}


def arguments(data, **flags):
    """True is a bare flag, and None leaves one out."""
    flags = {"train_file": data / "train.xyz", "valid_file": data / "valid.xyz", **TINY, **flags}
    return [f"--{k}" if v is True else f"--{k}={v}" for k, v in flags.items() if v is not None]


@dataclass
class Run:
    weights: torch.Tensor = None
    ema: torch.Tensor = None
    start: torch.Tensor = None
    records: list = field(default_factory=list)  # the lines of MACE's results file
    widest: int = 0  # the most atoms that a product block has worked on at once
    passes: list = field(default_factory=list)  # (training, frames, atoms) of each call of the model


def flat(tensors):
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors])


def stock(argv):
    with patch.object(sys, "argv", ["mace_run_train", *argv]):
        mace.cli.run_train.main()


def run(command, folder, argv):
    folder, result, train = Path(folder), Run(), tools.train
    folder.mkdir(exist_ok=True)

    def watched_train(**keywords):
        result.start = flat(keywords["model"].parameters())
        train(**keywords)
        result.weights = flat(keywords["model"].parameters())
        result.ema = flat(keywords["ema"].shadow_params) if keywords["ema"] else result.weights

    def note_pass(module, inputs, _):
        if isinstance(module, SymmetricContraction):
            result.widest = max(result.widest, len(inputs[0]))
        if isinstance(module, MODELS):
            ptr = inputs[0]["ptr"]
            learning = any(p.requires_grad for p in module.parameters())
            result.passes.append((learning, len(ptr) - 1, int(ptr[-1])))

    root = logging.getLogger()
    with (
        contextlib.chdir(folder),
        patch.object(tools, "train", watched_train),
        torch.nn.modules.module.register_module_forward_hook(note_pass),
        # MACE never removes its log's handlers, and exporting TorchScript takes longer than the training.
        patch.multiple(root, handlers=list(root.handlers), filters=[], level=root.level),
        patch.object(mace.cli.run_train, "jit", None),
    ):
        command(argv)
    for path in folder.glob("results/*_train.txt"):
        result.records = [json.loads(line) for line in path.read_text().splitlines()]
    return result


def pair(tmp_path, data, ours, **flags):
    """A run through accum with the flags `ours` on top, and stock's without them."""
    reference = run(stock, tmp_path / "stock", arguments(data, **flags))
    return run(accum_mace, tmp_path / "accum", arguments(data, **{**flags, **ours})), reference


def assert_same(ours, reference, tolerance=1e-10):
    assert (reference.weights - reference.start).abs().max() > 1e-4, "the reference did not train"
    assert (ours.weights - reference.weights).abs().max() <= tolerance
    assert (ours.ema - reference.ema).abs().max() <= tolerance
    assert len(ours.records) == len(reference.records)
    for mine, theirs in zip(ours.records, reference.records, strict=True):
        assert mine.keys() == theirs.keys()
        for key in theirs.keys() - {"time"}:
            if isinstance(theirs[key], float):
                assert mine[key] == pytest.approx(theirs[key], rel=1e-9, abs=1e-12), key
            else:
                assert mine[key] == theirs[key]


def assert_cut(ours, reference, max_atoms):
    """In training and in evaluation, stock has passes over the limit and accum has none."""

    def over(run):
        return {learning for learning, frames, atoms in run.passes if frames > 1 and atoms > max_atoms}

    assert over(reference) == {True, False} and not over(ours)
    assert ours.widest <= max_atoms < 192 <= reference.widest, "a frame of water should be cut"
    assert any(frames > 1 for _, frames, _ in ours.passes), "small frames should share a piece"
