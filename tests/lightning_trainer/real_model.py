"""NequIP as the example sets it up, and the benchmark's way of training it."""

import runpy

import launch

_benchmark = runpy.run_path(str(launch.ROOT / "benchmarks" / "nequip_error.py"))
train, errors, write_frames = (_benchmark[name] for name in ("train", "errors", "write_frames"))
Exact = _benchmark["EXAMPLE"]["Exact"]
