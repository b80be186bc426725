import argparse
import os
import re
import runpy
import sys
from pathlib import Path

from . import __doc__ as manual


def size(text):
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([KMG]?)", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is no size. Write it like 200M or 12G.")
    return int(float(match[1]) * 1024 ** " KMG".index(match[2] or " "))


def main():
    parser = argparse.ArgumentParser(
        "python -m gpu.pretended_cuda", description=manual, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--memory", type=size, default="12G", help="the device's, in powers of 1,024")
    parser.add_argument("--report", type=Path, help="where rank 0 writes the counts, as JSON")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    flags = parser.parse_args()
    if not flags.module and not flags.script:
        parser.error("Name a script, or a module after -m.")

    from . import runtime, tensors
    from .device import DEVICE

    DEVICE.capacity = flags.memory
    if flags.report and os.environ.get("RANK", "0") == "0":
        DEVICE.report_to(flags.report.resolve())
    os.environ["DEVICE"] = "cuda"  # DeePMD-kit stays on the CPU if this says so
    runtime.install()
    sys.argv = [*(flags.module or []), *flags.script]
    try:
        with tensors.pretending():
            if flags.module:
                runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
            else:
                sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
                runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        DEVICE.write_report()


if __name__ == "__main__":
    main()
