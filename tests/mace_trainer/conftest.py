import importlib.util
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("mace_trainer.runs")

# In the environment that is made for these tests, a missing package must fail them.
if not importlib.util.find_spec("mace") and Path(sys.prefix).name != ".venv-mace":
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def data(generated, tmp_path_factory):
    """A folder with train.xyz, other.xyz and valid.xyz."""
    from . import frames

    return frames.write_sets(generated, tmp_path_factory.mktemp("frames"))


@pytest.fixture(scope="session")
def small(data, tmp_path_factory):
    """The same files with 9 molecules to train on."""
    import ase.io

    folder = tmp_path_factory.mktemp("small")
    for name, count in (("train", 9), ("other", 4), ("valid", 3)):
        frames = [atoms for atoms in ase.io.read(data / f"{name}.xyz", ":") if len(atoms) < 100]
        ase.io.write(folder / f"{name}.xyz", frames[:: len(frames) // count][:count])
    return folder
