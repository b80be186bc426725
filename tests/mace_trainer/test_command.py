"""The command as a user meets it: defaults, bad input, and other versions of MACE."""

import importlib
import re
import sys

import ase.io
import launch
import mace
import numpy as np
import pytest

from accum import NonFiniteError, cli

from .runs import accum_mace, arguments, run

WITHOUT_ACCUM = """
import sys
sys.modules["accum"] = None
from mace.cli.eval_configs import main
main()
"""


def test_with_maces_defaults_and_stock_tools_afterwards(data, tmp_path):
    argv = arguments(data, plot=None, pin_memory=None, clip_grad=None, ema=None, batch_size=None)
    _, output = launch.run([sys.executable, "-m", "accum", "mace", *argv, "--max_atoms", "20"], tmp_path)
    assert "Error-table on TRAIN and VALID" in output and (tmp_path / "tiny_compiled.model").exists()
    assert list(tmp_path.glob("results/*.png")), "MACE hides a failure of its plots"
    files = ["--configs", data / "valid.xyz", "--model", "tiny.model", "--output", "out.xyz"]
    launch.run([sys.executable, "-c", WITHOUT_ACCUM, *files], tmp_path)
    frames = ase.io.read(tmp_path / "out.xyz", ":")
    errors = np.concatenate([atoms.arrays["MACE_forces"] - atoms.arrays["REF_forces"] for atoms in frames])
    reported = float(re.search(r"valid_Default \| +\S+ +\| +(\S+)", output)[1])
    assert 1000 * np.sqrt(np.mean(errors**2)) == pytest.approx(reported, abs=0.06)


def test_the_plots_are_cut_too(data, tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # drawing is slow
    plain = run(accum_mace, tmp_path / "plain", arguments(data, max_atoms=20))
    plotted = run(accum_mace, tmp_path / "plotted", arguments(data, max_atoms=20, plot="True"))
    assert len(plotted.passes) > len(plain.passes)
    assert all(atoms <= 20 or frames == 1 for _, frames, atoms in plotted.passes)


def status_of(*argv):
    try:
        return cli.main(["mace", *argv])
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max_atoms 0", "--max_atoms: it is '0', but it must be an integer >= 1, auto or none"),
        ("--max_atoms many", "--max_atoms: it is 'many'"),
        ("--acc_freq -2", "--acc_freq: it is '-2', but it must be an integer >= 1"),
        ("--acc_freq 1.5", "--acc_freq: it is '1.5'"),
        ("--max_atomz 5", "unrecognized arguments: --max_atomz"),
        ("--lbfgs --acc_freq 2", "L-BFGS"),
        ("--lbfgs --resume", "--lbfgs cannot be used with --resume"),
        ("--global_batch_size 0", "--global_batch_size: it is '0'"),
        ("--global_batch_size 4 --acc_freq 2", "Keep only one"),
        ("--data_aug_magmom True --resume", "--data_aug_magmom draws"),
        ("--batch_size 0", "--batch_size is 0"),
        ("--train_file gone.xyz", "--train_file: gone.xyz does not exist"),
        ("--seed 1", "Give --train_file"),
    ],
)
def test_bad_flags_exit_with_2_and_write_nothing(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert status_of("--name", "x", *flags.split()) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_flag_before_the_command_is_not_dropped(capsys):
    assert cli.main(["--pt", "mace", "--name", "x"]) == 2
    assert "--pt stands before `mace`" in capsys.readouterr().err


def test_the_help_has_both_sets_of_flags(capsys):
    assert status_of("--help") == 0
    text = capsys.readouterr().out
    assert all(
        words in text for words in ("accum mace", "--max_atoms N|auto|none", "--acc_freq K", "--r_max")
    )


def test_a_missing_package_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mace", None)
    assert status_of("--name", "x") == 2
    assert 'pip install "accum[mace]"' in capsys.readouterr().err


@pytest.mark.parametrize("change", ["gone", "another signature"])
def test_moved_internals_are_named(change, monkeypatch, capsys):
    train = importlib.import_module("mace.tools.train")
    monkeypatch.setattr(train, "take_step", None if change == "gone" else lambda model, batch: None)
    assert status_of("--name", "x") == 2
    assert re.search("mace.tools.train.take_step.* mace-torch==0.3.17", capsys.readouterr().err)


def test_an_untested_version_warns_and_runs(data, tmp_path, monkeypatch):
    monkeypatch.setattr("accum.mace.patches.MACE.version", lambda: "0.3.99")
    with pytest.warns(UserWarning, match="tested with MACE 0.3.17, not 0.3.99"):
        assert run(accum_mace, tmp_path, arguments(data, max_atoms=20, max_num_epochs=1)).records


def test_a_gradient_that_is_not_finite_stops_the_run(data, tmp_path):
    frames = ase.io.read(data / "other.xyz", ":")
    frames[0].arrays["REF_forces"][0] = np.inf
    ase.io.write(tmp_path / "bad.xyz", frames)
    flags = {"train_file": tmp_path / "bad.xyz", "batch_size": 7, "scaling": "no_scaling", "max_atoms": 20}
    with pytest.raises(NonFiniteError, match="--resume"):
        run(accum_mace, tmp_path, arguments(data, **flags))
