"""Each rank exits straight after a collective, and notes for how long other threads could still run."""

import atexit
import sys
import time
from pathlib import Path

import kits
from problems import Line

from accum.backends.framework import framework_named

kit, began = kits.make("torch"), []
kit.start_ranks()
note = Path(f"pause-{kit.rank}")
atexit.register(lambda: note.write_text(str(time.monotonic() - began[0])))  # this runs last
if sys.argv[1] == "update":
    Line(kit, wrap=kit.wrap, acc_freq=1).push(1)
else:
    framework_named("torch").gather(kit.rank)
atexit.register(lambda: began.append(time.monotonic()))
