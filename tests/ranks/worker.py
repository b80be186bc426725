"""Runs one suite of scenarios on every rank, and writes down how each ended.

A launch takes seconds and a scenario milliseconds, so many scenarios share a launch.
"""

import importlib
import json
import sys
import traceback
from pathlib import Path

import kits
import pytest


def scenarios(suite):
    module = importlib.import_module(f"ranks.{suite}")
    return {name.removeprefix("check_"): f for name, f in vars(module).items() if name.startswith("check_")}


if __name__ == "__main__":
    kit = kits.make(sys.argv[1])
    if "on_pretend" in sys.argv[2]:  # PyTorch must know the device before any backward pass
        importlib.import_module("gpu.pretend")
    kit.start_ranks(**({"fleet": True} if sys.argv[2] == "with_fleet" else {}))
    results = {}
    for suite in sys.argv[2].split(","):
        for name, scenario in scenarios(suite).items():
            if sys.argv[3:] and name not in sys.argv[3:]:
                continue
            try:
                scenario(kit)
                results[name] = "ok"
            except pytest.skip.Exception as reason:
                results[name] = f"skipped: {reason}"
            except BaseException:
                results[name] = traceback.format_exc()
                print(name, results[name], flush=True)
            Path(f"results-{kit.rank}.json").write_text(json.dumps(results))
    kit.dist.barrier()
    if kit.name == "torch":
        kit.dist.destroy_process_group()
