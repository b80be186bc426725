"""Which parameters an accumulator trains. The set grows as layers are unfrozen and groups are added."""

from __future__ import annotations

from .backends.base import Backend, Tensor
from .errors import ConfigError

_DTYPES = ("float16", "bfloat16", "float32", "float64")


class Parameters:
    def __init__(self, backend: Backend) -> None:
        self._optimizers, self._gradients = backend.optimizers, backend.gradients
        self._count = -1
        self._frozen: list[Tensor] = []
        owners = [set(map(id, group)) for group in backend.optimizers.params()]
        if sum(map(len, owners)) != len(set().union(*owners)):
            raise ConfigError("A parameter is in two optimizers, so it would move twice. Give it to one.")
        if not self.refresh():
            raise ConfigError("The optimizer has no trainable parameter. Unfreeze some, or pass another.")

    def everything(self) -> list[Tensor]:
        """Every parameter of the optimizers, frozen ones included, each once."""
        return list({id(p): p for group in self._optimizers.params() for p in group}.values())

    def drop_strays(self) -> None:
        """Clear the parameters that accum has never trained, or a gradient there is applied for ever."""
        if self._frozen and self._gradients.exist(self._frozen):
            self._gradients.clear(self._frozen)

    def refresh(self) -> list[Tensor]:
        """Adopt the parameters that have become trainable, and return them."""
        gradients, count = self._gradients, self._optimizers.count_params()
        if count == self._count and not any(map(gradients.trainable, self._frozen)):
            return []
        known = set(map(id, gradients.params))
        others = [p for p in self.everything() if id(p) not in known]
        new = [p for p in others if gradients.trainable(p)]
        for param in new:
            if (dtype := gradients.spec(param).dtype) not in _DTYPES:
                raise ConfigError(f"A trained parameter is {dtype}; accum supports {', '.join(_DTYPES)}.")
        self._count = count
        self._frozen = [p for p in others if not gradients.trainable(p)]
        if new:
            gradients.adopt(new)
        return new
