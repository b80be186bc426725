import importlib
import importlib.util
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("conformance.bench")

# Each environment runs the trainers that it was made for. Any other runs the toy, if it has PyTorch.
ENVIRONMENTS = {
    ".venv": ["toy", "deepmd_pt", "deepmd_pd", "deepmd_pt_expt"],
    ".venv-mace": ["mace"],
    ".venv-lightning": ["nequip"],
}
NAMES = ENVIRONMENTS.get(Path(sys.prefix).name, ["toy"] * bool(importlib.util.find_spec("torch")))


def _parameter(name):
    slow = [pytest.mark.slow] * (name != "toy")
    return pytest.param(name, marks=[pytest.mark.xdist_group(f"conformance {name}"), *slow])


@pytest.fixture(scope="session", params=list(map(_parameter, NAMES)))
def session_bench(request, tmp_path_factory):
    from .bench import Bench

    module = importlib.import_module(f"conformance.trainers.{request.param.partition('_')[0]}")
    bench = Bench(module.TRAINERS[request.param], tmp_path_factory.mktemp(request.param))
    yield bench
    bench.close()


@pytest.fixture
def bench(session_bench, request):
    if why := session_bench.trainer.cannot.get(request.function.__name__):
        pytest.skip(f"{session_bench.trainer.name}: {why}")
    return session_bench
