import os
import shutil
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")

import kits
import launch
import pytest
import substances
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("problems")

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def _kit(name):
    if name not in kits.INSTALLED:
        pytest.skip(f"{name} is not installed")
    return kits.make(name)


@pytest.fixture(params=kits.INSTALLED)
def kit(request):
    return _kit(request.param)


@pytest.fixture
def torch_kit():
    return _kit("torch")


@pytest.fixture
def paddle_kit():
    return _kit("paddle")


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """A folder with water/ and molecules/."""
    return substances.write(tmp_path_factory.mktemp("generated"))


@pytest.fixture
def install(tmp_path):
    """A function that installs accum into a new folder, from a built wheel or from the git repository."""

    def run(source):
        pip = [sys.executable, "-m", "pip"]
        offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
        package = f"git+file://{launch.ROOT}"
        if source == "wheel":
            copy = tmp_path / "source"
            shutil.copytree(launch.ROOT / "accum", copy / "accum")
            for name in ("pyproject.toml", "README.md"):
                shutil.copy(launch.ROOT / name, copy)
            launch.run([*pip, "wheel", *offline, copy], tmp_path)
            (package,) = tmp_path.glob("accum-*.whl")
        elif not (launch.ROOT / ".git").exists():
            pytest.skip("this is not a git checkout")
        launch.run([*pip, "install", *offline, "--target", "site", package], tmp_path)
        return tmp_path / "site"

    return run
