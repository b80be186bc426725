"""Imports point one way, in every file."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import accum

ROOT = Path(accum.__file__).parent
ENGINE = [
    "errors",
    "patches",
    "config",
    "buckets",
    "window",
    "lifecycle",
    "plan",
    "backends",
    "sums",
    "ranks",
]
ENGINE += ["passes", "parameters", "ownership", "accumulator"]
TRAINERS = ["deepmd", "mace", "nequip", "lightning"]
SHARED = ["", "errors", "patches", "config", "plan", "backends", "passes", "runs"]
ORDER = [*ENGINE, "", "runs", *TRAINERS, "ase", "entry", "cli", "__main__"]  # "" has the public names
FOREIGN = {"torch", "paddle", "deepmd", "mace", "lightning", "pytorch_lightning", "nequip"}


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in ROOT.rglob("*.py")}


def imports(module):
    path = MODULES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{a.name}" if f"{base}.{a.name}" in MODULES else base for a in node.names)


def layer(module):
    return [*module.split("."), ""][1]


@pytest.mark.parametrize("module", sorted(MODULES))
def test_imports_point_to_earlier_layers(module):
    own = layer(module)
    for target in imports(module):
        if target in MODULES:
            assert ORDER.index(layer(target)) <= ORDER.index(own), target
            assert own != "plan" or layer(target) in ("plan", "errors"), target
            if own in TRAINERS and (own, layer(target)) != ("lightning", "nequip"):
                assert layer(target) in (own, *SHARED), target
        elif target.split(".")[0] in FOREIGN and own not in (*TRAINERS, "entry", "cli"):
            assert module.startswith(f"accum.backends.{target.split('.')[0]}"), target


def test_there_is_no_circle():
    graph = {module: {target for target in imports(module) if target in MODULES} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_both_adapters_have_the_same_files():
    torch, paddle = (
        {path.stem for path in (ROOT / "backends" / name).glob("*.py")} for name in ("torch", "paddle")
    )
    assert torch - {"copies", "exiting", "reducer", "sharded"} == paddle


def test_the_engines_private_calls_are_in_the_adapters():
    """Whatever reaches for an underscored name of an object that is not accum's own."""
    trees = {module: ast.parse(path.read_text()) for module, path in MODULES.items()}
    engine = {module: tree for module, tree in trees.items() if layer(module) in (*ENGINE, "runs")}
    nodes = [(module, node) for module, tree in engine.items() for node in ast.walk(tree)]
    own = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {n.attr for _, n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)}
    own |= {"_replace", "_make", "_fields", "_field_defaults", "_exit"}  # a named tuple's, and os's
    foreign = {
        (module, node.attr)
        for module, node in nodes
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1] and node.attr not in own
    }
    assert foreign and {(m, name) for m, name in foreign if layer(m) != "backends"} == set()
