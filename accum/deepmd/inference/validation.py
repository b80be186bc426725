"""DeePMD-kit's full validation, with its model in passes that fit."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .. import patches
from ..passes.lower import lower_of
from ..passes.potential import searches_in_linear_time, uncompiled
from ..trainers import Trainer
from .potential import Array, Arrays, ModelPotential
from .predictor import Predictor, arrays_of

# The inner name of each output that the validator reads.
_OUTPUTS = {"energy": "energy_redu", "force": "energy_derv_r"}
_VIRIAL, _OF_SPINS = {"virial": "energy_derv_c_redu"}, {"force_mag": "force_mag", "mask_mag": "mask_mag"}


class FullValidation:
    def __init__(self, trainer: Trainer, max_atoms: int | str | None) -> None:
        self._trainer, self._max_atoms = trainer, max_atoms
        self._predictors: dict[int, Predictor] = {}  # by model, which the validator of the average shares

    @contextmanager
    def cutting(self) -> Iterator[None]:
        stock = self._trainer.stock
        validators = () if self._max_atoms is None else (stock.full_validator, stock.ema_full_validator)
        with ExitStack() as undo:
            for validator in filter(None, validators):
                predict = functools.partial(self._predict, self._predictor_of(uncompiled(validator.model)))
                undo.enter_context(patches.VALIDATOR_PREDICT.wrap(predict, on=validator))
            yield

    def _predictor_of(self, model: Any) -> Predictor:
        if id(model) not in self._predictors:
            lower = lower_of(model, self._trainer.package)
            potential = ModelPotential(model, lower, searches_in_linear_time(model))
            self._predictors[id(model)] = Predictor(potential, self._max_atoms, "max_atoms", True)
        return self._predictors[id(model)]

    @staticmethod
    def _predict(
        predictor: Predictor,
        stock: Callable[..., Arrays],
        *,
        atom_types: Array,
        include_virial: bool,
        natoms: int,
        nframes: int,
        **inputs: Any,
    ) -> Arrays:
        names = _OUTPUTS | (_VIRIAL if include_virial else {}) | ({} if inputs["spin"] is None else _OF_SPINS)

        def by_stock(some: Arrays) -> list[Array]:
            count, width = some["atype"].shape
            own = {name: some.get(name) for name in inputs}
            found = stock(
                **own, atom_types=some["atype"], include_virial=include_virial, natoms=width, nframes=count
            )
            return [found[name] for name in names]

        found = predictor.predict(arrays_of(atype=atom_types, **inputs), [*names.values()], by_stock)
        return {name: values for name, values in zip(names, found, strict=True) if values is not None}
