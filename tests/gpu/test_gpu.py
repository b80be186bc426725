"""The engine's part of `make gpu-check`, where there is a GPU. `.ci/run` runs it on the CPU."""

import sys

import launch
import pytest

torch = pytest.importorskip("torch")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.timeout(500)
def test_every_check_passes_on_the_gpu(tmp_path):
    _, table = launch.run([sys.executable, launch.TESTS / "gpu" / "check.py", "engine"], tmp_path, limit=480)
    assert "| reduce-overhead | ok |" in table and "FAILED" not in table
