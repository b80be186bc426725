"""Reads a JSON or YAML input. The parsers take the bytes, and say where they cannot go on."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ... import ConfigError
from ..internals import log


def read(path: str) -> dict[str, Any]:
    """Return the content of an input file. Errors do not name the file, since the caller does."""
    suffix = Path(path).suffix.lower()
    if not suffix.endswith(("json", "yaml", "yml")):
        raise ConfigError("its name must end in .json, .yaml or .yml.")
    try:
        data = Path(path).read_bytes()
        content = (_json if suffix.endswith("json") else _yaml)(data) if data.strip() else None
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}. Check the path.") from None
    except RecursionError:
        raise ConfigError("it is nested too deeply. Check its brackets and indentation.") from None
    if content is None:
        raise ConfigError("the file is empty.")
    if not isinstance(content, dict):
        raise ConfigError("it must hold a mapping, with the sections model and training.")
    return content


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for name, value in pairs:
        if name in mapping and not str(name).startswith("_"):  # comments are often repeated
            log.warning("accum: the input gives %r twice in one section. The last counts, as in dp.", name)
        mapping[name] = value
    return mapping


def _json(data: bytes) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_mapping)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')} at "
            f"{error.doc[error.pos : error.pos + 12]!r}. JSON has no comments, no trailing commas, and only "
            "plain double quotes and spaces."
        ) from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not {error.encoding} text. Save the file as UTF-8.") from None
    except ValueError as error:
        raise ConfigError(f"{error}.") from None


def _yaml(data: bytes) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            _mapping([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            return super().construct_mapping(node, deep)

    # YAML 1.1 wants a dot and a signed exponent, so it would read 1e-5 as text.
    exponent = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+.0123456789"))
    try:
        return yaml.load(data, Loader)
    except (yaml.YAMLError, ValueError) as error:
        report = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise ConfigError(
            f"not valid YAML: {report:.400} (save it as UTF-8, and indent it with plain spaces)."
        ) from None
