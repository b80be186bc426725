import importlib.util
import multiprocessing
import os
from pathlib import Path

import pytest

# Most runs are too short to repay a fork. The fixture `workers` gives a test users' default, or any other.
os.environ["NUM_WORKERS"] = "0"
os.environ["DP_INTRA_OP_PARALLELISM_THREADS"] = os.environ["DP_INTER_OP_PARALLELISM_THREADS"] = "1"

pytest.register_assert_rewrite("deepmd_kit.jobs")
collect_ignore_glob = [] if importlib.util.find_spec("deepmd") else ["test_*.py"]
BACKENDS = ["pt", "pd", "pt-expt"] if importlib.util.find_spec("paddle") else ["pt", "pt-expt"]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def bench(backend, tmp_path):
    from .jobs import Bench

    return Bench(backend, tmp_path)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[3] / "shared" / "data"
    if not (folder / "water").is_dir():
        pytest.skip("the real data (../shared/data) is absent")
    return folder


@pytest.fixture
def workers(monkeypatch):
    """A function that sets NUM_WORKERS for accum and for new processes. None is what users have."""
    for backend in BACKENDS:  # stock reads it once, and keeps this file's
        importlib.import_module(f"deepmd.{backend.replace('-', '_')}.utils.env")

    def choose(count):
        monkeypatch.setenv("NUM_WORKERS", str(count))
        if count is None:
            monkeypatch.delenv("NUM_WORKERS")

    return choose


@pytest.fixture
def children():
    """A function that lists the living processes which this test has started."""
    before = set(multiprocessing.active_children())
    return lambda: [child for child in multiprocessing.active_children() if child not in before]


@pytest.fixture
def recorded(workers, monkeypatch):
    """Has accum note the frames that it trains on, for `Job.frames`."""
    monkeypatch.setenv("SAMPLER_RECORD", "1")
