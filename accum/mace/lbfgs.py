"""`--lbfgs`: MACE's own closure, with a model whose forward and backward passes run in pieces."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..passes.runner import Runner
from ..patches import replaced
from .evaluation import Inputs, remembering_batches
from .potential import MaceBatch, MacePotential


class _Predictions(torch.autograd.Function):  # type: ignore[misc]
    """A batch's outputs as a function of the weights. The backward pass runs each piece again."""

    @staticmethod
    def forward(ctx: Any, runner: Runner[MaceBatch], batch: MaceBatch, outputs: Any, *weights: Any) -> Any:
        ctx.runner, ctx.batch, ctx.names, ctx.weights = runner, batch, list(outputs), weights
        ctx.set_materialize_grads(False)
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        runner, batch = ctx.runner, ctx.batch
        given = {name: seed for name, seed in zip(ctx.names, seeds, strict=True) if seed is not None}

        def attempt() -> list[Any]:
            totals = [None] * len(ctx.weights)
            for frames, predict in runner.pieces(batch):
                outputs, own = predict(), {}
                for name in (name for name in given if outputs[name].requires_grad):
                    rows = runner.potential.rows(batch, name)
                    own[name] = given[name][rows[: frames.start].sum() : rows[: frames.stop].sum()]
                roots = [outputs[name] for name in own]
                found = torch.autograd.grad(roots, ctx.weights, [*own.values()], allow_unused=True)
                totals = [
                    g if t is None else t if g is None else t + g for t, g in zip(totals, found, strict=True)
                ]
            return totals

        with torch.enable_grad():
            return None, None, None, *runner.executor.run(attempt)


class InPieces:
    """The loss, the clip and DDP are MACE's own, and see the outputs of whole batches."""

    def __init__(self, model: Any, max_atoms: int | str | None, readers: int) -> None:
        self._model, self._forward = model, model.forward
        self._potential = MacePotential(model, {}, forward=self._forward)
        self._runner = Runner(
            self._potential,
            max_atoms,
            training=True,
            setting="--max_atoms",
            readers=readers,
            say=logging.info,
            announces=True,
        )

    def step(self, stock: Callable[..., Any], **arguments: Any) -> Any:
        """Stands in for `take_step_lbfgs`."""
        with remembering_batches(), replaced(self._model, "forward", self._predict):
            return stock(**arguments)

    def _predict(self, inputs: Inputs, **keywords: bool) -> dict[str, Any]:
        batch, self._potential.keywords = MaceBatch.of(inputs.batch), keywords
        self._runner.measure([batch], self._gradients_aside)
        if self._runner.is_expected_to_fit(batch):
            return self._forward(dict(inputs), **keywords)
        outputs, weights = (
            self._runner.predict(batch),
            [p for p in self._model.parameters() if p.requires_grad],
        )
        return dict(zip(outputs, _Predictions.apply(self._runner, batch, outputs, *weights), strict=True))

    @contextmanager
    def _gradients_aside(self) -> Iterator[None]:
        held = [(param, param.grad) for param in self._model.parameters()]
        self._model.zero_grad()
        try:
            yield
        finally:
            for param, grad in held:
                param.grad = grad
