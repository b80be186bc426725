"""Rank 1 is killed inside the second window. Rank 0 writes down what became of it."""

import os
import signal
import sys
from pathlib import Path

import kits
from problems import Line

kit = kits.make(sys.argv[1])
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or the launcher ends the survivor before it notices
kit.start_ranks()
line = Line(kit, wrap=kit.wrap, acc_freq=2)
line.push_all([1, 1, 100])
if kit.rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    line.push(100)
except Exception:
    Path("survivor").write_text(f"{line.position} {line.acc.counters.updates}")
    raise
