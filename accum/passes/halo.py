"""Brings a region the features of the atoms around it, its halo, and takes their derivatives back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends import framework_of
from ..plan.regions import Region
from .recompute import Tensor, adapter_for


class Halo:
    """For one forward pass of `model` on a region, with its backward passes. All ranks run theirs together.

    `meet(name)` comes before each transfer, and raises on every rank if any has failed.
    """

    def __init__(self, model: Any, region: Region, meet: Callable[[str], None]) -> None:
        self._ops, self._framework, self._meet = adapter_for(model), framework_of(model), meet
        self.centres, self._layers, like = region.centres, 0, next(iter(model.parameters()))
        self._sends, self._receives = (
            {peer: self._ops.to_device(rows, like) for peer, rows in each.items()}
            for each in (region.sends, region.receives)
        )
        staying = len(region.nodes) - sum(map(len, region.receives.values()))
        self._staying = self._ops.to_device(np.arange(staying), like)

    def complete(self, features: Tensor) -> Tensor:
        """A layer's input, with the rows of other regions' atoms filled in.

        The first layer's depends only on each atom's type, so every rank has it already.
        """
        self._layers += 1
        return features if self._layers == 1 else self._moved(features, self._layers, outwards=True)

    def _moved(self, rows: Tensor, layer: int, outwards: bool) -> Tensor:
        """The transfer is linear, and its transpose is the one the other way. So it has every derivative."""
        ops, values = self._ops, self._ops.leaf(rows, False)
        outgoing, incoming = (self._sends, self._receives) if outwards else (self._receives, self._sends)
        sent = {peer: ops.take(values, places) for peer, places in outgoing.items()}
        received = {peer: ops.take(values, places) for peer, places in incoming.items()}  # to be overwritten
        self._meet(f"layer {layer}, {'features' if outwards else 'derivatives'}")
        self._framework.transfer(sent, received)
        total = ops.zeros(values, values.shape)
        ops.add(total, self._staying, ops.take(values, self._staying))
        for peer, places in incoming.items():
            ops.add(total, places, received[peer])
        result = ops.cast(total, rows.dtype)
        if not (ops.is_tracking() and ops.is_tracked(rows)):
            return result

        def backward(inputs: list[Tensor], seeds: list[Tensor | None], asked: list[bool]) -> list[Any]:
            seed = inputs[0] * 0 if seeds[0] is None else seeds[0]  # the other ranks wait for this one
            return [self._moved(seed, layer, not outwards)]

        return ops.attach([rows], [result], backward)[0]
