"""Packs what `make gpu-check` needs for a machine with only Python 3.12 and PyTorch 2.11, and no network.

`make gpu-carry` runs it. The archive holds a folder `common` for every trainer's path, and `mace` for MACE's.
"""

import hashlib
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ARCHIVE = ROOT / "build" / "carry" / "packages.tar.xz"
MOST_BYTES = 60_000_000
REQUIREMENTS = {"common": "carry.txt", "mace": "carry-mace.txt"}
MACHINE = ["--python-version=3.12", "--only-binary=:all:"]
MACHINE += [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 29)]
MACHINE += ["--platform=manylinux2014_x86_64"]
# These are pure Python, but published only as source.
WITHOUT_WHEELS = {"antlr4-python3-runtime": "lightning-pins.txt", "python_hostlist": "mace-pins.txt"}
UNUSED = ["*/bin", "*/*/**/tests", "*/**/*.pyi", "*/**/*.a", "common/deepmd/lib/*.so*", "mace/**/*.model"]
# DeePMD-kit imports mendeleev, which is large, to sort elements by atomic number. This takes its place.
MENDELEEV = """\
from types import SimpleNamespace


def element(symbol):
    from ase.data import atomic_numbers

    return SimpleNamespace(atomic_number=atomic_numbers[symbol])
"""


def _pip(*arguments):
    command = [sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", "--disable-pip-version-check"]
    subprocess.run(command, cwd=ROOT / "requirements", check=True)


def _install(folder):
    with tempfile.TemporaryDirectory() as wheels:
        for name, pins in WITHOUT_WHEELS.items():
            _pip("wheel", name, "-c", pins, "--wheel-dir", wheels)
        for name, file in REQUIREMENTS.items():
            _pip("install", "-r", file, "--target", folder / name, "-f", wheels, "--no-compile", *MACHINE)


def _make_small(folder):
    for path in [path for pattern in UNUSED for path in folder.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    (folder / "common" / "mendeleev.py").write_text(MENDELEEV)
    _edit_carried(folder)


def _edit_carried(folder):
    # DeePMD-kit runs without its compiled operators, unless it believes that it came from a wheel.
    settings = folder / "common" / "deepmd" / "lib" / "run_config.ini"
    settings.write_text(re.sub(r"(?m)^(CIBUILDWHEEL\s*=).*", r"\1 0", settings.read_text()))
    # MACE imports matplotlib and pandas for plots, which these runs turn off.
    plots = folder / "mace" / "mace" / "cli" / "visualise_train.py"
    rest = re.sub(r"(?m)^(import matplotlib|import pandas|plt\.).*", "", plots.read_text())
    plots.write_text(f"from __future__ import annotations\n{rest}")


def pack():
    with tempfile.TemporaryDirectory() as name:
        _install(folder := Path(name))
        _make_small(folder)
        ARCHIVE.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(partial := ARCHIVE.with_suffix(".partial"), "w:xz", preset=3) as archive:
            for part in REQUIREMENTS:
                archive.add(folder / part, part)
    size = partial.replace(ARCHIVE).stat().st_size
    print(f"Wrote {ARCHIVE.relative_to(ROOT)}, of {size / 1e6:.0f} MB.")
    if size > MOST_BYTES:
        sys.exit(f"That is more than the {MOST_BYTES / 1e6:.0f} MB that it should be.")


def unpacked():
    """The folder of the carried packages, which the first call fills. Each archive gets its own."""
    folder = ROOT / "build" / f"carried-{hashlib.sha256(ARCHIVE.read_bytes()).hexdigest()[:8]}"
    if not folder.exists():
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(partial := folder.with_suffix(".partial"), filter="data")
        partial.rename(folder)
    return folder


if __name__ == "__main__":
    pack()
