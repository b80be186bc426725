"""What the multi-rank scenarios share."""

import contextlib
import socket
import struct
from pathlib import Path
from unittest import mock

import numpy as np
from problems import Run, batches, large_batch, pooled


def shards(kit, counts, heads=(("a",),)):
    """Ragged batches for each rank: counts[r] of them, through heads[r]."""
    return [
        batches([1 + (3 * i + 5 * r) % 7 for i in range(counts[r])], seed=r, heads=heads[r % len(heads)])
        for r in range(kit.size)
    ]


def assert_same_on_all_ranks(kit, values):
    """Bit for bit."""
    mine = kit.tensor(values)
    kit.dist.broadcast(mine, 0)
    assert (kit.numpy(mine) == np.asarray(values)).all()


def train_and_compare(kit, data, acc_freq=2, clip=0.5, wrap=None, how=None, **options):
    lengths = acc_freq if isinstance(acc_freq, list) else [acc_freq] * kit.size
    run = Run(kit, wrap=wrap or kit.wrap, acc_freq=lengths[kit.rank], max_grad_norm=clip, **options)
    run.finish(iter(data[kit.rank]), **(how or {}))
    assert_same_on_all_ranks(kit, run.weights)
    run.assert_equals(large_batch(kit, pooled(data, lengths[: kit.size]), clip))
    assert run.acc.counters.micro_steps == sum(map(len, data))
    assert run.acc.counters.local_micro_steps == len(data[kit.rank])
    return run


@contextlib.contextmanager
def counting(kit):
    """A list that gets the name of each collective that is called from Python."""
    calls = []
    with contextlib.ExitStack() as stack:
        for name in ("all_reduce", "broadcast", "all_gather", "barrier", "_broadcast_coalesced"):
            if original := getattr(kit.dist, name, None):
                spy = lambda *a, _f=original, _n=name, **k: calls.append(_n) or _f(*a, **k)  # noqa: E731
                stack.enter_context(mock.patch.object(kit.dist, name, spy))
        yield calls


def bytes_sent():
    """What this process has sent over TCP so far. It shows every collective, also one made in C++."""
    total = 0
    for path in filter(Path.is_socket, Path("/proc/self/fd").iterdir()):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(int(path.name), socket.AF_INET, socket.SOCK_STREAM) as s,
        ):
            info = s.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 232)
            sent, again = struct.unpack_from("QQ", info, 200)  # tcpi_bytes_sent and tcpi_bytes_retrans
            total += sent - again
    return total
