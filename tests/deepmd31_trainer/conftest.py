import os
import sys
from pathlib import Path

import pytest

from accum.deepmd.internals import installed_release

pytest.register_assert_rewrite("deepmd_kit.jobs")

# In the environment that is made for these tests, another version must fail them.
if installed_release() != (3, 1, 3) and Path(sys.prefix).name != ".venv-deepmd31":
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ["NUM_WORKERS"] = "0"
    os.environ["DP_INTRA_OP_PARALLELISM_THREADS"] = os.environ["DP_INTER_OP_PARALLELISM_THREADS"] = "1"


@pytest.fixture(params=["pt", "pd"])
def bench(request, tmp_path):
    from deepmd_kit.jobs import Bench

    return Bench(request.param, tmp_path)
