"""Reads a JSON or YAML input as people save it, and names the line where it cannot."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ... import ConfigError
from ..internals import log

MAX_BYTES = 64 * 1024 * 1024
MAX_DEPTH = 100
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. Check its brackets and indentation."


def read(path: str) -> dict[str, Any]:
    """The content of an input file. Errors do not name the file: the caller does."""
    suffix = Path(path).suffix.lower()
    text = _text(Path(path))
    if not suffix.endswith(("json", "yaml", "yml")):
        raise ConfigError("its name must end in .json, .yaml or .yml.")
    if not text.strip():
        raise ConfigError("the file is empty.")
    content = _json(text) if suffix.endswith("json") else _yaml(text)
    if not isinstance(content, dict):
        raise ConfigError("it must hold a mapping, with the sections model and training.")
    return content


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError("the file is larger than 64 MB. Is it the right one?")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not {error.encoding} text. Save the file as UTF-8.") from None


def _note_repeat(name: Any) -> None:
    if not str(name).startswith("_"):  # comments are often repeated
        log.warning("accum: the input gives %r twice in one section. The last one counts, as in dp.", name)


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for name, value in pairs:
        if name in mapping:
            _note_repeat(name)
        mapping[name] = value
    return mapping


def _json(text: str) -> Any:
    try:
        content = json.loads(text, object_pairs_hook=_mapping)
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ConfigError(_explain(text, error)) from None
    except ValueError as error:
        raise ConfigError(f"{error}.") from None
    level = [content]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return content
        level = [
            child for item in containers for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise ConfigError(_TOO_DEEP)


def _explain(text: str, error: json.JSONDecodeError) -> str:
    before, after = text[: error.pos].rstrip(), text[error.pos :]
    if after.startswith(("//", "/*", "#")):
        return f'line {error.lineno}: JSON has no comments. Remove it, or use a key such as "_comment".'
    if (before.endswith(",") and after.startswith(("}", "]"))) or "trailing comma" in error.msg:
        line = error.lineno if after.startswith(",") else before.count("\n") + 1
        return f"line {line}: a trailing comma. Remove it."
    return f"line {error.lineno}, column {error.colno}: not valid JSON ({error.msg.removesuffix(' at')})."


def _measure(events: Any) -> None:
    """Refuse a document that its aliases would make too deep or too large, without expanding them."""
    import yaml

    anchors: dict[str, tuple[int, int]] = {}
    open_nodes: list[list[Any]] = [[None, 0, 0]]  # anchor, size, depth below
    for event in events:
        where = f"line {event.start_mark.line + 1}: "
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, 2, 0])
            anchor, size, depth = None, 0, 0
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size, depth = open_nodes.pop()
            depth += 1
        elif isinstance(event, yaml.ScalarEvent):
            anchor, size, depth = event.anchor, len(event.value) + 2, 0
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ConfigError(f"{where}the alias *{event.anchor} is undefined or contains itself.")
            anchor, (size, depth) = None, anchors[event.anchor]
        else:
            continue
        if anchor:
            anchors[anchor] = size, depth
        parent = open_nodes[-1]
        parent[1], parent[2] = parent[1] + size, max(parent[2], depth)
        if len(open_nodes) - 1 + depth > MAX_DEPTH:
            raise ConfigError(where + _TOO_DEEP)
        if parent[1] > MAX_BYTES:
            raise ConfigError(f"{where}its aliases expand to more than 64 MB. Use fewer.")


def _odd_indentation(text: str, numbers: Iterable[int], tabs: bool = True) -> str:
    """Names the first of these lines, counted from 0, that is indented with anything but spaces."""
    lines = text.split("\n")
    for number in numbers:
        match = re.match(r"[ -]*([^\S \r])", lines[number]) if 0 <= number < len(lines) else None
        if match and (tabs or match[1] != "\t"):
            name = {"\t": "a tab", "\xa0": "a non-breaking space"}.get(match[1], f"U+{ord(match[1]):04X}")
            return f"line {number + 1} is indented with {name}, which YAML does not allow. Use plain spaces."
    return ""


def _has_odd_key(node: Any) -> bool:
    if isinstance(node, dict):
        return any(str(key)[:1].isspace() or _has_odd_key(value) for key, value in node.items())
    return isinstance(node, list) and any(map(_has_odd_key, node))


def _yaml(text: str) -> Any:
    import yaml

    base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

    class Loader(base):  # type: ignore[misc]
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            _mapping([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            return super().construct_mapping(node, deep)

    # YAML 1.1 wants a dot and a signed exponent, so it would read 1e-5 as text.
    exponent = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+.0123456789"))
    try:
        _measure(yaml.parse(text, Loader))
        content = yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        if "nesting depth" in str(error.problem):  # libyaml reads ahead, and may reach its own limit first
            raise ConfigError(line + _TOO_DEEP) from None
        marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
        blank = _odd_indentation(text, marks) or _odd_indentation(text, range(max(marks, default=0)), False)
        raise ConfigError(blank or f"{line}not valid YAML ({error.problem}).") from None
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"not valid YAML ({' '.join(str(error).split())}).") from None
    # YAML takes a non-breaking space for a letter, so it may also end up in a key without any error.
    if _has_odd_key(content) and (blank := _odd_indentation(text, range(text.count("\n") + 1), tabs=False)):
        raise ConfigError(blank)
    if content is None:
        raise ConfigError("the file is empty but for comments.")
    return content
