"""Which parameters an accumulator trains. The set grows as layers are unfrozen and groups are added."""

from __future__ import annotations

from .backends.base import Backend, Tensor
from .errors import ConfigError

_DTYPES = ("float16", "bfloat16", "float32", "float64")


class Parameters:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._count = -1
        self._frozen: list[Tensor] = []
        owners = [set(map(id, group)) for group in backend.params_by_optimizer()]
        if sum(map(len, owners)) != len(set().union(*owners)):
            raise ConfigError("A parameter is in two optimizers, so it would move twice. Give it to one.")
        if not self.refresh():
            raise ConfigError("The optimizer has no trainable parameter. Unfreeze some, or pass another.")

    def everything(self) -> list[Tensor]:
        """Every parameter of the optimizers, frozen ones included, each once."""
        return list({id(p): p for group in self._backend.params_by_optimizer() for p in group}.values())

    def refresh(self) -> bool:
        """Adopt the parameters that have become trainable. Returns whether there were any."""
        backend = self._backend
        count = backend.count_params()
        if count == self._count and not any(map(backend.trainable, self._frozen)):
            return False
        known = set(map(id, backend.params))
        others = [p for p in self.everything() if id(p) not in known]
        new = [p for p in others if backend.trainable(p)]
        for param in new:
            if (dtype := backend.spec(param).dtype) not in _DTYPES:
                raise ConfigError(f"A trained parameter is {dtype}; accum supports {', '.join(_DTYPES)}.")
        self._count = count
        self._frozen = [p for p in others if not backend.trainable(p)]
        if new:
            backend.set_params(backend.params + new)
        return bool(new)
