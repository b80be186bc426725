"""Whether a checkpoint is of the model that the input describes."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ... import ConfigError

_FREE = (
    *("seed", "data_stat_nbatch", "data_stat_protect", "data_bias_nsample", "finetune_head", "info"),
    *("use_compile", "enable_tf32", "use_amp", "compress", "shared_dict"),
)
"""Keys that say how a model was first set, or how it is run, and not what it is."""
Difference = tuple[str, Any, Any]


def saved_model(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The section `model` that it was trained with."""
    return checkpoint.get("model", checkpoint).get("_extra_state", {}).get("model_params") or {}


def _heads(model: Mapping[str, Any]) -> dict[str, Any]:
    heads = model.get("model_dict")
    return {f"model.model_dict.{name}": head for name, head in heads.items()} if heads else {"model": model}


def _in_schema(head: Mapping[str, Any]) -> dict[str, Any]:
    """With today's defaults, and without the keys that DeePMD-kit adds as it builds the model."""
    from deepmd.utils.argcheck import model_args

    def trim(argument: Any, value: Any, *_: Any) -> None:
        if isinstance(value, dict) and (known := argument.flatten_sub(value)):
            for name in value.keys() - known.keys():
                del value[name]

    schema = model_args()
    full = schema.normalize_value(copy.deepcopy(dict(head)), trim_pattern="_*")
    schema.traverse_value(full, sub_hook=trim)
    return full


def _is_auto(name: str, value: Any) -> bool:
    return name.endswith("sel") and isinstance(value, str) and value.startswith("auto")


def _is_mixed(name: str, given: Any, saved: Any) -> bool:
    """The neighbour statistics make one number of a `sel` by type, for a descriptor that mixes the types."""
    return name.endswith("sel") and isinstance(given, list) and saved in (sum(given), *given[:1])


def _differences(key: str, given: Any, saved: Any, free: tuple[str, ...]) -> Iterator[Difference]:
    if isinstance(given, dict) and isinstance(saved, dict):
        for name in dict.fromkeys(["type_map", "type", *given, *saved]):
            if name not in free:
                yield from _differences(f"{key}.{name}", given.get(name), saved.get(name), free)
    elif isinstance(given, list) and isinstance(saved, list | tuple) and len(given) == len(saved):
        for index, pair in enumerate(zip(given, saved, strict=True)):
            for found in _differences(f"{key}[{index}]", *pair, free):
                yield found if isinstance(pair[0], dict) else (key, given, saved)
    elif given != saved and not _is_auto(key, given) and not _is_mixed(key, given, saved):
        yield key, given, saved


def _refuse(path: Path, difference: Difference, advice: str) -> None:
    key, given, saved = difference
    raise ConfigError(
        f"{key} is {given!r:.200} in the input, but {path} was trained with {saved!r:.200}. Nothing was "
        f"changed. Set it back, or {advice}."
    )


def require_same(
    model: Mapping[str, Any], checkpoint: Mapping[str, Any], path: Path, free: tuple[str, ...] = ()
) -> None:
    """For going on with a run. `model` is the input's section, and the keys in `free` may differ."""
    if not (theirs := saved_model(checkpoint)):
        return
    advice = "begin another run, in a folder of its own, with --init-model or --finetune"
    given, saved = _heads(model), _heads(theirs)
    if given.keys() != saved.keys():
        tasks, their_tasks = (list(each.get("model_dict", ())) for each in (model, theirs))
        _refuse(path, ("model.model_dict", tasks, their_tasks), advice)
    for key, head in given.items():
        for found in _differences(key, _in_schema(head), _in_schema(saved[key]), _FREE + free):
            _refuse(path, found, advice)


def require_same_types(model: Mapping[str, Any], checkpoint: Mapping[str, Any], path: Path) -> None:
    """For taking its weights as they are: an element that both name must have the same place in both."""
    saved = _heads(saved_model(checkpoint))
    for key, head in _heads(model).items():
        ours, theirs = head.get("type_map") or [], saved.get(key, {}).get("type_map") or []
        moved = any(ours.index(name) != theirs.index(name) for name in set(ours) & set(theirs))
        if ours and theirs and (moved or len(ours) != len(theirs)):
            _refuse(path, (f"{key}.type_map", ours, theirs), "use --finetune, which matches the elements")


def with_saved_sel(given: Any, saved: Any, name: str = "") -> Any:
    """`given` with the checkpoint's number for each `"sel": "auto"`, which other data would change."""
    if isinstance(given, dict) and isinstance(saved, dict):
        return {key: with_saved_sel(value, saved.get(key), key) for key, value in given.items()}
    if isinstance(given, list) and isinstance(saved, list) and len(given) == len(saved):
        return [with_saved_sel(*pair) for pair in zip(given, saved, strict=True)]
    return saved if _is_auto(name, given) and saved is not None else given
