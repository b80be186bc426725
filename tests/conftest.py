import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

import kits
import pytest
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
