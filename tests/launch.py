"""Runs commands, alone or under the frameworks' own launchers, on loopback and under a time limit."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent
ROOT = TESTS.parent
# Where the trainers run. DeePMD-kit reads the same variable, and would otherwise take any GPU.
DEVICE = os.environ.setdefault("DEVICE", "cpu")


def environment(**extra):
    fixed = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": f"{TESTS}:{ROOT}"}
    # Importing Paddle sets flags and paths that a fresh process should work out for itself.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("FLAGS_", "PADDLE_"))}
    return {**inherited, **fixed, **extra}


def free_port():
    with socket.socket() as s:
        s.bind(("127.0.0.1", 0))
        return s.getsockname()[1]


def launcher(backend, ranks):
    """The command that goes before a script."""
    if ranks == 1:
        return [sys.executable]
    if backend == "torch":
        where = ["--nnodes", 1, "--master_addr", "127.0.0.1", "--master_port", free_port()]
        return [sys.executable, "-m", "torch.distributed.run", *where, "--nproc_per_node", ranks]
    where = ["--master", f"127.0.0.1:{free_port()}", "--host", "127.0.0.1"]
    return [sys.executable, "-m", "paddle.distributed.launch", *where, "--nproc_per_node", ranks]


@contextlib.contextmanager
def started(command, cwd, log="output.txt", **env):
    """A running command, which is killed with its children on the way out."""
    with open(Path(cwd) / log, "w") as out:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=environment(**env),
            stdout=out,
            stderr=out,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # a launcher's workers have sessions of their own, and it ends them
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(35)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def output(cwd):
    logs = [*sorted(Path(cwd).glob("output*.txt")), *sorted(Path(cwd).glob("log/workerlog.[1-9]"))]
    return "\n".join(path.read_text(errors="replace") for path in logs)


def run(command, cwd, limit=300, check=True, **env):
    """The exit status and the output of `command`."""
    with started(command, cwd, **env) as process:
        try:
            process.wait(limit)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"No end after {limit} s:\n{output(cwd)[-6000:]}") from None
    assert not check or process.returncode == 0, output(cwd)[-6000:]
    return process.returncode, output(cwd)
