"""What accum does on this machine's GPU, as one table to paste into a report. `make gpu-check` runs it.

It needs PyTorch, NumPy, psutil and dargs, and no test framework. `--device cpu` runs the same on the CPU.
"""

import argparse
import logging
import platform
import signal
import sys
import time
import traceback
import warnings

import torch

import accum
from gpu import checks

LIMIT = 420  # seconds for all the checks


def _time_is_up(*_):
    raise TimeoutError(f"the checks took more than {LIMIT} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("names", nargs="*", help="run only the checks whose names hold one of these words")
    flags = parser.parse_args()
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error(
            f"PyTorch {torch.__version__} sees no CUDA GPU. Install a CUDA build, or use DEVICE=cpu."
        )
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGALRM, _time_is_up)
    where = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if flags.device == "cuda" else "CPU"
    print(
        f"accum {accum.__version__}, PyTorch {torch.__version__}, Python {platform.python_version()}, {where}"
    )
    print("\n| Check | Result | Detail | Seconds |\n| --- | --- | --- | --- |")
    deadline, failures = time.monotonic() + LIMIT, []
    for name, check in checks.ALL.items():
        if flags.names and not any(word in name for word in flags.names):
            continue
        start = time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, max(deadline - start, 1e-3))
        try:
            result, detail = "ok", check(flags.device)
        except checks.Skipped as reason:
            result, detail = "skipped", reason
        except Exception as error:
            result, detail = "FAILED", " ".join(f"{type(error).__name__}: {error}".split())[:120]
            failures.append(f"{name}\n{traceback.format_exc()}")
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(f"| {name} | {result} | {detail} | {time.monotonic() - start:.1f} |", flush=True)
    print(*failures, sep="\n", end="", file=sys.stderr)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
