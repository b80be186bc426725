"""An ASE calculator for systems that are too large for a trainer's own. docs/inference.md describes it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral
from typing import Any, Protocol

from ase.calculators.calculator import Calculator, all_changes

from .errors import ConfigError
from .patches import replaced
from .plan import memory

__all__ = ["InPieces"]


class _Cutter(Protocol):
    """What each trainer's calculator.py gives."""

    def cutting(self) -> AbstractContextManager[None]:
        """The context in which the calculator's models run in passes that fit."""


def _cutter_for(calculator: Any, max_atoms: int | str | None) -> _Cutter:
    packages = {kind.__module__.partition(".")[0] for kind in type(calculator).__mro__}
    if isinstance(calculator, Calculator):
        if "mace" in packages:
            from .mace import calculator as mace

            return mace.Cutter(calculator, max_atoms)
        if "nequip" in packages:
            from .nequip import calculator as nequip

            return nequip.Cutter(calculator, max_atoms)
        if "deepmd" in packages:
            from .deepmd.inference import calculator as deepmd

            return deepmd.Cutter(calculator, max_atoms)
    raise ConfigError(
        f"calculator is a {type(calculator).__name__}; pass the ASE calculator of DeePMD-kit, MACE or NequIP. "
        "In a sum of calculators, as with a dispersion correction, wrap the model's own and then add the others."
    )


def _checked(max_atoms: Any) -> int | str | None:
    if isinstance(max_atoms, Integral) and not isinstance(max_atoms, bool) and int(max_atoms) >= 1:
        return int(max_atoms)
    if max_atoms is None or (isinstance(max_atoms, str) and max_atoms == "auto"):
        return max_atoms
    raise ConfigError(f'max_atoms is {max_atoms!r}, but it must be an integer >= 1, "auto", or None.')


class InPieces(Calculator):  # type: ignore[misc]
    """Gives the results of `calculator`, from passes that hold the inner tensors of at most `max_atoms`.

    "auto" is what fits, within ACCUM_MAX_MEMORY if that is set, and None is no limit. The calculator's other
    attributes and methods are reached through this one. It keeps its own results, and can still be used.
    """

    def __init__(self, calculator: Any, max_atoms: int | str | None = "auto") -> None:
        memory.budget()  # which raises if it cannot be read
        self._max_atoms = _checked(max_atoms)
        self._cutter = _cutter_for(calculator, self._max_atoms)
        super().__init__()
        self.calculator, self.parameters = calculator, calculator.parameters
        self.implemented_properties = calculator.implemented_properties

    @contextmanager
    def _with_our_results(self) -> Iterator[None]:
        """The calculator works on this one's last atoms and results meanwhile, and then has its own again."""
        calculator = self.calculator
        with replaced(calculator, "atoms", self.atoms), replaced(calculator, "results", self.results):
            yield
            vars(self).update(atoms=calculator.atoms, results=calculator.results)

    def calculate(
        self,
        atoms: Any = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = tuple(all_changes),
    ) -> None:
        atoms = self.atoms if atoms is None else atoms
        with self._with_our_results(), self._cutter.cutting():
            self.calculator.calculate(atoms, list(properties), list(system_changes))

    def check_state(self, atoms: Any, tol: float = 1e-15) -> list[str]:
        """The calculator decides what a change is. MACE's counts one of `atoms.info`."""
        with self._with_our_results():
            return self.calculator.check_state(atoms, tol)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "calculator" not in vars(self):
            raise AttributeError(f"'InPieces' object has no attribute {name!r}")
        if not inspect.ismethod(found := getattr(self.calculator, name)):
            return found

        @functools.wraps(found)
        def call(*given: Any, **named: Any) -> Any:
            with self._with_our_results(), self._cutter.cutting():
                return found(*given, **named)

        return call

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy measures its own memory."""
        return type(self), (self.calculator, self._max_atoms)
