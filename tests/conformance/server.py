"""Imports a trainer once, and forks a process for each run. That saves the suite most of its time.

python -m conformance.server MODULE... reads a job a line, as JSON. When a run has ended, the job's file
`ended` has its exit status and the most bytes that it held.
"""

import importlib
import json
import logging
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from . import child

LIMIT = 300  # seconds for a run


def _run(job):
    os.setsid()
    signal.alarm(LIMIT)
    os.chdir(job["folder"])
    os.environ.update(job["environment"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(job["output"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    try:
        child.main(job["options"], *job["command"])
    except SystemExit as end:
        return end.code or 0
    except BaseException:
        traceback.print_exc()
    return 1


def _watch(job):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (pid := os.fork()):
        status = _run(job)
        logging.shutdown()
        sys.stdout.flush()
        os._exit(status)
    _, status, usage = os.wait4(pid, 0)
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)  # the readers of a run that was killed
    scratch = Path(f"{job['ended']}.partial")
    scratch.write_text(json.dumps([os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024]))
    scratch.replace(job["ended"])


if __name__ == "__main__":
    for name in sys.argv[1:]:
        importlib.import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        sys.stdout.flush()
        if not os.fork():
            _watch(json.loads(line))
            os._exit(0)
