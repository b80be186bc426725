"""The one hook under DeePMD-kit's `DeepEval`. Its commands and its ASE calculator all evaluate through that."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...patches import replaced
from .. import patches
from ..data import cells
from ..internals import log
from ..passes.potential import searches_in_linear_time
from ..trainers import VARIANTS, Variant
from .models import CannotCut, Loaded, for_descriptors, loaded_by
from .potential import Array, Arrays, ModelPotential
from .predictor import Predictor, arrays_of

# accum's name for each input of a backend's evaluation.
_INPUTS = {"coords": "coord", "cells": "box", "atom_types": "atype", "spins": "spin"}
_INPUTS |= {name: name for name in ("fparam", "aparam", "charge_spin")}
_signature = functools.cache(inspect.signature)


def say_it_runs_whole(why: object) -> None:
    log.warning("accum: this model runs on whole frames, as it does under dp, because %s.", why)


class Evaluator:
    """`stock` is a backend's `DeepEval`. Raises `CannotCut`."""

    def __init__(self, stock: Any, max_atoms: int | str | None, setting: str, shows_progress: bool) -> None:
        self._stock, self._variant = stock, _variant_of(stock)
        patches.check_release()
        self._variant.setup.check_installed()
        patches.check(self._variant.name, evaluator=stock)
        self._options = max_atoms, setting, shows_progress
        self._loaded = loaded_by(stock, self._variant)
        self._predictor = self._predictor_of(self._loaded)
        self._is_running_stock = False

    def _predictor_of(self, loaded: Loaded) -> Predictor:
        is_linear = bool(getattr(self._stock, "_nlist_builder", None)) or searches_in_linear_time(
            loaded.model
        )
        potential = ModelPotential(loaded.model, loaded.lower, is_linear)
        return Predictor(potential, *self._options, one_fparam=loaded.is_scripted)

    @contextmanager
    def cutting(self) -> Iterator[None]:
        with (
            patches.EVAL_FUNC.wrap(self._eval_func, on=self._stock),
            patches.EVAL_DESCRIPTOR.wrap(self._eval_descriptor, on=self._stock),
        ):
            yield

    def _by_stock(self, method: Callable[..., Any], named: dict[str, Any], arrays: Arrays) -> Any:
        """Call one of DeePMD-kit's methods with `named`, but on these frames."""
        inputs = {theirs: arrays.get(ours) for theirs, ours in _INPUTS.items() if theirs in named}
        with replaced(self, "_is_running_stock", True), cells.of_either_handedness(self._variant.name):
            if self._loaded.lower:
                return method(**{**named, **inputs})
            with self._loaded.in_place():
                return method(**{**named, **inputs})

    def _eval_func(self, in_batches: Callable[..., Any], method: Any, frames: int, atoms: int) -> Any:
        """Stands in for what makes `method` go through the frames in batches."""
        if self._is_running_stock or not frames * atoms or not method.__name__.startswith("_eval_model"):
            return in_batches(method, frames, atoms)
        return functools.partial(self._eval_model, method)

    def _eval_model(self, method: Any, *given: Any) -> tuple[Array, ...]:
        named = _signature(method.__func__).bind(self._stock, *given).arguments
        del named["self"]
        arrays, wanted = _arrays_in(named), named["request_defs"]
        found = self._predictor.predict(
            arrays, self._inner_names(wanted), functools.partial(self._by_stock, method, named)
        )
        shapes = [self._stock._get_output_shape(output, *arrays["atype"].shape) for output in wanted]
        return tuple(
            np.full(np.abs(shape), np.nan) if values is None else values.reshape(shape)
            for values, shape in zip(found, shapes, strict=True)
        )

    def _inner_names(self, wanted: Sequence[Any]) -> list[str]:
        """A caller may have another name for the model's one output, as "polar" for "polarizability"."""
        names, lower = [output.name for output in wanted], self._loaded.lower
        if lower is None or len(lower.outputs) != 1:
            return names
        (inner,), outer = lower.outputs, min((name for name in names if name != "mask"), key=len)
        return [inner + name.removeprefix(outer) if name.startswith(outer) else name for name in names]

    @functools.cached_property
    def _of_descriptors(self) -> Predictor | None:
        try:
            return self._predictor_of(for_descriptors(self._loaded, self._variant))
        except CannotCut as why:
            say_it_runs_whole(why)
            return None

    def _eval_descriptor(
        self, method: Any, coords: Array, cells: Any, atom_types: Array, **others: Any
    ) -> Any:
        named = {"coords": coords, "cells": cells, "atom_types": atom_types, **others}
        arrays, by_stock = _arrays_in(named), functools.partial(self._by_stock, method, named)
        if self._of_descriptors is None:
            return by_stock(arrays)
        (found,) = self._of_descriptors.predict(arrays, ["descriptor"], lambda some: [by_stock(some)])
        assert found is not None
        return found.reshape([*arrays["atype"].shape, -1])


def _arrays_in(named: dict[str, Any]) -> Arrays:
    return arrays_of(**{ours: named[theirs] for theirs, ours in _INPUTS.items() if theirs in named})


def _variant_of(stock: Any) -> Variant:
    for variant in VARIANTS.values():
        if type(stock).__module__.startswith(f"deepmd.{variant.name}."):
            return variant
    raise CannotCut("accum supports only the backends --pt, --pd and --pt-expt")
