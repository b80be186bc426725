"""Trained models on DeePMD-kit 3.1.3, against its own commands and calculator."""

import calculators
from deepmd.calculator import DP
from deepmd_kit import trained
from deepmd_kit.jobs import call


def test_the_commands_and_the_calculator(bench, monkeypatch):
    widths, folder = trained.watch(monkeypatch), bench.folder
    calculator = DP(trained.checkpoint(bench.backend, folder / "model", {"type_map": ["H", "O"]}))
    calculators.check_results(calculator, ["H", "O"], widths)
    monkeypatch.setattr("torch.jit.script", lambda model: model)  # which would take dp seconds for each load
    trained.check_commands(bench.backend, folder, widths)
    folders = trained.both(
        bench.backend, ["neighbor-stat", "-s", folder / "system", "-r", 3, "-t", "A", "B"], folder
    )
    assert len({(each / "log").read_text().split("max_nbor_size")[-1] for each in folders}) == 1


def test_pt_expt_is_refused(tmp_path, capsys):
    assert call("accum", "pt-expt", ["test", "-m", "model.pte"], tmp_path) == 2
    assert "--pt-expt needs DeePMD-kit 3.2.0" in capsys.readouterr().err
