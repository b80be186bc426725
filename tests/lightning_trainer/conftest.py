import importlib.util
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("lightning_trainer.problem", "lightning_trainer.potentials")

# In the environment that is made for these tests, a missing package must fail them.
if (
    not all(map(importlib.util.find_spec, ("lightning", "nequip", "allegro")))
    and Path(sys.prefix).name != ".venv-lightning"
):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
