"""The one way in which accum replaces a name of a trainer's.

A trainer has no interface for being wrapped, so accum replaces some of its functions and attributes for a
while. Each trainer's folder declares those names in one table, with the reason for each. The table is checked
at start-up, so that a trainer that has changed is an error and never a replacement that does nothing.
"""

from __future__ import annotations

import builtins
import functools
import importlib.util
import inspect
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from .errors import ConfigError

_MISSING = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an existing attribute of a module, class or object another value for a while."""
    before = getattr(owner, name)
    with _setting(owner, name, value, before):
        yield


@contextmanager
def _setting(owner: Any, name: str, value: Any, before: Any) -> Iterator[None]:
    own = vars(owner).get(name, _MISSING)  # as it is stored, so that a static method stays one
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is not _MISSING:
            setattr(owner, name, own)
        else:
            delattr(owner, name)  # which uncovers the attribute of its class
            if before is not _MISSING and not hasattr(owner, name):  # a module keeps its buffers elsewhere
                setattr(owner, name, before)


def takes(function: Any, parameters: str) -> bool:
    """Whether these are the names of its parameters, in order and without `self`.

    If they end in `...`, it must have those that are named, and may have any others.
    """
    if not callable(function):
        return False
    own, expected = [p for p in inspect.signature(function).parameters if p != "self"], parameters.split()
    return set(expected[:-1]) <= set(own) if expected[-1:] == ["..."] else own == expected


@dataclass(frozen=True)
class Patch:
    """A name of the trainer's that accum replaces or calls. `Patches.declare` describes the fields."""

    table: Patches = field(repr=False, compare=False)
    target: str
    parameters: str | None
    reason: str
    caller: str | None

    @property
    def name(self) -> str:
        return re.split("[.:]", self.target)[-1]

    def _owner(self, on: Any) -> Any:
        if on is not None:
            return on
        return _resolve(self.target[: -len(self.name)].rstrip(".:"), {})

    def original(self, on: Any = None) -> Any:
        """Its present value. `on` is the object that has it, if that is not the one that `target` names."""
        try:
            return getattr(self._owner(on), self.name)
        except AttributeError:
            raise self.table.changed(self.target) from None

    def replace(self, value: Any, on: Any = None) -> AbstractContextManager[None]:
        """A context in which the name has `value`."""
        owner = self._owner(on)
        is_builtin = inspect.ismodule(owner) and self.name in vars(builtins)
        return _setting(owner, self.name, value, _MISSING if is_builtin else self.original(owner))

    def install(self, value: Any, on: Any = None) -> None:
        """Give the name `value` for good. This is for import hooks, and for objects that a run owns."""
        setattr(self._owner(on), self.name, value)

    def wrap(self, wrapper: Callable[..., Any], on: Any = None) -> AbstractContextManager[None]:
        """A context in which a call goes to `wrapper(original, *arguments)`. On a class, `self` is one."""
        original = self.original(on)

        @functools.wraps(original, updated=())
        def call(*given: Any, **named: Any) -> Any:
            return wrapper(original, *given, **named)

        return self.replace(call, on)

    def holds(self, objects: dict[str, Any]) -> bool:
        """Whether the installed trainer is as this declaration expects."""
        try:
            if self.caller:
                if not re.search(rf"\b{self.name}\b", inspect.getsource(_resolve(self.caller, {}))):
                    return False
                if self.name in vars(builtins):
                    return True
            found = _resolve(self.target, objects)
        except AttributeError:
            return False
        except ModuleNotFoundError as error:
            if not self.target.startswith(error.name or "?"):  # a package that the trainer needs is missing
                raise
            return False
        return self.parameters is None or takes(found, self.parameters)


def _resolve(path: str, objects: dict[str, Any]) -> Any:
    if path.startswith("<"):
        root, _, attributes = path[1:].partition(">")
        found, attributes = objects[root], attributes.lstrip(".")
    else:
        module, _, attributes = path.partition(":")
        found = importlib.import_module(module)
    return operator.attrgetter(attributes)(found) if attributes else found


class Patches:
    """The table of one trainer. `distribution` is its name for pip, and `tested` has the newest last."""

    def __init__(self, title: str, distribution: str, tested: Sequence[str]) -> None:
        self.title, self._distribution, self.tested = title, distribution, tuple(tested)
        self.declared: list[Patch] = []

    def declare(
        self, target: str, parameters: str | None = None, *, reason: str, caller: str | None = None
    ) -> Patch:
        """Add a name to the table.

        `target` is `package.module:Class.name`, or `<trainer>.part.name` for an attribute that only an object
        has. `parameters` are those of a function, as `takes` reads them. `caller` is a module or function of
        the trainer's that must still mention the name. A built-in name, such as `open`, needs one.
        """
        self.declared.append(Patch(self, target, parameters, reason, caller))
        return self.declared[-1]

    def check(self, *prefixes: str, **objects: Any) -> None:
        """Raise `ConfigError` unless the trainer is as declared.

        It checks the targets that begin with one of `prefixes`, and those in the `objects` that are given.
        """
        starts = (*prefixes, *(f"<{name}>" for name in objects))
        for patch in self.declared:
            if patch.target.startswith(starts) and not patch.holds(objects):
                raise self.changed(patch.target)

    def require(self, how: str, package: str) -> None:
        """Raise `ConfigError` if `package` cannot be imported. `how` is the command that installs it."""
        if importlib.util.find_spec(package) is None:
            raise ConfigError(f"{self.title} is not installed. Install it with: {how}")

    def version(self) -> str:
        try:
            return metadata.version(self._distribution)
        except metadata.PackageNotFoundError:
            return "of an unknown version"

    def changed(self, target: str) -> ConfigError:
        name = re.sub("[<>]", "", target).replace(":", ".")
        return ConfigError(
            f"{self.title} {self.version()} has moved or changed `{name}`, which accum relies on. Install "
            f"the tested version: pip install {self._distribution}=={self.tested[-1]}"
        )

    def warn_if_untested(self, advice: str, warn: Callable[[str], object] = warnings.warn) -> None:
        if (version := self.version()) not in self.tested:
            warn(f"accum is tested with {self.title} {' and '.join(self.tested)}, not {version}. {advice}")
