import importlib.util
import os
from pathlib import Path

import pytest

# Each of a loader's workers walks the frames by itself, so four batches would not be the four frames.
os.environ["NUM_WORKERS"] = "0"
os.environ["DP_INTRA_OP_PARALLELISM_THREADS"] = os.environ["DP_INTER_OP_PARALLELISM_THREADS"] = "1"

pytest.register_assert_rewrite("deepmd_kit.jobs")
collect_ignore_glob = [] if importlib.util.find_spec("deepmd") else ["test_*.py"]


@pytest.fixture(params=["pt", "pd", "pt-expt"])
def backend(request):
    return request.param


@pytest.fixture
def bench(backend, tmp_path):
    from .jobs import Bench

    return Bench(backend, tmp_path)


@pytest.fixture
def shared():
    """The folder with the real data and its inputs."""
    folder = Path(__file__).parents[3] / "shared"
    if not (folder / "data" / "water").is_dir():
        assert not os.environ.get("CI"), f"CI needs the real data in {folder}"
        pytest.skip("the real data (../shared/data) is absent")
    return folder
