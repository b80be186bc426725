"""Finds, in what DeePMD-kit has loaded from a checkpoint or a frozen file, a model that accum can cut."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

from .. import patches
from ..data.batch import Tensors
from ..passes.lower import Edged, Listed, Lower, lower_of
from ..passes.potential import cuttable_layers
from ..trainers import Package
from ..trainers.view import Scope


class CannotCut(Exception):
    """Its text says why, as a clause."""


class Loaded(NamedTuple):
    model: Any
    """A module of Python's, whose layers can be reached."""
    lower: Lower | None
    in_place: Callable[[], Scope] = nullcontext
    """The context in which DeePMD-kit's own evaluation runs `model`. Only one without `lower` needs it."""
    is_scripted: bool = False
    """Whether `model` has no weights of its own, and its lower interface is the frozen model's."""


def loaded_by(evaluator: Any, package: Package) -> Loaded:
    """`evaluator` is a backend's `DeepEval`. Raises `CannotCut`."""
    if getattr(evaluator, "_has_hessian", False):
        raise CannotCut("it computes a Hessian")
    loaded = {"pt": _of_pt, "pd": _of_pd, "pt_expt": _of_pt_expt}[package.name](evaluator, package)
    if loaded.lower is None and not cuttable_layers(loaded.model):
        raise CannotCut("it has neither a plain lower interface nor layers that accum knows")
    return loaded


def _of_pd(evaluator: Any, package: Package) -> Loaded:
    if evaluator.static_model:
        raise CannotCut("a frozen model of Paddle's holds no definition to rebuild it from")
    model = evaluator.dp.model["Default"]
    return Loaded(model, lower_of(model, package))


def _of_pt_expt(evaluator: Any, package: Package) -> Loaded:
    """A frozen file holds the model's own description beside the exported graph, and DeePMD-kit loads both."""
    model, kind = evaluator._dpmodel, evaluator.metadata.get("lower_input_kind", "nlist")
    if model is None:
        raise CannotCut("the frozen file holds no definition to rebuild it from")
    lower = lower_of(model.eval(), package)
    if lower and kind == "nlist":  # which keeps only `sel` neighbours, whatever the model would by itself
        return Loaded(model, Listed(model, package, lower.seam, model.get_sel()))
    if isinstance(lower, Edged) and kind == "graph":
        return Loaded(model, lower)
    if not str(evaluator.model_path).endswith(".pt"):
        raise CannotCut("it was frozen in a form that accum cannot rebuild")
    return Loaded(model, None)


def _of_pt(evaluator: Any, package: Package) -> Loaded:
    import torch

    scripted = evaluator.dp.model["Default"]
    if getattr(evaluator, "modifier", None) is not None:
        raise CannotCut("it has a data modifier, which acts on whole frames")
    if not isinstance(scripted, torch.jit.ScriptModule):
        return Loaded(scripted, lower_of(scripted, package))
    if not (definition := getattr(evaluator, "input_param", evaluator.model_def_script)):
        raise CannotCut("the frozen file holds no definition to rebuild it from")
    rewind = package.framework.random_state()
    model = package.module("model.model").get_model(copy.deepcopy(definition))
    rewind()
    lower = lower_of(model.to(package.module("utils.env").DEVICE).eval(), package)
    if not (obstacle := _copy_weights(scripted, model)):
        wrapper = type(evaluator.dp)(model).eval()
        return Loaded(model, lower, lambda: patches.EVALUATED.replace(wrapper, on=evaluator))
    if not (lower and lower.is_local):
        raise CannotCut(f"{obstacle}, and TorchScript hides its layers")

    def frozen_lower(*given: Any, fparam: Any = None, **named: Any) -> Tensors:
        """It takes one `fparam` for a call, where accum gives one for each atom."""
        return scripted.forward_common_lower(*given, fparam=None if fparam is None else fparam[:1], **named)

    patches.COMMON_LOWER.install(frozen_lower, on=model)
    return Loaded(model, lower, is_scripted=True)


def _copy_weights(scripted: Any, model: Any) -> str:
    """Returns why `model` cannot be made to equal `scripted`, if it cannot."""
    if any(getattr(module, "compress", False) for module in scripted.modules()):
        return "it is compressed"
    try:
        model.load_state_dict(scripted.state_dict())
    except RuntimeError:
        return "its weights do not fit this version of DeePMD-kit"
    return ""


class _Descriptors(Listed):
    """A lower interface whose one output is the descriptor of each atom."""

    def __init__(self, of: Lower, package: Package) -> None:
        from deepmd.dpmodel import OutputVariableDef

        super().__init__(of.model, package, of.seam, of.model.get_sel())
        self._descriptor = of.model.atomic_model.descriptor
        self.outputs = {"descriptor": OutputVariableDef("descriptor", [self._descriptor.get_dim_out()])}

    def _atomic(self, *arguments: Any, **given: Any) -> Tensors:
        found = {}

        def note(forward: Callable[..., Any], *args: Any, **named: Any) -> Any:
            found["descriptor"], *_ = results = forward(*args, **named)
            return results

        with patches.DESCRIPTOR_FORWARD.wrap(note, on=self._descriptor):
            mask = super()._atomic(*arguments, **given)["mask"]
        return {**found, "mask": self.framework.like(mask, found["descriptor"])}


def for_descriptors(loaded: Loaded, package: Package) -> Loaded:
    """The same model, with a lower interface that gives descriptors. Raises `CannotCut`."""
    if loaded.lower is None:
        return loaded
    if loaded.is_scripted or not hasattr(loaded.model.atomic_model, "descriptor"):
        raise CannotCut("accum cannot reach its descriptor")
    return loaded._replace(lower=_Descriptors(loaded.lower, package))
