"""Loaded by DeePMD-kit's entry points, so that plain `dp` uses accum for an input with `training.accum`.

It teaches the schema that key, and hooks each backend's `Trainer` and `train` when they are imported.
For an input without the key, the hooks only pass the call on.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dargs import Argument

from .. import ConfigError
from .data.reader import without_races
from .input import checks, reading, settings
from .internals import log, replaced, require
from .run import building
from .run.loop import attach
from .trainers import BACKENDS, Trainer

_chosen: ContextVar[dict[str, Any] | None] = ContextVar("accum_input", default=None)


@contextmanager
def using(content: dict[str, Any]) -> Iterator[None]:
    """Have stock's `train` run this checked input through accum, with or without the key."""
    token = _chosen.set(content)
    try:
        yield
    finally:
        _chosen.reset(token)


def _extend_schema(argcheck: ModuleType) -> None:
    stock_arguments = argcheck.training_args

    @functools.wraps(stock_arguments)
    def training_args(*args: Any, **kwargs: Any) -> Any:
        section = stock_arguments(*args, **kwargs)
        doc = (
            "Gradient accumulation by accum. With this key, even empty, `acc_freq` is exact on every backend."
        )
        section.add_subfield(Argument("accum", dict, settings.arguments(), optional=True, doc=doc))
        return section

    vars(argcheck)["training_args"] = training_args


def _hook_trainer(backend: type[Trainer], module: ModuleType) -> None:
    stock_init, stock_run = module.Trainer.__init__, module.Trainer.run

    @functools.wraps(stock_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(stock_init).bind(self, *args, **kwargs)
        training = call.arguments.get("config", {}).get("training", {})
        wanted = "accum" in training or _chosen.get() is not None
        with building.constructing(backend, self, call.arguments, wanted):
            stock_init(*call.args, **call.kwargs)

    @functools.wraps(stock_run)
    def run(self: Any) -> None:
        origin = backend.origin_of(self)
        if origin.run is None and origin.wanted:
            attach(self, origin.training.get("acc_freq", 1), origin.training.get("accum") or {})
        (origin.run or functools.partial(stock_run, self))()

    module.Trainer.__init__, module.Trainer.run = init, run


def _asks_for_accum(path: str) -> bool:
    try:
        with replaced(log, disabled=True):
            return "accum" in reading.read(path)["training"]
    except (ConfigError, KeyError, TypeError):
        return False  # stock will say what is wrong


def _hook_train(backend: type[Trainer], module: ModuleType) -> None:
    stock_train = module.train

    @functools.wraps(stock_train)
    def train(*args: Any, **kwargs: Any) -> None:
        flags = inspect.signature(stock_train).bind(*args, **kwargs).arguments
        content = _chosen.get()
        if content is None:
            if not _asks_for_accum(flags.get("input_file", "")):
                return stock_train(*args, **kwargs)
            try:
                require_hooks(backend)
                content = checks.load(backend, flags)
            except ConfigError as error:
                print(f"accum: error: {error}", file=sys.stderr)
                raise SystemExit(2) from None
        reader = sys.modules[backend.input_module]
        require(reader, "j_loader", "training entry point")
        with using(content), replaced(reader, j_loader=lambda _: content), backend.command(), without_races():
            return stock_train(*args, **kwargs)

    vars(module)["train"] = train


Hook = Callable[[ModuleType], None]
_HOOKS: dict[str, tuple[str, Hook]] = {"deepmd.utils.argcheck": ("training_args", _extend_schema)}
for _backend in BACKENDS.values():
    _HOOKS[f"deepmd.{_backend.name}.train.training"] = "Trainer", functools.partial(_hook_trainer, _backend)
    _HOOKS[f"deepmd.{_backend.name}.entrypoints.main"] = "train", functools.partial(_hook_train, _backend)
_hooked: set[str] = set()


def _apply(module: ModuleType) -> None:
    needs, hook = _HOOKS[module.__name__]
    # A DeePMD-kit that has moved these must still work for those who do not ask for accum.
    if hasattr(module, needs) and module.__name__ not in _hooked:
        _hooked.add(module.__name__)
        hook(module)


def require_hooks(backend: type[Trainer]) -> None:
    """Fail clearly if stock would train without accum."""
    for name, (needs, _) in _HOOKS.items():
        if name.startswith(("deepmd.utils.", f"deepmd.{backend.name}.")):
            module = importlib.import_module(name) if importlib.util.find_spec(name) else None
            require(module, needs, f"module {name}")
            assert module is not None
            _apply(module)


class _AfterImport:
    """The entry points run before these modules exist, and importing them then would slow every `dp`."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in _HOOKS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _apply(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec


sys.meta_path.insert(0, _AfterImport())
for _name in _HOOKS.keys() & sys.modules.keys():
    _apply(sys.modules[_name])
