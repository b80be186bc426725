"""What a trainer's wrapper asks of a framework outside an accumulator: tensors, ranks and files."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from numpy.typing import NDArray


class Framework(Protocol):
    lib: Any
    """The framework's own module."""

    def ranks(self) -> int: ...
    def gather(self, value: Any) -> list[Any]:
        """Every rank's, in order."""

    def sum_over_ranks(self, tensor: Any) -> None:
        """In place, on its device."""

    def transfer(self, sent: Mapping[int, Any], received: Mapping[int, Any]) -> None:
        """Send a tensor to each of some ranks, and fill one from each of some. They stay on the device."""

    def load(self, path: str) -> Any:
        """A checkpoint, on the host."""

    def numpy(self, tensor: Any) -> NDArray[Any]: ...
    def tensor(self, array: NDArray[Any]) -> Any:
        """As a data loader would make it."""

    def beside(self, array: NDArray[Any], tensor: Any) -> Any:
        """`array` in the place of `tensor`, without a wait for the device."""

    def like(self, values: Any, tensor: Any) -> Any:
        """A tensor or an array, in the dtype and place of `tensor`."""

    def double(self, tensor: Any) -> Any: ...
    def concat(self, tensors: Sequence[Any]) -> Any: ...
    def split(self, tensor: Any, rows: Sequence[int]) -> Sequence[Any]: ...
    def take(self, tensor: Any, rows: Any) -> Any: ...
    def sum_rows(self, tensor: Any, places: Any, rows: int) -> Any:
        """So many `rows`, with each of `tensor` added at its place."""

    def pad(self, tensor: Any, shape: list[int], value: int) -> Any:
        """To `shape` after the first axis."""

    def has_graph(self, tensor: Any) -> bool: ...
    def seed(self, seed: int) -> None: ...
    def random_state(self) -> Callable[[], object]:
        """What takes the generators back to now."""

    def precisions(self) -> AbstractContextManager[set[str]]:
        """The precisions below its parameters' in which a model computes meanwhile: "half" and "tf32"."""


def framework_named(name: str) -> Framework:
    """This imports it."""
    if name == "torch":
        from .torch.framework import TorchFramework

        return TorchFramework()
    from .paddle.framework import PaddleFramework

    return PaddleFramework()
