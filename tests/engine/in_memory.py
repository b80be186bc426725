"""Ranks as threads that take turns, joined in memory. The adapters' own packing and encoding run."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from accum import backends


class World:
    """`average` is what the gradient collective does. `calls` counts rank 0's collectives."""

    def __init__(self, kit, size, average=False):
        self.kit, self.size, self.average, self.calls = kit, size, average, 0
        self._turn, self._barrier = threading.Lock(), threading.Barrier(size, timeout=30)
        self._sent, self._mine = [None] * size, threading.local()

    def exchange(self, rank, value):
        self.calls += rank == 0
        self._sent[rank] = value
        self._turn.release()
        try:
            self._barrier.wait()
            values = list(self._sent)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return values

    def _overwrite(self, tensor, values):
        with self.kit.no_grad():
            new = self.kit.tensor(values, str(tensor.dtype).split(".")[-1])
            tensor.copy_(new) if self.kit.name == "torch" else self.kit.lib.assign(new, tensor)

    def link(self, rank, gradients):
        world, kit = self, self.kit
        if kit.name == "torch":
            from accum.backends.torch.link import TorchLink as Real
        else:
            from accum.backends.paddle.link import PaddleLink as Real

        class Link(Real):
            def __init__(self):
                self.rank, self.size, self._gradients = rank, world.size, gradients
                self._flats, self._pieces, self._places = {}, {}, getattr(kit.lib, "to_tensor", None)

            def sum(self, tensor, divisor=1):
                world._overwrite(tensor, sum(world.exchange(rank, kit.numpy(tensor))) / divisor)

            def allreduce(self, tensors, done=None):
                for index, tensor in enumerate(tensors):
                    self.sum(tensor, world.size if world.average else 1)
                    (done or int)(index)

            def gather_objects(self, value):
                return world.exchange(rank, value)

            def broadcast(self, tensors, source):
                sent = world.exchange(rank, [kit.numpy(tensor) for tensor in tensors])[source]
                for tensor, values in zip(tensors, sent, strict=True):
                    world._overwrite(tensor, values)

        return Link()

    def run(self, work):
        """`work(rank)` on every rank. An accumulator that it builds joins this world."""

        def detect(*arguments, real=backends.detect):
            backend = real(*arguments)
            backend.model.link = self.link(self._mine.rank, backend.gradients)
            return backend

        def on_rank(rank):
            self._mine.rank = rank
            with self._turn:
                try:
                    return work(rank)
                except BaseException:
                    self._barrier.abort()
                    raise

        with mock.patch.object(backends, "detect", detect), ThreadPoolExecutor(self.size) as pool:
            futures = [pool.submit(on_rank, rank) for rank in range(self.size)]
        # The rank that failed first, not those that it left waiting.
        for future in sorted(futures, key=lambda f: isinstance(f.exception(), threading.BrokenBarrierError)):
            future.result()
        return [future.result() for future in futures]
