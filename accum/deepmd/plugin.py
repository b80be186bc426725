"""Hooks each backend's `Trainer` and `train` when they are imported, and gives the schema accum's keys.

Importing `accum.deepmd` does that. For an input without `training.accum`, the hooks only note what the
trainer is built from, and warn if it sets `acc_freq`.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from dargs import Argument

from .. import AccumError, ConfigError
from ..patches import Patch, replaced
from ..runs import launcher, signals
from . import patches
from .data import cells
from .data.reader import without_races
from .input import checks, reading, settings
from .internals import log
from .passes import statistics
from .run import building, starting
from .run.attaching import attach
from .run.starting import StartingPoint
from .trainers import VARIANTS, Variant, origin_of
from .trainers.view import inner_of

_chosen: ContextVar[tuple[dict[str, Any], StartingPoint] | None] = ContextVar("accum_input", default=None)


@contextmanager
def using(content: dict[str, Any], start: StartingPoint | None = None) -> Iterator[None]:
    """Have DeePMD-kit's `train` run this checked input through accum, with or without `training.accum`."""
    token = _chosen.set((content, start or StartingPoint()))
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
        section.sub_fields["accum"] = Argument("accum", dict, settings.arguments(), optional=True, doc=doc)
        return section

    patches.TRAINING_ARGS.install(training_args, on=argcheck)


def _hook_trainer(variant: Variant, module: ModuleType) -> None:
    stock_init, stock_run = module.Trainer.__init__, module.Trainer.run

    @functools.wraps(stock_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(stock_init).bind(self, *args, **kwargs)
        training = call.arguments.get("config", {}).get("training", {})
        if chosen := _chosen.get():
            origin_of(self).resumed, origin_of(self).folder = chosen[1].resumed, chosen[1].folder
        wanted = "accum" in training or chosen is not None
        if wanted and not chosen:  # a script builds it, so no command has made this check
            require_hooks(variant)
        with building.constructing(variant, self, call.arguments, wanted):
            stock_init(*call.args, **call.kwargs)
        if wanted:  # Paddle's and pt_expt's would store the section of the checkpoint that they began with
            inner_of(self.wrapper).model_params = call.arguments["config"]["model"]

    @functools.wraps(stock_run)
    def run(self: Any) -> Any:
        origin = origin_of(self)
        if origin.run is None and origin.wanted:
            attach(self, origin.training.get("acc_freq", 1), origin.training.get("accum") or {})
        if origin.run is None and origin.training.get("acc_freq", 1) != 1 and not getattr(self, "rank", 0):
            log.warning(
                "accum: without training.accum, dp %s. To accumulate exactly, add "
                '"accum": {} to the section training, or run accum in place of dp.',
                variant.stock_acc_freq,
            )
        if origin.run is None:
            return stock_run(self)
        with cells.of_either_handedness(variant.name):
            return origin.run()

    patches.TRAINER_INIT[variant.name].install(init, on=module.Trainer)
    patches.TRAINER_RUN[variant.name].install(run, on=module.Trainer)


def _asks_for_accum(path: str) -> bool:
    try:
        with replaced(log, "disabled", True):
            return "accum" in reading.read(path)["training"]
    except (ConfigError, KeyError, TypeError):
        return False  # stock will say what is wrong


def _entering(
    variant: Variant, flags: Mapping[str, Any], proceed: Callable[[], None], stock: Callable[[], None]
) -> None:
    """Check the input, lock its folder and call `proceed`. Call `stock` if the input is not for accum."""
    if _chosen.get() is not None:
        return proceed()
    if not _asks_for_accum(flags.get("input_file", "")):
        return stock()
    try:
        with signals.quiet_interrupt():
            launcher.follow()
            require_hooks(variant)
            content = checks.load(variant, flags)
            with starting.claimed(variant, flags, content) as start, using(content, start):
                print(start.finished) if start.finished else proceed()
    except AccumError as error:
        print(f"accum: error: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, ConfigError) else 1) from None


def _hook_train(variant: Variant, module: ModuleType) -> None:
    stock_train, stock_main = module.train, getattr(module, "main", None)

    @functools.wraps(stock_train)
    def train(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(stock_train).bind(*args, **kwargs)
        proceed = functools.partial(_train, variant, stock_train, call.arguments)
        _entering(variant, call.arguments, proceed, lambda: stock_train(*args, **kwargs))

    patches.TRAIN[variant.name].install(train, on=module)
    if stock_main is None:
        return

    @functools.wraps(stock_main)
    def main(args: Any = None) -> None:
        """Lock the folder first, since DeePMD-kit's `main` opens the log before it calls `train`."""
        stock = functools.partial(stock_main, args)
        if getattr(args, "command", None) != "train":
            return stock()
        _entering(variant, {**vars(args), "input_file": args.INPUT}, _appending_to_log()(stock), stock)

    patches.MAIN[variant.name].install(main, on=module)


@contextmanager
def _appending_to_log() -> Iterator[None]:
    """Append to the file of `--log-path`, which DeePMD-kit would empty at every start."""
    names = {**vars(logging), "FileHandler": lambda path, mode: logging.FileHandler(path)}
    with patches.LOGGING.replace(SimpleNamespace(**names)):
        yield


def _train(variant: Variant, stock_train: Callable[..., None], flags: Mapping[str, Any]) -> None:
    chosen = _chosen.get()
    assert chosen is not None
    content, start = chosen

    def with_model(convert: Callable[..., Any], config: dict[str, Any], **options: Any) -> Any:
        return convert({**config, "model": start.model or config["model"]}, **options)

    for warning in start.warnings:
        log.warning(warning)
    with (
        patches.LOAD_INPUT[variant.name].replace(lambda _: content),
        patches.CONVERT_INPUT[variant.name].wrap(with_model),
        variant.setup.command(),
        without_races(),
        cells.of_either_handedness(variant.name),
        statistics.of_neighbours_in_pieces(variant),
    ):
        stock_train(**{name: start.flags.get(name, v) for name, v in {"restart": None, **flags}.items()})


Hook = Callable[[ModuleType], None]
_HOOKS: dict[str, tuple[Patch, Hook]] = {}
"""By the name of a module: the name that its hook needs, and the hook."""
_hooked: set[str] = set()


def _register(patch: Patch, hook: Hook) -> None:
    _HOOKS[patch.target.partition(":")[0]] = patch, hook


_register(patches.TRAINING_ARGS, _extend_schema)
for _variant in VARIANTS.values():
    _register(patches.TRAINER_RUN[_variant.name], functools.partial(_hook_trainer, _variant))
    _register(patches.TRAIN[_variant.name], functools.partial(_hook_train, _variant))


def _apply(module: ModuleType) -> None:
    """Hook a module once. One that has changed is left alone, so that it still works without accum."""
    patch, hook = _HOOKS[module.__name__]
    if module.__name__ not in _hooked and patch.holds({}):
        _hooked.add(module.__name__)
        hook(module)


def require_hooks(variant: Variant) -> None:
    """Raise `ConfigError` unless the backend is installed and as accum expects. Then it is also hooked."""
    patches.check_release()
    variant.setup.check_installed()
    patches.check(variant.name)
    for name in _HOOKS.keys() & sys.modules.keys():
        _apply(sys.modules[name])


class _AfterImport:
    """An import finder that hooks DeePMD-kit's modules once they are imported.

    They cannot be imported beforehand: some may be half imported already, and each loads a framework.
    """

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
