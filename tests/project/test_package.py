"""The package as it is installed."""

import importlib.util
import sys
from pathlib import Path

import launch

import accum


def test_the_public_names():
    errors = {"AccumError", "ConfigError", "NonFiniteError", "UsageError"}
    assert set(accum.__all__) == {"Accumulator", "Counters", "Update", "arguments", "in_pieces"} | errors
    members = "close counters discard flush forward_split from_config load_state_dict micro_step paused"
    assert [name for name in dir(accum.Accumulator) if name[0] != "_"] == [*members.split(), "state_dict"]
    assert accum.deepmd.__all__ == ["wrap"]


def test_with_no_framework_installed(install, tmp_path):
    site = install("wheel")
    for name in ("numpy", "dargs", "psutil", "filelock", "typeguard", "typing_extensions"):
        origin = Path(importlib.util.find_spec(name).origin)
        origin = origin.parent if origin.stem == "__init__" else origin
        (site / origin.name).symlink_to(origin)

    def python(*words):
        return launch.run([sys.executable, "-S", *words], tmp_path, check=False, PYTHONPATH=str(site))

    assert (site / "accum" / "py.typed").exists()
    assert python("-m", "accum", "--version") == (0, "accum 0.1.0\n")
    status, output = python(site / "bin" / "accum", "--help")
    assert status == 0 and "verify INPUT" in output
    status, output = python("-m", "accum", "--pt", "train", "input.json")
    assert status == 2 and 'pip install "deepmd-kit' in output and "Traceback" not in output
    assert "pip install torch" in python("-c", "import accum, accum.deepmd; accum.Accumulator(1, 2)")[1]
    if spec := importlib.util.find_spec("deepmd"):
        for path in Path(spec.origin).parent.parent.iterdir():
            if not path.name.startswith(("paddle", "accum", "__")) and not (site / path.name).exists():
                (site / path.name).symlink_to(path)
        status, output = python("-m", "accum", "--pd", "train", "input.json")
        assert status == 2 and "pip install paddlepaddle" in output, output
