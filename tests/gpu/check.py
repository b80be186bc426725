"""What accum does on this machine's GPU, as one table to paste into a report. `make gpu-check` runs it.

    python tests/gpu/check.py [--device cuda] [--carried] [PART ...]

Each part ends within 9 minutes. Every result is written as it comes, and the table also holds those of
earlier calls for the same code on the same kind of machine. So the parts may run in separate jobs.
"""

import argparse
import functools
import hashlib
import json
import logging
import os
import platform
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:1] = [str(ROOT), str(ROOT / "tests"), str(ROOT / "benchmarks")]

# Whatever needs a package is imported once the carried ones are on the path.
from gpu import carry  # noqa: E402

LIMIT = 500  # seconds for a part
MODELS = {"se_e2_a": "se_e2_a", "dpa3": "DPA-3", "mace": "MACE", "nequip": "NequIP"}
PARTS = ["engine", *MODELS]


class Results:
    """The table, in a file of Markdown, and beside it as JSON for the next call."""

    def __init__(self, path, heading):
        self._path, self._heading, self._saved = path, heading, path.with_suffix(".json")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._rows = (json.loads(self._saved.read_text()) if self._saved.exists() else {}).get(heading, {})
        self.failures = []

    def begin(self, part):
        self._rows[part] = []

    def add(self, part, name, check):
        from gpu.engine_checks import Skipped

        start = time.monotonic()
        try:
            result, detail = "ok", check()
        except Skipped as reason:
            result, detail = "skipped", reason
        except (Exception, SystemExit) as error:  # the second is for a trainer's process that failed
            lines = f"{type(error).__name__}: {error}".splitlines()
            cause = next((line for line in reversed(lines) if "error:" in line.lower()), lines[0])
            result, detail = "FAILED", cause.replace("|", "/")[:120]
            self.failures.append(f"{part}: {name}\n{traceback.format_exc()}")
        row = f"| {part} | {name} | {result} | {detail} | {time.monotonic() - start:.1f} |"
        self._rows[part].append(row)
        self._saved.write_text(json.dumps({self._heading: self._rows}))
        self._path.write_text(f"{self}\n")
        print(row, *self.failures[-1:] * (result == "FAILED"), sep="\n", file=sys.stderr, flush=True)

    def __str__(self):
        header = ["| Part | Check | Result | Detail | Seconds |", "| --- " * 5 + "|"]
        return "\n".join(
            [self._heading, "", *header, *(r for part in PARTS for r in self._rows.get(part, []))]
        )


def heading(device):
    import torch

    import accum

    where = {"cpu": "the CPU", "pretended": "a pretended GPU"}.get(device)
    where = where or f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    source = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(ROOT.glob("accum/**/*.py"))))
    versions = f"PyTorch {torch.__version__}, Python {platform.python_version()}"
    return f"accum {accum.__version__} (source {source.hexdigest()[:7]}), {versions}, {where}"


def check_the_engine(results, device):
    from gpu import engine_checks

    def time_is_up(*_):
        raise TimeoutError(f"the part took more than {LIMIT} s")

    def within_the_limit(check):
        if device == "pretended":
            raise engine_checks.Skipped("it needs a real device")
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-3))
        try:
            return check(device)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    deadline = time.monotonic() + LIMIT
    signal.signal(signal.SIGALRM, time_is_up)
    for name, check in engine_checks.ALL.items():
        results.add("engine", name, functools.partial(within_the_limit, check))


def check_a_trainer(results, part, device, carried):
    from harness import processes, trainers

    from gpu.engine_checks import Skipped
    from gpu.trainer_checks import TrainerChecks

    def skip():
        raise Skipped(f"{package} is not installed")

    path = [carried / "mace"] if carried and part == "mace" else []
    with processes.scratch() as data:
        checks = TrainerChecks(MODELS[part], device, trainers.generate(data), path, time.monotonic() + LIMIT)
        package = checks.missing()
        for name, check in ({"all": skip} if package else checks.all()).items():
            results.add(part, name, check)


def use_carried_packages():
    """Here, and in the trainers' processes."""
    folder = carry.unpacked()
    sys.path.insert(0, str(folder / "common"))
    os.environ["PYTHONPATH"] = str(folder / "common")
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu", "pretended"], default="cuda")
    parser.add_argument("--carried", action="store_true", help="use the packages from `make gpu-carry`")
    parser.add_argument("--table", type=Path, default=Path("runs/gpu-check.md"), help="where it is written")
    parser.add_argument("parts", nargs="*", metavar="PART", default=PARTS, help=", ".join(PARTS))
    flags = parser.parse_args()
    if unknown := [part for part in flags.parts if part not in PARTS]:
        parser.error(f"There is no part {unknown[0]}. The parts are {', '.join(PARTS)}.")
    if flags.carried and not carry.ARCHIVE.exists():
        parser.error(
            f"{carry.ARCHIVE} is missing. Run `make gpu-carry` where there is a network, and copy it."
        )
    if flags.carried and sys.version_info[:2] != (3, 12):
        parser.error(f"The carried packages are for Python 3.12, and this is {platform.python_version()}.")
    carried = use_carried_packages() if flags.carried else None

    import torch

    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error(
            f"PyTorch {torch.__version__} sees no CUDA GPU. Install a CUDA build, or use DEVICE=cpu."
        )
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = Results(flags.table, heading(flags.device))
    for part in flags.parts:
        results.begin(part)
        if part == "engine":
            check_the_engine(results, flags.device)
        else:
            check_a_trainer(results, part, flags.device, carried)
    print(f"\n{results}")
    return bool(results.failures)


if __name__ == "__main__":
    sys.exit(main())
