import importlib.util
import os
import sys
from pathlib import Path

import pytest

DATA = Path(__file__).parents[3] / "shared" / "data"

pytest.register_assert_rewrite("lightning_trainer.problem")

# In the environment that is made for these tests, a missing package must fail them.
if (
    not all(map(importlib.util.find_spec, ("lightning", "nequip")))
    and Path(sys.prefix).name != ".venv-lightning"
):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    if not DATA.is_dir():
        assert not os.environ.get("CI"), f"CI needs the real data in {DATA}"
        pytest.skip("the real data (../shared/data) is absent")
    return DATA
